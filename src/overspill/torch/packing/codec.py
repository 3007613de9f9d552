"""Packing and unpacking tensors of bytes, on the current stream of the current device.

Both the raw and the packed bytes must start at a multiple of 16.
"""

from functools import partial
from typing import Any, NamedTuple

import torch

from overspill.torch import internals
from overspill.torch.packing import kernels
from overspill.torch.packing.form import COLUMNS, HEADER_BYTES, Form

_WARPS_TO_PACK = 8
_WARPS_TO_UNPACK = COLUMNS // 128  # four words to a thread
_NO_HOOKS = (None, None, None)
_unpackers: dict[tuple[Form, int, torch.device], tuple[Any, tuple[Any, ...], tuple[int, ...]]] = {}


class Survey(NamedTuple):
    """It holds only while the raw bytes do not change."""

    form: Form
    headers: torch.Tensor
    packed_bytes: int


def survey(raw: torch.Tensor, form: Form) -> Survey:
    """Find how large the packed form would be. This waits for the GPU."""
    tiles = raw.numel() // form.raw_tile_bytes
    found = torch.zeros(tiles + 1, dtype=torch.int64, device=raw.device)
    if tiles:
        kernels.survey[(tiles,)](raw.data_ptr(), found, *_constants(form), num_warps=_WARPS_TO_PACK)
    counts = found >> 8
    headers = (counts.cumsum(0) - counts) << 8 | found & 255
    return Survey(form, headers, form.packed_bytes(raw.numel(), int(headers[-1]) >> 8))


def pack(raw: torch.Tensor, surveyed: Survey, packed: torch.Tensor) -> None:
    form = surveyed.form
    tiles, rest = divmod(raw.numel(), form.raw_tile_bytes)
    start = tiles * form.packed_tile_bytes
    end = start + (tiles + 1) * HEADER_BYTES
    packed[start:end] = surveyed.headers.view(torch.uint8)
    packed[end : end + rest] = raw[raw.numel() - rest :]
    if tiles:
        kernels.pack[(tiles,)](
            raw.data_ptr(),
            packed.data_ptr(),
            tiles,
            rest,
            *_constants(form),
            num_warps=_WARPS_TO_PACK,
        )


def unpack(packed: torch.Tensor, form: Form, raw: torch.Tensor, raw_bytes: int) -> None:
    """Into the start of `raw`."""
    device = raw.device
    # Triton's own search for the compiled kernel, and its hooks, take longer than the launch.
    if known := _unpackers.get((form, raw_bytes, device)):
        launch, kernel, sizes = known
        launch(internals.current_stream(device), *kernel, packed.data_ptr(), raw.data_ptr(), *sizes)
        return
    tiles, rest = divmod(raw_bytes, form.raw_tile_bytes)
    grid, sizes = (tiles + (rest > 0), 1, 1), (tiles, rest, *_constants(form))
    addresses = (packed.data_ptr(), raw.data_ptr())
    compiled = kernels.unpack[grid](*addresses, *sizes, num_warps=_WARPS_TO_UNPACK)
    if raw.is_cuda:
        kernel = (compiled.function, compiled.packed_metadata, *_NO_HOOKS)
        _unpackers[form, raw_bytes, device] = (partial(compiled.run, *grid), kernel, sizes)


def _constants(form: Form) -> tuple[int, int, int]:
    return form.shift, int(form.has_tail), COLUMNS
