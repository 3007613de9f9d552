"""Packing weights into blocks, the buffers that the planner places."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from overspill._base.sizes import ALIGNMENT, GRANULE, KIB, round_up

SMALL_WEIGHT = 128 * KIB
_TOLERATED_WASTE = 1 / 32


class Priority(IntEnum):
    """The order in which blocks claim fast memory, before their use is considered."""

    KEPT = 0
    SMALL = 1
    """Norms, biases and the like: in place, each would cost a trip over the link for few bytes."""
    ORDINARY = 2


@dataclass(slots=True)
class Block:
    priority: Priority
    offsets: dict[int, int] = field(default_factory=dict)
    """Where each weight starts, by its index in what was given to `pack`."""
    used: int = 0

    @property
    def size(self) -> int:
        return round_up(self.used, GRANULE)


def pack(sizes: Sequence[int], kept: Sequence[bool]) -> list[Block]:
    """Lay weights out in order, neighbours sharing a block until it nearly fills its pages."""
    blocks: list[Block] = []
    open_blocks: dict[Priority, Block] = {}
    for index, (size, keep) in enumerate(zip(sizes, kept, strict=True)):
        priority = Priority.SMALL if size < SMALL_WEIGHT else Priority.ORDINARY
        priority = Priority.KEPT if keep else priority
        # A large weight stands alone, so that a neighbour's use does not decide its place.
        alone = size * _TOLERATED_WASTE >= GRANULE / 2
        block = None if alone else open_blocks.pop(priority, None)
        if block is None:
            blocks.append(block := Block(priority))
        block.offsets[index] = round_up(block.used, ALIGNMENT)
        block.used = block.offsets[index] + size
        if not alone and block.size - block.used > block.size * _TOLERATED_WASTE:
            open_blocks[priority] = block
    return blocks
