"""This policy chooses which pages of an unmodified program to evict, and which to promote.

A page's heat is a decaying count of the kernel arguments that point into it. A kernel is given
where an array starts but not its length, so a page is as hot as the last pointer before it. Heat
decays with the bytes that the program touches and not with time, so the same loop gets the same
placement on a slow card as on a fast one. A sweep is as many bytes as the program holds.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from overspill._base.sizes import GIB

_DECAY_SWEEPS = 4  # Heat decays by a factor of e in this many sweeps.
# An exchange costs about four zero-copy reads. In an even sweep no page is twice as hot as another.
_FACTOR, _MARGIN = 2, 4
_ACROSS_A_BOUNDARY = 1 / 4  # An array once started here, but a longer one may have replaced it.
_MAX_COOLDOWN_DOUBLINGS = 10
_MAX_BATCH_BYTES = GIB
_FIRST_DRAIN_SECONDS, _MAX_DRAIN_SECONDS = 1.0, 16.0


class PageAccess(NamedTuple):
    address: int
    size: int
    hits: int  # This many launch arguments pointed into it since the last report.
    tail_hits: int  # This many of those were for the last array that starts in it.
    spilled: bool
    is_first: bool  # No array continues into it from the previous page.
    was_hit: bool


class AccessReport(NamedTuple):
    pages: Sequence[PageAccess]  # They are sorted by address.
    room: int
    dropped_moves: int  # This counts all the times that work did not drain in time.


class MigrationCommands(NamedTuple):
    promote: Sequence[int] = ()
    evict: Sequence[int] = ()
    drain_seconds: float = _FIRST_DRAIN_SECONDS
    pause_seconds: float = 0.02
    eager: bool = False  # The process reports again even if nothing has changed.


@dataclass(slots=True)
class _PageHistory:
    heat: float = 0.0
    exchanges: int = 0
    cooldown_end: float = 0.0  # This is in sweeps.


class HeatPolicy:
    """A HeatPolicy serves one GPU of one process. It depends only on its reports and times."""

    def __init__(self) -> None:
        self._history: dict[int, _PageHistory] = {}
        self._sweeps = 0.0
        self._dropped_moves = 0
        self._drain_seconds = _FIRST_DRAIN_SECONDS
        self._not_before = 0.0
        self._just_moved = False

    def decide(self, report: AccessReport, now: float) -> MigrationCommands:
        self._update_heat(report.pages)
        self._back_off(report.dropped_moves, now)
        if now < self._not_before:
            return MigrationCommands()
        promote, evict = self._choose(report)
        self._just_moved = bool(promote)
        return MigrationCommands(promote, evict, self._drain_seconds)

    def _update_heat(self, pages: Sequence[PageAccess]) -> None:
        reads = list(_reads(pages))
        touched = sum(page.size * count for page, count in zip(pages, reads, strict=True))
        sweeps = touched / max(1, sum(page.size for page in pages))
        self._sweeps += sweeps
        # The reads were spread over the interval, so they too have decayed a little.
        age = sweeps / _DECAY_SWEEPS
        kept, fresh = math.exp(-age), -math.expm1(-age) / age if age else 1.0
        before, self._history = self._history, {}
        for page, count in zip(pages, reads, strict=True):
            history = self._history[page.address] = before.get(page.address) or _PageHistory()
            history.heat = history.heat * kept + count * fresh

    def _back_off(self, dropped_moves: int, now: float) -> None:
        """Back off after a drain times out: a long queue needs longer, and a kernel may not end."""
        if self._just_moved and dropped_moves > self._dropped_moves:
            self._not_before = now + 4 * self._drain_seconds
            self._drain_seconds = min(2 * self._drain_seconds, _MAX_DRAIN_SECONDS)
            for history in self._history.values():
                history.exchanges, history.cooldown_end = 0, 0.0
        self._dropped_moves, self._just_moved = dropped_moves, False

    def _choose(self, report: AccessReport) -> tuple[list[int], list[int]]:
        def heat(page: PageAccess) -> float:
            return self._history[page.address].heat

        resident = (page for page in report.pages if not page.spilled and self._may_move(page))
        coldest = deque(sorted(resident, key=heat))
        promote: list[int] = []
        evict: list[int] = []
        room, promoted = report.room, 0
        for page in sorted((p for p in report.pages if p.spilled), key=heat, reverse=True):
            if promoted >= _MAX_BATCH_BYTES:
                break
            if page.size > room:
                warmest = (heat(page) - _MARGIN) / _FACTOR if self._may_move(page) else -1
                victims = self._victims(coldest, page.size - room, warmest)
                if not victims:
                    continue
                room += sum(victim.size for victim in victims)
                evict += (victim.address for victim in victims)
                for exchanged in (page, *victims):
                    self._start_cooldown(exchanged)
            room -= page.size
            promoted += page.size
            promote.append(page.address)
        return promote, evict

    def _victims(self, coldest: deque[PageAccess], needed: int, warmest: float) -> list[PageAccess]:
        """Take the coldest pages that free `needed` bytes, or none if one of them is too hot."""
        for count, page in enumerate(coldest, 1):
            if self._history[page.address].heat > warmest:
                break
            if (needed := needed - page.size) <= 0:
                return [coldest.popleft() for _ in range(count)]
        return []

    def _may_move(self, page: PageAccess) -> bool:
        return self._sweeps >= self._history[page.address].cooldown_end

    def _start_cooldown(self, page: PageAccess) -> None:
        """Prevent thrashing: an exchange soon after a page's last cooldown doubles the next one."""
        history = self._history[page.address]
        if self._sweeps > history.cooldown_end + 4 * _DECAY_SWEEPS * 2**history.exchanges:
            history.exchanges = 0
        history.cooldown_end = self._sweeps + 2**history.exchanges
        history.exchanges = min(history.exchanges + 1, _MAX_COOLDOWN_DOUBLINGS)


def _reads(pages: Sequence[PageAccess]) -> Iterator[float]:
    """Yield an estimate of how often each page was read."""
    carried = 0.0
    for page in pages:
        if page.is_first:
            carried = 0.0
        if page.was_hit:
            carried *= _ACROSS_A_BOUNDARY
        yield max(page.hits, carried)
        carried = max(page.tail_hits, carried)
