"""This module groups weights into blocks, which the planner places as wholes.

`offload` lays weights out, and each block is one backing buffer. Under `overspill run` they lie
where the program put them, and a block is a group of its pages.
"""

from collections import Counter
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Generic, TypeVar

from overspill._base.sizes import ALIGNMENT, GRANULE, KIB, MIB, round_up

Page = TypeVar("Page", bound=Hashable)

SMALL_WEIGHT = 128 * KIB
_TOLERATED_WASTE = 1 / 32
_LEAST_REUSED_GAP = MIB  # PyTorch hands out what is left of a segment only if it is larger
_WEIGHTS_PER_BUDGET = 1 / 4
_SPARE_PER_BUDGET = 1 / 32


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


def lay_out(
    sizes: Sequence[int], kept: Sequence[bool], scales: Container[int] = ()
) -> list[WeightBlock]:
    """Lay weights out in order, neighbours sharing a block until it nearly fills its pages.

    The weights whose indices are in `scales` count as small, so that an operator stages one less.
    """
    blocks: list[WeightBlock] = []
    open_blocks: dict[BlockPriority, WeightBlock] = {}
    for index, (size, keep) in enumerate(zip(sizes, kept, strict=True)):
        priority = BlockPriority.KEPT if keep else priority_for(size * (index not in scales))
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


@dataclass(slots=True)
class PageGroup(Generic[Page]):
    weights: list[int] = field(default_factory=list)
    """These are indices into what was given to `divide`."""
    pages: list[Page] = field(default_factory=list)
    priority: BlockPriority = BlockPriority.ORDINARY


def divide(
    weights: Sequence[Mapping[Page, int]], page_sizes: Mapping[Page, int]
) -> list[PageGroup[Page]]:
    """Give each page to the weight that has most bytes in it, if weights fill at least half of it.

    A weight that gets no page joins the owner of the page that holds most of it, if there is one.
    Only the pages in `page_sizes` are given out.
    """
    filled: Counter[Page] = Counter()
    owners: dict[Page, int] = {}
    for index, shares in enumerate(weights):
        for page, nbytes in shares.items():
            filled[page] += nbytes
            if page not in owners or nbytes > weights[owners[page]][page]:
                owners[page] = index
    groups: dict[int, PageGroup[Page]] = {}
    owners = {
        page: index
        for page, index in owners.items()
        if page in page_sizes and 2 * filled[page] >= page_sizes[page]
    }
    for page, index in owners.items():
        group = groups.setdefault(index, PageGroup())
        group.pages.append(page)
        if page_sizes[page] - filled[page] > _LEAST_REUSED_GAP:
            group.priority = BlockPriority.SMALL  # activations may come to live in the gap
    for index, shares in enumerate(weights):
        leader = index if index in groups else owners.get(max(shares, key=shares.__getitem__))
        if leader is not None:
            groups[leader].weights.append(index)
    return [groups[index] for index in sorted(groups)]


def weights_share(capacity: int, other_bytes: int) -> int:
    """Return the fast memory that weights and staging slots get.

    Everything else comes first, with some spare so that the next activation starts resident: a
    GEMM can hide the fetching of a weight, but not an activation in host memory. Where the rest
    would crowd the weights out, as optimizer state does, it is placed by its heat.
    """
    rest = capacity - other_bytes - int(capacity * _SPARE_PER_BUDGET)
    return max(rest, int(capacity * _WEIGHTS_PER_BUDGET))
