"""Under `overspill run`, this module forms blocks of weights that lie where a program put them."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from overspill._base.sizes import MIB
from overspill.policy.weights.layout import BlockPriority

Page = TypeVar("Page", bound=Hashable)

_LEAST_REUSED_GAP = MIB  # PyTorch hands out what is left of a segment only if it is larger
_WEIGHTS_PER_BUDGET = 1 / 4
_SPARE_PER_BUDGET = 1 / 32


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
