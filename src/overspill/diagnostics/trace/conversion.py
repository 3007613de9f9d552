"""From a journal's addresses to a trace's buffers and names."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from overspill.diagnostics.trace import journal
from overspill.diagnostics.trace.journal import Record
from overspill.diagnostics.trace.model import (
    Budget,
    Buffer,
    How,
    Kind,
    Move,
    Pause,
    Space,
    Stall,
    Tier,
    Transfer,
    Use,
)
from overspill.diagnostics.trace.ranges import Ranges
from overspill.memory.tracing import WHAT_IS_SPILLED, Happening

_TIERS = list(Tier)  # as the core numbers them
_NO_LIMIT = 1 << 62
_how = cache(How)


def convert(data: bytes, start_ns: int) -> tuple[list[Space], bool]:
    """Return the spaces with a use or a name, and whether the journal could be read to its end.

    The others only probed the driver or measured the link.
    """
    processes: defaultdict[int, _Process] = defaultdict(_Process)
    is_whole = True
    try:
        for record in journal.records(data):
            time = max(0, record.start_ns - start_ns)
            _HANDLERS[record.what](processes[record.process], record, time)
    except journal.TornError:
        is_whole = False
    spaces = [space for process in processes.values() for space in process.finish()]
    return spaces, is_whole


@dataclass(eq=False)
class _Tracked:
    """A buffer. It joins its space with its first page."""

    space: Space
    buffer: Buffer
    index: int = -1
    is_slow: bytearray = field(default_factory=bytearray)
    """By page."""
    names: Ranges[str] = field(default_factory=Ranges)
    past_names: Ranges[str] = field(default_factory=Ranges)
    """The same, but none is ever taken away."""

    def spilled(self, offset: int, size: int) -> int:
        page_size, is_slow, end = self.buffer.page_size, self.is_slow, offset + size
        first, last = offset // page_size, (end - 1) // page_size
        whole = is_slow.count(1, first, last + 1) * page_size
        return whole - is_slow[first] * (offset % page_size) - is_slow[last] * (-end % page_size)

    def name_in(self, names: Ranges[str], offset: int, size: int) -> str:
        """That which covers the most."""
        found = names.within(offset, offset + size)
        return max(found, key=lambda each: each[1] - each[0])[2] if found else self.buffer.name


class _Mapping(NamedTuple):
    tracked: _Tracked
    address: int


class _Piece(NamedTuple):
    tracked: _Tracked
    offset: int
    size: int
    name: str
    is_beneath: bool
    """Whether one of our own spaces lies on it."""


class _Process:
    """A freed buffer keeps its addresses until another takes them: a GPU's times arrive late.

    Under `overspill run`, one of our own spaces lies on views of the interposer's pages. Then a
    guess from a launch is about those, and all else about the buffer at home there. Such a guess
    repeats what that space records, so it is kept only where the interposer has spilled the page.
    """

    def __init__(self) -> None:
        self._spaces: list[Space] = []
        self._open: dict[int, Space] = {}
        self._buffers: list[_Tracked] = []
        self._homes: Ranges[_Mapping] = Ranges()
        self._views: Ranges[_Mapping] = Ranges()
        self._known: dict[tuple[int, int, bool], list[_Piece]] = {}

    def opened(self, record: Record, _: int) -> None:
        device = f"cuda:{record.size - 1}" if record.size else "cpu"
        self._spaces.append(space := Space(record.process, device, None))
        self._open[record.space] = space

    def budget(self, record: Record, time: int) -> None:
        size = record.size if record.size < _NO_LIMIT else None
        space = self._open.get(record.space)
        if space and not (space.budgets and space.budgets[-1].size == size):
            space.budgets.append(Budget(time, size))

    def buffer(self, record: Record, time: int) -> None:
        if space := self._open.get(record.space):
            tracked = _Tracked(space, Buffer("", record.address, 0, record.value, time))
            end = record.address + record.size
            self._homes.set(record.address, end, _Mapping(tracked, record.address))
            self._views.set(record.address, end, None)
            self._known.clear()

    def view(self, record: Record, _: int) -> None:
        if tracked := self._home(record.value):
            end = record.address + record.size
            self._views.set(record.address, end, _Mapping(tracked, record.address))
            self._known.clear()

    def freed(self, record: Record, time: int) -> None:
        if tracked := self._home(record.address):
            tracked.buffer.freed_ns = time
            self._known.clear()

    def born(self, record: Record, time: int) -> None:
        if not (tracked := self._home(record.address)):
            return
        space, buffer, tier = tracked.space, tracked.buffer, _TIERS[record.value]
        if tracked.index < 0:
            tracked.index, buffer.name = len(space.buffers), f"buffer {len(space.buffers)}"
            space.buffers.append(buffer)
            self._buffers.append(tracked)
        space.births.append(Move(tracked.index, buffer.size, record.size, tier, time, 0, False))
        tracked.is_slow.append(tier is Tier.SLOW)
        buffer.size += record.size
        self._known.clear()

    def moved(self, record: Record, time: int) -> None:
        tier, copied = _TIERS[record.value], record.what == Happening.MOVED
        for tracked, offset, size, name, _ in self._pieces(record):
            tracked.is_slow[offset // tracked.buffer.page_size] = tier is Tier.SLOW
            move = Move(tracked.index, offset, size, tier, time, record.duration_ns, copied, name)
            tracked.space.moves.append(move)

    def paused(self, record: Record, time: int) -> None:
        if space := self._open.get(record.space):
            space.pauses.append(Pause(time, record.duration_ns))

    def transferred(self, record: Record, time: int) -> None:
        pieces = self._pieces(record)
        for tracked, offset, size, name, _ in pieces:
            crossed, duration = record.value, record.duration_ns * size // record.size
            if crossed == WHAT_IS_SPILLED or len(pieces) > 1:
                crossed = tracked.spilled(offset, size)
            space = tracked.space
            transfers = space.fetches if record.what == Happening.FETCHED else space.sends
            transfers.append(Transfer(tracked.index, offset, size, crossed, time, duration, name))
            time += duration

    def stalled(self, record: Record, time: int) -> None:
        for tracked, offset, size, name, _ in self._pieces(record):
            duration = record.duration_ns * size // record.size
            tracked.space.stalls.append(Stall(tracked.index, offset, size, time, duration, name))
            time += duration

    def used(self, record: Record, time: int) -> None:
        how = _how(record.value)
        for tracked, offset, size, name, is_beneath in self._pieces(record, how is How.GUESSED):
            spilled = tracked.spilled(offset, size)
            if tracked.buffer.freed_ns is None and (spilled or not is_beneath):
                duration = record.duration_ns * size // record.size
                use = Use(tracked.index, offset, size, how, time, duration, spilled, name)
                tracked.space.uses.append(use)
                time += duration

    def named(self, record: Record, _: int) -> None:
        for start, end, (tracked, base) in self._mappings(record, False):
            tracked.names.set(start - base, end - base, record.name or None)
            if record.name:
                tracked.past_names.set(start - base, end - base, record.name)
                space = tracked.space
                space.kinds[record.name] = Kind(record.value)
                space.sizes[record.name] = max(record.size, space.sizes.get(record.name, 0))
        self._known.clear()

    def finish(self) -> list[Space]:
        by_place = {(id(tracked.space), tracked.index): tracked for tracked in self._buffers}
        spaces = [space for space in self._spaces if space.uses or space.kinds]
        for space in spaces:
            for birth in space.births:
                tracked = by_place[id(space), birth.buffer]
                birth.name = tracked.name_in(tracked.past_names, birth.offset, birth.size)
            space.sort()
            last_ns = space.uses[-1].time_ns if space.uses else _NO_LIMIT
            budgets = [each for each in space.budgets if each.time_ns <= last_ns]
            space.budget = budgets[-1].size if budgets else None
        for tracked in self._buffers:
            _name_after_contents(tracked)
        return spaces

    def _home(self, address: int) -> _Tracked | None:
        found = self._homes.within(address, address + 1)
        return found[0][2].tracked if found else None

    def _mappings(self, record: Record, is_guess: bool) -> list[tuple[int, int, _Mapping]]:
        start, end = record.address, record.address + record.size
        homes = self._homes.within(start, end)
        if homes and not is_guess and homes[0][2].tracked.buffer.freed_ns is None:
            return homes
        return self._views.within(start, end) or homes

    def _pieces(self, record: Record, is_guess: bool = False) -> list[_Piece]:
        key = (record.address, record.size, is_guess)
        if (pieces := self._known.get(key)) is None:
            pieces = self._known[key] = []
            for start, end, (tracked, base) in self._mappings(record, is_guess):
                offset = start - base
                if (size := min(end - base, tracked.buffer.size) - offset) > 0:
                    name = tracked.name_in(tracked.names, offset, size)
                    above = self._home(start) or tracked
                    is_beneath = above is not tracked and above.buffer.freed_ns is None
                    pieces.append(_Piece(tracked, offset, size, name, is_beneath))
        return pieces


def _name_after_contents(tracked: _Tracked) -> None:
    sizes: Counter[str] = Counter()
    for start, end, name in tracked.past_names.within(0, tracked.buffer.size):
        sizes[name] += end - start
    if sizes:
        largest, space, buffer = sizes.most_common(1)[0][0], tracked.space, tracked.buffer
        buffer.name = largest + (f" and {len(sizes) - 1} more" if len(sizes) > 1 else "")
        space.kinds.setdefault(buffer.name, space.kinds[largest])
        space.sizes.setdefault(buffer.name, buffer.size)


_HANDLERS: dict[int, Callable[[_Process, Record, int], None]] = {
    Happening.OPENED: _Process.opened,
    Happening.BUDGET: _Process.budget,
    Happening.BUFFER: _Process.buffer,
    Happening.VIEW: _Process.view,
    Happening.FREED: _Process.freed,
    Happening.BORN: _Process.born,
    Happening.MOVED: _Process.moved,
    Happening.FLIPPED: _Process.moved,
    Happening.PAUSED: _Process.paused,
    Happening.FETCHED: _Process.transferred,
    Happening.SENT: _Process.transferred,
    Happening.STALLED: _Process.stalled,
    Happening.NAMED: _Process.named,
    Happening.USED: _Process.used,
}
