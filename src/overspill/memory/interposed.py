"""The interposer's pages on one GPU, as a planner in the same process sees them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import c_uint64, c_void_p
from dataclasses import dataclass
from itertools import accumulate

from overspill._base.errors import NoRoomError
from overspill.memory import native
from overspill.memory.driver import USES_HOST_PAGE_TABLES, Driver
from overspill.memory.interposer import Account, Move, PageReport, interposer
from overspill.memory.native import FAST, SLOW


@dataclass(slots=True, eq=False)
class Page:
    address: int
    size: int
    spilled: bool

    def overlap(self, address: int, size: int) -> int:
        return min(self.address + self.size, address + size) - max(self.address, address)

    @staticmethod
    def beyond(pages: Sequence[Page], nbytes: int) -> dict[Page, bool]:
        """Whether each ends after the first `nbytes` of them."""
        ends = accumulate(page.size for page in pages)
        return {page: end > nbytes for page, end in zip(pages, ends, strict=True)}


class Span:
    """A stretch of the program's own memory, which can be staged."""

    def __init__(self, space: GuestSpace, address: int, size: int, pages: list[Page]) -> None:
        self._space = space
        self.address = address
        self.size = size
        self.pages = pages
        self.slow_bytes = 0
        self.count_spilled()

    def count_spilled(self) -> None:
        self.slow_bytes = sum(p.overlap(self.address, self.size) for p in self.pages if p.spilled)

    def fetch(self, offset: int, size: int, slot: c_void_p) -> None:
        interposer().ovs_run_ring_fetch(self._space.ordinal, self.address + offset, size, slot)

    def free(self) -> None:
        """Only one that came from `GuestSpace.allocate`."""
        if self.pages:
            self._space.claim(self.pages, False)
            self._space.forget([self])
            with self._space.driver() as driver:
                driver.call("cuCtxSynchronize")
                driver.call("cuMemFree_v2", self.address)


class GuestSpace:
    """What it believes of a page's tier may be out of date, which only costs time."""

    def __init__(self, ordinal: int, account: Account) -> None:
        self.ordinal = ordinal
        self.account = account
        self.ring_bytes = 0
        self.arena = 0
        self.scratch_bytes = self.packed_bytes = 0
        self._spans: set[Span] = set()
        self._pages: dict[int, Page] = {}
        self._moved_pages = 0

    @classmethod
    def on(cls, ordinal: int) -> GuestSpace | None:
        account = interposer().ovs_run_account(ordinal)
        return cls(ordinal, account.contents) if account else None

    def capacity(self) -> int:
        return int(interposer().ovs_run_capacity(self.ordinal))

    def span(self, address: int, size: int) -> Span | None:
        """None unless all of it is paged."""
        pages: list[Page] = []
        at = address
        while at < address + size:
            if not (report := _report(at)).size:
                return None
            page = Page(report.address, report.size, report.tier == SLOW)
            pages.append(self._pages.get(page.address, page))
            at = page.address + page.size
        self._pages.update((page.address, page) for page in pages)
        self._spans.add(span := Span(self, address, size, pages))
        return span

    def allocate(self, size: int, fast_bytes: int) -> Span:
        """Claimed memory of the planner's own, which is born resident if there is room."""
        with self.driver() as driver:
            address = driver.make("cuMemAlloc_v2", size)
            if (span := self.span(address, size)) is None:
                driver.call("cuMemFree_v2", address)
                raise NoRoomError("new memory cannot be paged")
        self.claim(span.pages, True)
        return span

    def drain(self) -> None:
        with self.driver() as driver:
            driver.call("cuCtxSynchronize")

    def is_coherent(self) -> bool:
        with self.driver() as driver:
            return bool(driver.ask("cuDeviceGetAttribute", USES_HOST_PAGE_TABLES, self.ordinal))

    @contextmanager
    def driver(self) -> Iterator[Driver]:
        """With the GPU's primary context current. Its calls pass through the interposer."""
        driver = Driver()
        with driver.primary_context(self.ordinal):
            yield driver

    def forget(self, spans: Iterable[Span]) -> None:
        for span in spans:
            self._spans.discard(span)
            span.pages, span.slow_bytes = [], 0
        self._pages = {page.address: page for span in self._spans for page in span.pages}

    def claim(self, pages: Iterable[Page], claimed: bool) -> None:
        """The launcher leaves claimed pages alone."""
        for page in pages:
            interposer().ovs_run_claim(page.address, claimed)

    def refresh(self) -> None:
        if self._moved_pages == self.account.moved_pages:
            return
        self._moved_pages = self.account.moved_pages
        for page in self._pages.values():
            page.spilled = _report(page.address).tier == SLOW
        for span in self._spans:
            span.count_spilled()

    def rearrange(self, spill: Mapping[Page, bool], ring_bytes: int) -> None:
        """Changing the ring's size needs it to hold no slots."""
        moves = [
            Move(page.address, SLOW if spilled else FAST)
            for page, spilled in spill.items()
            if spilled != page.spilled
        ]
        arena, counters = c_uint64(self.arena), native.Counters()
        try:
            array = (Move * len(moves))(*moves)
            interposer().ovs_run_rearrange(self.ordinal, array, len(moves), ring_bytes, arena)
        finally:
            native.core().ovs_read_counters(interposer().ovs_run_space(self.ordinal), counters)
            self.ring_bytes, self.arena = counters.ring_bytes, arena.value
            self.refresh()

    def begin_staging(self, stream: int, every_stream: bool) -> None:
        interposer().ovs_run_ring_begin(self.ordinal, stream, every_stream)


def anything_spills() -> bool:
    return bool(interposer().ovs_run_spills())


def _report(address: int) -> PageReport:
    interposer().ovs_run_page(address, report := PageReport())
    return report
