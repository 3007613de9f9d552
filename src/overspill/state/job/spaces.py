"""Finding what of a space a checkpoint would leave out, or a restore would leave behind."""

from __future__ import annotations

import gc
import sys
from collections.abc import Collection

import numpy as np

from overspill._base.errors import ArgumentError
from overspill.arrays.array import Array
from overspill.arrays.layout import Layout
from overspill.arrays.pager import Memory
from overspill.arrays.space import Space
from overspill.memory.hashing import PAGE
from overspill.state.job.device_io import Reach
from overspill.state.job.items import ArrayItem, HostItem, Item

_UNNAMED = "an array of the shape"
"""How `Space.array` labels one."""


def is_referred_to(space: Space, name: str) -> bool:
    """Whether the program has the array or a view of it, and so would miss its replacement."""
    only_the_owner = 2  # and the call's argument
    return max(sys.getrefcount(space[name]), sys.getrefcount(space[name]._memory)) > only_the_owner


def require_names(space: Space, items: Collection[Item]) -> None:
    if _left_out(space, items):
        gc.collect()  # the program may have dropped it
        if label := _left_out(space, items):
            raise ArgumentError(
                f"The space has {label} with data but no name, which would be lost. Make it with "
                "name=, or give it a key of its own in the state. If it is scratch, drop it first "
                "or make it in another space."
            )


def _left_out(space: Space, items: Collection[Item]) -> str | None:
    """An array of zeros holds nothing that a new one would lack."""
    with (pager := space._pager):
        unnamed = [each for each in pager.residency.regions if each.label.startswith(_UNNAMED)]
        starts = [item.footprint().start for item in items] if unnamed else []
        for region in unnamed:
            address, size = region.buffer.address, region.buffer.size
            if any(address <= start < address + size for start in starts):
                continue
            array = Array(Memory(pager.device, address), Layout.packed((size,), np.dtype("uint8")))
            zeros = HostItem(np.zeros(PAGE, np.uint8), "zeros")
            with Reach() as reach:
                digests = reach.digests([ArrayItem(array, "array"), zeros])
            if (digests["array"] != digests["zeros"]).any():
                return region.label
    return None
