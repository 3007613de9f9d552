"""This module decides which pages of an array are prefetched, and sizes a sweep's slots."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

from overspill._base.sizes import GRANULE, MIB, round_up

Item = TypeVar("Item")
Ranges = Sequence[tuple[int, int]]  # Each is an offset and a size.

LARGEST_PAGE = 128 * MIB
MOST_SLOTS = 5
BUDGETS_PER_LOOKAHEAD = 8  # Predicted pages take at most an eighth of the budget.

_MOST_AHEAD = 64


class StrideHistory:
    """A stride history predicts an array's next uses, once it has seen two equal steps in a row."""

    def __init__(self) -> None:
        self._start: int | None = None
        self._pages: Sequence[int] = ()
        self._step = self._ahead = 0

    def observe(self, start: int, pages: Sequence[int]) -> Sequence[int]:
        """Record a use, and return its new pages. Sliding on within a page is one use of it."""
        step, before = 0 if self._start is None else start - self._start, self._pages
        is_steady = step == self._step != 0
        self._ahead = min(_MOST_AHEAD, max(1, 2 * self._ahead)) if is_steady else 0
        self._start, self._pages, self._step = start, pages, step
        return [page for page in pages if page not in before] if step else pages

    def shifts(self, page: int) -> Iterator[int]:
        """Return how far from the last use the next ones will start. Each hit doubles the count."""
        step = self._step if abs(self._step) >= page else page if self._step > 0 else -page
        return (step * count for count in range(1, self._ahead + 1))


def slots_bytes(chunks: Ranges, largest: int, count: int, most: int) -> int:
    """Return the room for so many slots. Small chunks share granules, up to `most` bytes."""
    if largest >= GRANULE:
        is_aligned = not any(chunks[at][0] % GRANULE for at in range(min(2, len(chunks))))
        return count * (round_up(largest, GRANULE) + GRANULE * (not is_aligned))
    start = chunks[0][0] - chunks[0][0] % GRANULE
    size = min(count * largest + GRANULE, sum(chunks[-1]) - start, most - most % GRANULE)
    return round_up(max(size, 1), GRANULE)


def slot_position(
    offset: int, size: int, capacity: int, preferred: int, taken: Ranges, alignment: int
) -> int | None:
    """Return where a chunk fits in the slots' room, from `preferred` on and then from the start.

    It keeps its offset within a granule, so that its own pages can be mapped in the slot's place,
    and libraries choose the same kernels. It also takes the bytes back to a multiple of
    `alignment`, which a hash reads.
    """
    positions = range(offset % GRANULE, capacity - size + 1, GRANULE)
    first = preferred // GRANULE
    for position in itertools.chain(positions[first:], positions[:first]):
        start, end = position - position % alignment, position + size
        if all(end <= at - at % alignment or at + length <= start for at, length in taken):
            return position
    return None


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """Return so many evenly spaced items. With such pages resident, the link never idles."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
