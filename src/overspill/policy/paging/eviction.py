"""These policies choose which resident page is evicted first.

Arrays use `Reuse`, and the simulator compares it with the others.
"""

import heapq
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain
from typing import Generic, Protocol, TypeVar

Page = TypeVar("Page", bound=Hashable)


class EvictionPolicy(Protocol[Page]):
    """An eviction policy is told of each use of a resident page, and ranks those pages."""

    def admit(self, page: Page, displaced: bool) -> None:
        """Add a page that became resident, in free room or not. This is not yet a use."""

    def use(self, page: Page, /) -> None: ...

    def victims(self) -> Iterator[Page]:
        """Return the resident pages in the order of eviction. Any other call invalidates it."""

    def remove(self, page: Page) -> None: ...


class Fifo(Generic[Page]):
    def __init__(self) -> None:
        self._uses: OrderedDict[Page, int] = OrderedDict()

    def admit(self, page: Page, displaced: bool) -> None:
        self._uses[page] = -1  # The use that brought the page in does not count.

    def use(self, page: Page) -> None:
        self._uses[page] += 1

    def victims(self) -> Iterator[Page]:
        return iter(self._uses)

    def remove(self, page: Page) -> None:
        del self._uses[page]


class Lru(Fifo[Page]):
    def use(self, page: Page) -> None:
        self._uses.move_to_end(page)


class Clock(Fifo[Page]):
    """CLOCK gives a second chance to a page that was used since the hand last passed it."""

    def victims(self) -> Iterator[Page]:
        while self._uses and self._uses[page := next(iter(self._uses))] > 0:
            self._uses[page] = 0
            self._uses.move_to_end(page)
        return iter(self._uses)


class Reuse(Generic[Page]):
    """This policy is scan-resistant: a sweep passes through without flushing what is resident.

    A page that displaces another is cold, and is evicted first. It becomes hot if it is reused
    sooner than the least recently used hot page, which then becomes cold. This is the idea of LIRS
    (Jiang and Zhang, 2002). Further uses while it stays resident do not count, since a sweep in
    steps of less than a page makes several.
    """

    def __init__(self) -> None:
        self._hot: OrderedDict[Page, None] = OrderedDict()
        self._cold: OrderedDict[Page, bool] = OrderedDict()  # It is true once the page is used.
        self._used_at: dict[Page, int] = {}
        self._clock = 0

    def admit(self, page: Page, displaced: bool) -> None:
        self.remove(page)
        if displaced:
            self._cold[page] = False
        else:
            self._hot[page], self._used_at[page] = None, self._clock

    def use(self, *pages: Page) -> None:
        hot, used_at = self._hot, self._used_at
        for page in pages:
            if page in hot:
                hot.move_to_end(page)
            else:
                self._use_cold(page)
            used_at[page] = self._clock = self._clock + 1

    def victims(self) -> Iterator[Page]:
        return chain(self._cold, self._hot)

    def remove(self, page: Page) -> None:
        self._hot.pop(page, None)
        self._cold.pop(page, None)

    def forget(self, page: Page) -> None:
        """Remove a page that was freed, with its history."""
        self.remove(page)
        self._used_at.pop(page, None)

    def _use_cold(self, page: Page) -> None:
        oldest, last_use = next(iter(self._hot), None), self._used_at.get(page, -1)
        if oldest is None or self._cold.get(page) or last_use <= self._used_at[oldest]:
            self._cold[page] = True
            self._cold.move_to_end(page)
        else:
            self._cold.pop(page, None)
            del self._hot[oldest]
            self._hot[page], self._cold[oldest] = None, False
            self._cold.move_to_end(oldest, last=False)


class Belady(Generic[Page]):
    """Belady's optimal policy evicts the page whose next use is furthest away."""

    def __init__(self, future: Sequence[Page]) -> None:
        """`use` must then be called for exactly these pages, in order."""
        self._future = future
        # After a page's last use it is due one lap later, so that every due time names its page.
        self._dues: list[int] = []  # There is one for each use to come, and the next is last.
        upcoming: dict[Page, int] = {}
        for position in reversed(range(len(future))):
            page = future[position]
            self._dues.append(upcoming.get(page, len(future) + position))
            upcoming[page] = position
        self._due: dict[Page, int] = {}
        self._heap: list[int] = []  # These are negated due times, and some are stale.

    def admit(self, page: Page, displaced: bool) -> None:
        pass

    def use(self, page: Page) -> None:
        self._due[page] = due = self._dues.pop()
        heapq.heappush(self._heap, -due)

    def victims(self) -> Iterator[Page]:
        while self._heap:
            due = -self._heap[0]
            if self._due.get(page := self._future[due % len(self._future)]) == due:
                yield page
                break
            heapq.heappop(self._heap)
        yield from sorted(self._due, key=self._due.__getitem__, reverse=True)[1:]

    def remove(self, page: Page) -> None:
        del self._due[page]
