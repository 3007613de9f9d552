"""What lets the logic of packing run on the fake driver.

The fake's pages are ordinary memory, so CPU tensors stand in for CUDA ones. A comparison stands in
for the copy-on-write flag, and dropping low bytes for the kernels, which interpret too slowly.
"""

from types import SimpleNamespace

import numpy as np
import torch

from overspill.torch import internals, operators
from overspill.torch.packing import codec
from overspill.torch.storage import bytes_of


def make_packable(weight):
    """So that the stand-in for the kernels can halve it."""
    weight.data.view(torch.int16).bitwise_and_(-256)


def stand_in(patch, synchronize):
    marked = {}

    def mark(tensor):
        marked[tensor.untyped_storage().data_ptr()] = bytes_of(tensor.untyped_storage()).clone()

    def is_unwritten(tensor):
        then = marked.get(tensor.untyped_storage().data_ptr())
        now = bytes_of(tensor.untyped_storage())
        return then is not None and torch.equal(then.view(torch.int64), now.view(torch.int64))

    def survey(raw, form):
        has_low_bytes = np.bitwise_or.reduce(raw.numpy().view(np.uint16)) & 0xFF
        return SimpleNamespace(packed_bytes=raw.numel() // (1 if has_low_bytes else 2))

    def pack(raw, surveyed, packed):
        packed[: raw.numel() // 2] = raw[1::2]

    def unpack(packed, form, raw, raw_bytes):
        synchronize()
        high_bytes = packed.view(torch.uint8).flatten()[: raw_bytes // 2]
        raw[:raw_bytes].view(torch.int16).copy_(high_bytes).bitwise_left_shift_(8)

    def run_kernel(*arguments, original=operators._with):
        synchronize()
        return original(*arguments)

    patch(internals, "mark_unwritten", mark)
    patch(internals, "is_unwritten", is_unwritten)
    patch(operators, "_with", run_kernel)
    for function in (survey, pack, unpack):
        patch(codec, function.__name__, function)
