"""Which resident page goes first. Arrays use `Reuse`; the others are there to compare it with."""

import heapq
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Generic, Protocol, TypeVar

Page = TypeVar("Page", bound=Hashable)


class Eviction(Protocol[Page]):
    def admit(self, page: Page, displaced: bool) -> None:
        """It has become resident, at another's expense or in free room. That is no use yet."""

    def use(self, page: Page) -> None:
        """Of a resident page."""

    def victims(self) -> Iterator[Page]:
        """The resident pages, the first to go first. Any other call ends the iterator."""

    def remove(self, page: Page) -> None: ...


class Fifo(Generic[Page]):
    def __init__(self) -> None:
        self._pages: OrderedDict[Page, None] = OrderedDict()

    def admit(self, page: Page, displaced: bool) -> None:
        self._pages[page] = None

    def use(self, page: Page) -> None:
        pass

    def victims(self) -> Iterator[Page]:
        return iter(self._pages)

    def remove(self, page: Page) -> None:
        del self._pages[page]


class Lru(Fifo[Page]):
    def use(self, page: Page) -> None:
        self._pages.move_to_end(page)


class Clock(Fifo[Page]):
    """The hand passes over a page that was used since it last came by. The use that brought the
    page in does not count."""

    def __init__(self) -> None:
        super().__init__()
        self._uses: dict[Page, int] = {}

    def admit(self, page: Page, displaced: bool) -> None:
        self._pages[page], self._uses[page] = None, -1

    def use(self, page: Page) -> None:
        self._uses[page] += 1

    def victims(self) -> Iterator[Page]:
        while self._pages and self._uses[page := next(iter(self._pages))] > 0:
            self._uses[page] = 0
            self._pages.move_to_end(page)
        return iter(self._pages)

    def remove(self, page: Page) -> None:
        del self._pages[page], self._uses[page]


class Reuse(Generic[Page]):
    """A page must earn its stay, so a sweep passes through without flushing what is resident.

    One that displaces another is only passing, and goes first. It is kept if it comes back sooner
    than the idlest kept page is used, which then takes its place among the passing. This is the
    idea of LIRS (Jiang and Zhang, 2002). Further uses in one visit earn nothing, since a sweep in
    steps of less than a page makes several.
    """

    def __init__(self) -> None:
        self._kept: OrderedDict[Page, None] = OrderedDict()
        self._passing: OrderedDict[Page, bool] = OrderedDict()  # whether used in this visit
        self._used_at: dict[Page, int] = {}
        self._clock = 0

    def admit(self, page: Page, displaced: bool) -> None:
        if page in self._kept or page in self._passing:
            self.remove(page)
        if displaced:
            self._passing[page] = False
        else:
            self._kept[page], self._used_at[page] = None, self._clock

    def use(self, page: Page) -> None:
        self._clock += 1
        before, self._used_at[page] = self._used_at.get(page, -1), self._clock
        if page in self._kept:
            self._kept.move_to_end(page)
            return
        is_back = before >= 0 and not self._passing.get(page)
        idlest = next(iter(self._kept), None) if is_back else None
        if idlest is None or before <= self._used_at[idlest]:
            self._passing[page] = True
            self._passing.move_to_end(page)
            return
        self._passing.pop(page, None)
        del self._kept[idlest]
        self._kept[page], self._passing[idlest] = None, False
        self._passing.move_to_end(idlest, last=False)

    def use_all(self, pages: Iterable[Page]) -> None:
        """`use` for each, and quicker for those that are kept."""
        kept, used_at = self._kept, self._used_at
        for page in pages:
            if page in kept:
                used_at[page] = self._clock = self._clock + 1
                kept.move_to_end(page)
            else:
                self.use(page)

    def victims(self) -> Iterator[Page]:
        return chain(self._passing, self._kept)

    def remove(self, page: Page) -> None:
        self._kept.pop(page, None)
        self._passing.pop(page, None)

    def forget(self, page: Page) -> None:
        """It was freed."""
        self.remove(page)
        self._used_at.pop(page, None)


class Belady(Generic[Page]):
    """The page whose next use is furthest away. No policy misses less, and none can know that."""

    def __init__(self, future: Sequence[Page]) -> None:
        """`use` must then be called for exactly these, in order."""
        self._future = future
        # After a page's last use it is due one lap later, so that every due time names its page.
        self._dues: list[int] = []  # for each use that is to come, the next one last
        upcoming: dict[Page, int] = {}
        for position in reversed(range(len(future))):
            page = future[position]
            self._dues.append(upcoming.get(page, len(future) + position))
            upcoming[page] = position
        self._due: dict[Page, int] = {}
        self._heap: list[int] = []  # due times, negated, stale ones among them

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
