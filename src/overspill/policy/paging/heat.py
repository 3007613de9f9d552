"""Which pages of an unmodified program should be resident, judged by its launch arguments.

A kernel is given where an array starts, and not how long it is. So a page is as hot as the last
pointer before it. Heat fades with the bytes that the program touches and not with time, so the
same loop gets the same placement on a slow card as on a fast one.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from overspill._base.sizes import GIB

_MEMORY_SWEEPS = 4  # heat fades by e while the program reads all that it holds so many times
# An exchange costs about four reads in place. In an even sweep no page is twice as hot as another.
_FACTOR, _MARGIN = 2, 4
_ACROSS_A_BOUNDARY = 1 / 4  # an array once started here, but a longer one may have replaced it
_LONGEST_REST = 10  # doublings
_LARGEST_ORDER = GIB
_FIRST_DRAIN_SECONDS, _LONGEST_DRAIN_SECONDS = 1.0, 16.0


class Page(NamedTuple):
    address: int
    size: int
    hits: int
    """Launch arguments that pointed into it since the last survey."""
    tail_hits: int
    """Those for the last array that starts in it."""
    spilled: bool
    is_first: bool
    """Nothing before it runs on into it."""
    was_hit: bool


class Survey(NamedTuple):
    pages: Sequence[Page]
    """By rising address."""
    room: int
    dropped_moves: int
    """How often, in all, work did not drain in time."""


class Orders(NamedTuple):
    promote: Sequence[int] = ()
    demote: Sequence[int] = ()
    drain_seconds: float = _FIRST_DRAIN_SECONDS
    pause_seconds: float = 0.02
    eager: bool = False
    """Ask again even if there is no news."""


@dataclass(slots=True)
class _History:
    heat: float = 0.0
    exchanges: int = 0
    rests_until: float = 0.0  # in sweeps


class HeatPolicy:
    """For one GPU of one process. Its orders depend only on the surveys and times it is given."""

    def __init__(self) -> None:
        self._history: dict[int, _History] = {}
        self._sweeps = 0.0
        self._dropped_moves = 0
        self._drain_seconds = _FIRST_DRAIN_SECONDS
        self._not_before = 0.0
        self._just_ordered = False

    def decide(self, survey: Survey, now: float) -> Orders:
        self._warm(survey.pages)
        self._follow_drains(survey.dropped_moves, now)
        if now < self._not_before:
            return Orders()
        promote, demote = self._choose(survey)
        self._just_ordered = bool(promote)
        return Orders(promote, demote, self._drain_seconds)

    def _warm(self, pages: Sequence[Page]) -> None:
        reads = list(_reads(pages))
        touched = sum(page.size * count for page, count in zip(pages, reads, strict=True))
        sweeps = touched / max(1, sum(page.size for page in pages))
        self._sweeps += sweeps
        # The reads were spread over the interval, so they too have faded a little.
        age = sweeps / _MEMORY_SWEEPS
        kept, fresh = math.exp(-age), -math.expm1(-age) / age if age else 1.0
        before, self._history = self._history, {}
        for page, count in zip(pages, reads, strict=True):
            history = self._history[page.address] = before.get(page.address) or _History()
            history.heat = history.heat * kept + count * fresh

    def _follow_drains(self, dropped_moves: int, now: float) -> None:
        """A long queue needs a longer wait. A kernel that never ends must seldom be waited for."""
        if self._just_ordered and dropped_moves > self._dropped_moves:
            self._not_before = now + 4 * self._drain_seconds
            self._drain_seconds = min(2 * self._drain_seconds, _LONGEST_DRAIN_SECONDS)
            for history in self._history.values():
                history.exchanges, history.rests_until = 0, 0.0
        self._dropped_moves, self._just_ordered = dropped_moves, False

    def _choose(self, survey: Survey) -> tuple[list[int], list[int]]:
        def heat(page: Page) -> float:
            return self._history[page.address].heat

        resident = (page for page in survey.pages if not page.spilled and self._is_rested(page))
        coldest = deque(sorted(resident, key=heat))
        promote: list[int] = []
        demote: list[int] = []
        room, ordered = survey.room, 0
        for page in sorted((p for p in survey.pages if p.spilled), key=heat, reverse=True):
            if ordered >= _LARGEST_ORDER:
                break
            if page.size > room:
                warmest = (heat(page) - _MARGIN) / _FACTOR if self._is_rested(page) else -1
                victims = self._victims(coldest, page.size - room, warmest)
                if not victims:
                    continue
                room += sum(victim.size for victim in victims)
                demote += (victim.address for victim in victims)
                for exchanged in (page, *victims):
                    self._rest(exchanged)
            room -= page.size
            ordered += page.size
            promote.append(page.address)
        return promote, demote

    def _victims(self, coldest: deque[Page], needed: int, warmest: float) -> list[Page]:
        for count, page in enumerate(coldest, 1):
            if self._history[page.address].heat > warmest:
                break
            if (needed := needed - page.size) <= 0:
                return [coldest.popleft() for _ in range(count)]
        return []

    def _is_rested(self, page: Page) -> bool:
        return self._sweeps >= self._history[page.address].rests_until

    def _rest(self, page: Page) -> None:
        """Each exchange that comes soon after a page's last rest doubles its next one."""
        history = self._history[page.address]
        if self._sweeps > history.rests_until + 4 * _MEMORY_SWEEPS * 2**history.exchanges:
            history.exchanges = 0
        history.rests_until = self._sweeps + 2**history.exchanges
        history.exchanges = min(history.exchanges + 1, _LONGEST_REST)


def _reads(pages: Sequence[Page]) -> Iterator[float]:
    """How often each page was read, as far as can be told."""
    carried = 0.0
    for page in pages:
        if page.is_first:
            carried = 0.0
        if page.was_hit:
            carried *= _ACROSS_A_BOUNDARY
        yield max(page.hits, carried)
        carried = max(page.tail_hits, carried)
