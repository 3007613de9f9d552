"""Which pages of an array to bring in before they are asked for."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

from overspill._base.sizes import GRANULE, MIB, round_up

Item = TypeVar("Item")

LARGEST_PAGE = 128 * MIB
MOST_SLOTS = 5

_MOST_AHEAD = 64
_HASH_ALIGNMENT = 16
_BUDGETS_PER_LOOKAHEAD = 8
_PIECES_PER_SWEEP, _LARGEST_PIECE = 64, 32 * MIB


class Stride:
    """Follows where the uses of one array start. Two equal steps in a row are a pattern."""

    def __init__(self) -> None:
        self.step = 0
        self._start: int | None = None
        self._ahead = 0

    def see(self, start: int) -> None:
        step, self._start = 0 if self._start is None else start - self._start, start
        is_steady = step == self.step != 0
        self._ahead = min(_MOST_AHEAD, max(1, 2 * self._ahead)) if is_steady else 0
        self.step = step

    def shifts(self, page: int) -> Iterator[int]:
        """How far from the last use the next ones will start. It looks further as trust grows."""
        step = self.step if abs(self.step) >= page else page if self.step > 0 else -page
        return (step * count for count in range(1, self._ahead + 1))


def lookahead_bytes(budget: int) -> int:
    return budget // _BUDGETS_PER_LOOKAHEAD


def piece_bytes(array_bytes: int) -> int:
    """For a sweep. It must not depend on the budget, or a sum over the pieces would too."""
    return min(_LARGEST_PIECE, max(GRANULE, array_bytes // _PIECES_PER_SWEEP))


def slot_count(*, reads: bool, writes: bool) -> int:
    """One is in use, one is on its way back, and one absorbs unevenness. Fetching takes another,
    and so does waiting for the digests of a piece that is only read."""
    return 3 + reads + (not writes)


def slots_bytes(pieces: Sequence[tuple[int, int]], largest: int, count: int, most: int) -> int:
    """Return the room for so many slots. Pieces are offsets and sizes, and small ones share
    granules, of which they take no more than `most` allows."""
    if largest >= GRANULE:
        is_aligned = not any(pieces[at][0] % GRANULE for at in range(min(2, len(pieces))))
        return count * (round_up(largest, GRANULE) + GRANULE * (not is_aligned))
    start = pieces[0][0] - pieces[0][0] % GRANULE
    size = min(count * largest + GRANULE, sum(pieces[-1]) - start, most - most % GRANULE)
    return round_up(max(size, 1), GRANULE)


def slot_position(
    offset: int,
    size: int,
    capacity: int,
    preferred: int,
    taken: Sequence[tuple[int, int]],
    *,
    is_hashed: bool,
) -> int | None:
    """Return where a piece can lie in the slots' room, from `preferred` on and then from the start.

    It keeps its offset within a granule, so that its own pages can be mapped in the slot's place,
    and libraries choose the same kernels. A hash also reads the bytes back to an aligned address.
    """
    slack = _HASH_ALIGNMENT if is_hashed else 1
    positions = range(offset % GRANULE, capacity - size + 1, GRANULE)
    first = preferred // GRANULE
    for position in itertools.chain(positions[first:], positions[:first]):
        start, end = position - position % slack, position + size
        if all(end <= at - at % slack or at + length <= start for at, length in taken):
            return position
    return None


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """So many of them, evenly spaced from the first on. Between resident pages that are chosen so,
    the link never idles."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
