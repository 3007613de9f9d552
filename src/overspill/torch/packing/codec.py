"""Packing and unpacking tensors of bytes, on the current stream of the current device.

Both the raw and the packed bytes must start at a multiple of 16.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import torch

from overspill.torch import compat
from overspill.torch.packing import kernels
from overspill.torch.packing.form import COLUMNS, FORMS, HEADER_BYTES, Form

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
        kernels.overspill_survey[(tiles,)](
            raw.data_ptr(), found, *_constants(form), num_warps=_WARPS_TO_PACK
        )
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
        kernels.overspill_pack[(tiles,)](
            raw.data_ptr(),
            packed.data_ptr(),
            tiles,
            rest,
            *_constants(form),
            num_warps=_WARPS_TO_PACK,
        )


def unpack(packed: torch.Tensor, form: Form, raw: torch.Tensor, raw_bytes: int) -> None:
    """Into the start of `raw`."""
    device, addresses = raw.device, (compat.address_for_reading(packed), raw.data_ptr())
    # Triton's own search for the compiled kernel, and its hooks, take longer than the launch.
    if known := _unpackers.get((form, raw_bytes, device)):
        launch, kernel, sizes = known
        launch(compat.current_stream(device), *kernel, *addresses, *sizes)
        return
    tiles, rest = divmod(raw_bytes, form.raw_tile_bytes)
    grid, sizes = (tiles + (rest > 0), 1, 1), (tiles, rest, *_constants(form))
    compiled = kernels.overspill_unpack[grid](*addresses, *sizes, num_warps=_WARPS_TO_UNPACK)
    if raw.is_cuda:
        kernel = (compiled.function, compiled.packed_metadata, *_NO_HOOKS)
        _unpackers[form, raw_bytes, device] = (partial(compiled.run, *grid), kernel, sizes)


@cache
def check(device: torch.device) -> None:
    """Raise unless a tile comes back as it was, the second time through the private launcher."""
    form = FORMS[torch.bfloat16]
    with torch.inference_mode(False):
        exponents = torch.arange(form.raw_tile_bytes // 2, device=device) % 4 * 2
        raw = (2**exponents * 2).to(torch.bfloat16).view(torch.uint8)
        surveyed = survey(raw, form)
        pack(raw, surveyed, packed := raw.new_empty(surveyed.packed_bytes))
        for _ in range(2):
            unpack(packed, form, unpacked := torch.zeros_like(raw), len(raw))
            if not torch.equal(unpacked, raw):
                raise RuntimeError("Triton's kernels did not give back what was packed")


def _constants(form: Form) -> tuple[int, int, int]:
    return form.shift, int(form.has_tail), COLUMNS
