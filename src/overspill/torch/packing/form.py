"""This module gives the sizes of the packed form, which lives only in memory."""

import functools
import importlib
from typing import Any, NamedTuple

import torch

from overspill._base.errors import warn

COLUMNS = 256
"""A row has so many 32-bit words, and a tile has 16 rows of heads."""
PATCH_BYTES = 3
HEADER_BYTES = 8


class Form(NamedTuple):
    """A value's head is its upper 16 bits, and its tail is what a wider type has below them."""

    shift: int
    """The exponent starts at this bit of the head."""
    has_tail: bool

    @property
    def raw_tile_bytes(self) -> int:
        return 4 * COLUMNS * (32 if self.has_tail else 16)

    @property
    def packed_tile_bytes(self) -> int:
        planes = self.shift - 4
        return 4 * COLUMNS * (8 + planes + 16 * self.has_tail)

    def packed_bytes(self, raw_bytes: int, patches: int) -> int:
        tiles, rest = divmod(raw_bytes, self.raw_tile_bytes)
        fixed = tiles * self.packed_tile_bytes + (tiles + 1) * HEADER_BYTES + rest
        return fixed + patches * PATCH_BYTES


FORMS = {
    torch.bfloat16: Form(7, False),
    torch.float16: Form(10, False),
    torch.float32: Form(7, True),
}


@functools.cache
def load_codec() -> Any:
    """Import the codec only now, since Triton may be missing and takes a moment to import."""
    return importlib.import_module("overspill.torch.packing.codec")


def warn_unpacked(error: Exception, cost: str) -> None:
    cause = next(iter(str(error).splitlines()), type(error).__name__)
    warn(
        f"Weights stay unpacked ({cause}). Results are the same, but more {cost}. "
        "Packing needs Triton, a C compiler and spare RAM; pack=False (--no-pack) does without."
    )
