"""This module lays weights out in blocks, each of which is one backing buffer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from overspill._base.sizes import ALIGNMENT, GRANULE, KIB, round_up

SMALL_WEIGHT = 128 * KIB
_TOLERATED_WASTE = 1 / 32


class BlockPriority(IntEnum):
    """Blocks claim fast memory in this order, before their use is considered."""

    KEPT = 0
    SMALL = 1
    """These are norms, biases and the like. Each would cost a trip over the link for few bytes."""
    ORDINARY = 2


@dataclass(slots=True)
class WeightBlock:
    priority: BlockPriority
    offsets: dict[int, int] = field(default_factory=dict)
    """Each weight starts here. The key is its index among those that were laid out."""
    used: int = 0

    @property
    def size(self) -> int:
        return round_up(self.used, GRANULE)


def priority_for(size: int) -> BlockPriority:
    return BlockPriority.SMALL if size < SMALL_WEIGHT else BlockPriority.ORDINARY


def lay_out(sizes: Sequence[int], kept: Sequence[bool]) -> list[WeightBlock]:
    """Lay weights out in order, neighbours sharing a block until it nearly fills its pages."""
    blocks: list[WeightBlock] = []
    open_blocks: dict[BlockPriority, WeightBlock] = {}
    for index, (size, keep) in enumerate(zip(sizes, kept, strict=True)):
        priority = BlockPriority.KEPT if keep else priority_for(size)
        # A large weight stands alone, so that a neighbour's use does not decide its place.
        alone = size * _TOLERATED_WASTE >= GRANULE / 2
        block = None if alone else open_blocks.pop(priority, None)
        if block is None:
            blocks.append(block := WeightBlock(priority))
        block.offsets[index] = round_up(block.used, ALIGNMENT)
        block.used = block.offsets[index] + size
        if not alone and block.size - block.used > block.size * _TOLERATED_WASTE:
            open_blocks[priority] = block
    return blocks
