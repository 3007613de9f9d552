"""This module divides items into pages, and finds the dirty ones by comparing their digests."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from overspill._base.sizes import MIB, round_up
from overspill.memory.hashing import PAGE, differing, page_count
from overspill.state.job.schema import Count, ItemSpec

Rows = NDArray[np.uint64]

BATCH_BYTES = 16 * MIB
_ONES = re.compile(b"\x01\x01*")  # A literal first byte makes the search fast.


class PageRun(NamedTuple):
    """A PageRun is `size` consecutive bytes of an item, from the start of its page `first` on."""

    name: str
    first: Count
    size: Count

    @property
    def end(self) -> int:
        return self.first * PAGE + self.size


class PageTable:
    """A PageTable has a row, which starts with a digest, for each page of some items.

    All rows are in one array, because a call into NumPy for each item is slow.
    """

    def __init__(self, specs: Sequence[ItemSpec], rows: Rows) -> None:
        self.specs, self.rows = specs, rows
        self._places: dict[str, tuple[int, int]] = {}  # This has each item's first row and size.
        first = 0
        for spec in specs:
            self._places[spec.name] = first, (nbytes := spec.nbytes)
            first += page_count(nbytes)

    def __getitem__(self, name: str) -> Rows:
        first, nbytes = self._places[name]
        return self.rows[first : first + page_count(nbytes)]

    def select(self, specs: Sequence[ItemSpec]) -> "PageTable":
        """Return a table of only these items."""
        return PageTable(specs, np.concatenate([self.rows[:0], *(self[s.name] for s in specs)]))

    def indices(self, runs: Iterable[PageRun]) -> list[int]:
        """Return the row numbers of the runs' pages."""
        starts = ((self._places[run.name][0] + run.first, run.size) for run in runs)
        return [row for first, size in starts for row in range(first, first + page_count(size))]

    def runs(self, is_chosen: NDArray[np.bool_]) -> list[PageRun]:
        """Return the pages of the chosen rows."""
        runs, flags = [], is_chosen.tobytes()
        for name, (base, nbytes) in self._places.items():
            for match in _ONES.finditer(flags, base, base + page_count(nbytes)):
                first, end = match.start() - base, match.end() - base
                runs.append(PageRun(name, first, min(nbytes, end * PAGE) - first * PAGE))
        return runs

    def rows_from(self, other: Self) -> Rows:
        """Return the other table's row for each page of this one.

        Where it lacks the page, the row is one that matches nothing. So it is where the two pages
        differ in size, because their digests then prove nothing.
        """
        rows = ~self.rows
        for name, (first, nbytes) in self._places.items():
            its_first, its_bytes = other._places.get(name, (0, 0))
            count = page_count(nbytes) if nbytes == its_bytes else min(nbytes, its_bytes) // PAGE
            rows[first : first + count] = other.rows[its_first : its_first + count]
        return rows

    def dirty_since(self, other: Self) -> list[PageRun]:
        return self.runs(differing(self.rows, self.rows_from(other)))


def batches(runs: Iterable[PageRun], alignment: int = 1) -> Iterator[list[PageRun]]:
    """Yield batches that each fit one buffer, with every run at a multiple of `alignment`."""
    batch: list[PageRun] = []
    room = BATCH_BYTES
    for name, first, size in runs:
        while size:
            if part := size if size <= room else room - room % PAGE:
                batch.append(PageRun(name, first, part))
                first, size = first + part // PAGE, size - part
                room -= round_up(part, alignment)
            else:
                yield batch
                batch, room = [], BATCH_BYTES
    if batch:
        yield batch


def offsets_of(batch: Sequence[PageRun], alignment: int = 1) -> list[int]:
    """Return where each run starts in the batch's buffer, and then where the last one ends."""
    return [0, *itertools.accumulate(round_up(run.size, alignment) for run in batch)]
