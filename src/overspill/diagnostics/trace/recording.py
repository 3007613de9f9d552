"""This module records a run: the C core writes a journal, which is then replayed into a trace.

The journal knows only addresses, and the replay finds the buffer and the name of each.
"""

import importlib.metadata
import os
import struct
import tempfile
import time
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

from overspill._base.errors import UnsupportedError
from overspill._base.sizes import MIB
from overspill.diagnostics.trace.model import SpaceTrace, Trace, TracedBuffer, TraceEvent, TraceTier
from overspill.memory import tracing
from overspill.memory.tracing import NameKind, RecordType, UseFlags

LARGEST = 64 * MIB
HEAD = struct.Struct("=7Q2IQ")  # This is the core's `ovs_record`, which a name follows.
_NVTX_LIBRARIES = {
    "nvidia-nvtx": "nvidia/cu13/lib/libnvtx3interop.so.1",
    "nvidia-nvtx-cu12": "nvidia/nvtx/lib/libnvToolsExt.so.1",
}
_TIERS = list(TraceTier)  # The core numbers them in this order.
_START, _END = itemgetter(0), itemgetter(1)
_NO_LIMIT = 1 << 62
_RANGE_TRACKS: dict[int, str] = {
    RecordType.USED: "uses",
    RecordType.MOVED: "moves",
    RecordType.FLIPPED: "moves",
    RecordType.FETCHED: "fetches",
    RecordType.SENT: "sends",
    RecordType.STALLED: "stalls",
}
_use_flags = cache(UseFlags)
_Value = TypeVar("_Value")


class Recording:
    """A Recording owns the journal of one run, which `environment` makes a program write."""

    def __init__(self) -> None:
        try:
            fd, self._path = tempfile.mkstemp(prefix="overspill-journal-")
        except OSError as error:
            problem = f"Cannot make the trace's journal: {error.strerror}."
            raise UnsupportedError(f"{problem} Set TMPDIR to a writable folder.") from None
        self._file = os.fdopen(fd, "rb")  # It stays open, as the program may clear the folder.
        self._start_ns = time.monotonic_ns()

    def environment(self) -> dict[str, str]:
        library = nvtx_library()
        return {tracing.JOURNAL: self._path} | ({tracing.NVTX: library} if library else {})

    def trace(self, command: Sequence[str]) -> Trace:
        data = self._file.read()
        spaces, is_whole = convert(data, self._start_ns)
        disk = os.fstatvfs(self._file.fileno())
        is_full = len(data) >= LARGEST or (disk.f_blocks > 0 and not disk.f_bavail)
        was_removed = not os.fstat(self._file.fileno()).st_nlink
        return Trace(spaces, list(command), truncated=is_full or was_removed or not is_whole)

    def close(self) -> None:
        """Remove the journal, which makes processes that are still running stop recording."""
        if os.fstat(self._file.fileno()).st_nlink:
            os.unlink(self._path)  # noqa: PTH108
        self._file.close()


def nvtx_library() -> str | None:
    for package, file in _NVTX_LIBRARIES.items():
        for installed in importlib.metadata.distributions(name=package):
            if os.access(path := str(installed.locate_file(file)), os.R_OK):
                return path
    return None


class JournalRecord(NamedTuple):
    what: int
    address: int
    size: int
    value: int
    start_ns: int
    duration_ns: int
    space: int
    process: int
    name: str


def records(data: bytes) -> Iterator[JournalRecord]:
    """Yield the records. Raise struct.error at one of which a full disk took only a part."""
    at, types = 0, len(RecordType)
    while at < len(data):
        head = HEAD.unpack_from(data, at)
        start, length = at + HEAD.size, head[-1]
        at = start + length
        if head[0] >= types or length > tracing.LONGEST_NAME or at > len(data):
            raise struct.error("The record is damaged.")
        yield JournalRecord._make((*head[:8], data[start:at].decode(errors="ignore")))


def convert(data: bytes, start_ns: int) -> tuple[list[SpaceTrace], bool]:
    """Return the spaces with a use or a name, and whether the journal could be read to its end.

    The other spaces only probed the driver or measured the link.
    """
    processes: defaultdict[int, _ProcessReplay] = defaultdict(_ProcessReplay)
    is_whole = True
    try:
        for record in records(data):
            processes[record.process].add(record, max(0, record.start_ns - start_ns))
    except struct.error:
        is_whole = False
    return [space for process in processes.values() for space in process.finish()], is_whole


class RangeMap(Generic[_Value]):
    """A RangeMap holds disjoint half-open ranges. A new range replaces whatever it covers."""

    def __init__(self) -> None:
        self._entries: list[tuple[int, int, _Value]] = []

    def set(self, start: int, end: int, value: _Value | None) -> None:
        """Give a range a value, or clear it if `value` is None."""
        if start >= end:
            return
        where = self._touching(start, end)
        old = self._entries[where]
        new = [] if value is None else [(start, end, value)]
        if old and old[0][0] < start:
            new.insert(0, (old[0][0], start, old[0][2]))
        if old and old[-1][1] > end:
            new.append((end, old[-1][1], old[-1][2]))
        self._entries[where] = new

    def within(self, start: int, end: int) -> list[tuple[int, int, _Value]]:
        """Return the entries that overlap a range, in order and clipped to it."""
        entries = self._entries[self._touching(start, end)] if start < end else []
        return [(max(start, first), min(end, last), value) for first, last, value in entries]

    def _touching(self, start: int, end: int) -> slice:
        first = bisect_right(self._entries, start, key=_END)
        return slice(first, bisect_left(self._entries, end, first, key=_START))


class _BufferReplay:
    """A _BufferReplay follows the tiers of a buffer's pages and the names of its ranges."""

    def __init__(self, space: SpaceTrace, buffer: TracedBuffer) -> None:
        self.space, self.buffer, self.index = space, buffer, -1
        self.births: list[TraceEvent] = []
        self.is_slow = bytearray()  # It has one byte for each page.
        self.names: RangeMap[str] = RangeMap()
        self.past_names: RangeMap[str] = RangeMap()  # No name is ever removed from it.

    def add_page(self, size: int, tier: TraceTier, time: int) -> None:
        """Grow the buffer by a page. It joins its space with the first one."""
        if self.index < 0:
            self.index = len(self.space.buffers)
            self.buffer.name = f"buffer {self.index}"
            self.space.buffers.append(self.buffer)
        self.births.append(birth := TraceEvent(self.index, self.buffer.size, size, time, tier=tier))
        self.space.births.append(birth)
        self.is_slow.append(tier is TraceTier.SLOW)
        self.buffer.size += size

    def spilled(self, offset: int, size: int) -> int:
        page_size, is_slow, end = self.buffer.page_size, self.is_slow, offset + size
        first, last = offset // page_size, (end - 1) // page_size
        whole = is_slow.count(1, first, last + 1) * page_size
        return whole - is_slow[first] * (offset % page_size) - is_slow[last] * (-end % page_size)

    def name_in(self, names: RangeMap[str], offset: int, size: int) -> str:
        """Return the name that covers the most of a range."""
        found = names.within(offset, offset + size)
        return max(found, key=lambda each: each[1] - each[0])[2] if found else self.buffer.name

    def finish(self) -> None:
        """Name the pages and the buffer after what they came to hold."""
        for birth in self.births:
            birth.name = self.name_in(self.past_names, birth.offset, birth.size)
        sizes: Counter[str] = Counter()
        for start, end, name in self.past_names.within(0, self.buffer.size):
            sizes[name] += end - start
        if sizes:
            largest, names = sizes.most_common(1)[0][0], self.space.names
            self.buffer.name = largest + (f" and {len(sizes) - 1} more" if len(sizes) > 1 else "")
            names.setdefault(self.buffer.name, (names[largest][0], self.buffer.size))


_Mapped = tuple[_BufferReplay, int]
"""A mapping is a buffer and the address of its first byte."""
_NamedRange = tuple[_BufferReplay, int, int, str, bool]
"""A range is a buffer, an offset, a size, a name, and whether one of our own spaces lies on it."""


class _ProcessReplay:
    """A _ProcessReplay rebuilds the spaces of one process from its records.

    A freed buffer keeps its addresses until another takes them, because a GPU's times arrive late.

    Under `overspill run`, one of our own spaces lies on views of the interposer's pages. A use that
    is guessed from a launch then concerns those pages, and any other record concerns our buffer.
    The guess repeats what our space records, so it is kept only if the interposer spilled the page.
    """

    def __init__(self) -> None:
        self._spaces: list[SpaceTrace] = []
        self._open: dict[int, SpaceTrace] = {}
        self._buffers: list[_BufferReplay] = []
        self._owners: RangeMap[_Mapped] = RangeMap()
        self._views: RangeMap[_Mapped] = RangeMap()
        self._resolved: dict[tuple[int, int, bool], list[_NamedRange]] = {}

    def add(self, record: JournalRecord, time: int) -> None:
        what, space = record.what, self._open.get(record.space)
        if track := _RANGE_TRACKS.get(what):
            self._add_events(track, record, time)
        elif what == RecordType.OPENED:
            device = f"cuda:{record.size - 1}" if record.size else "cpu"
            self._open[record.space] = SpaceTrace(record.process, device, None)
            self._spaces.append(self._open[record.space])
        elif space and what == RecordType.PAUSED:
            space.pauses.append(TraceEvent(0, 0, 0, time, record.duration_ns, "pages move"))
        elif space and what == RecordType.BUDGET:
            size = record.size if record.size < _NO_LIMIT else None
            if not space.budgets or space.budgets[-1][1] != size:
                space.budgets.append((time, size))
        else:
            self._update_mappings(record, space, time)
            self._resolved.clear()

    def finish(self) -> list[SpaceTrace]:
        for replay in self._buffers:
            replay.finish()
        for space in self._spaces:
            space.sort()
            last_ns = space.uses[-1].time_ns if space.uses else _NO_LIMIT
            sizes = [size for time_ns, size in space.budgets if time_ns <= last_ns]
            space.budget = sizes[-1] if sizes else None
        return [space for space in self._spaces if space.uses or space.names]

    def _add_events(self, track: str, record: JournalRecord, time: int) -> None:
        """Add an event for each buffer in the record's range, with a share of its duration."""
        is_guess = track == "uses" and _use_flags(record.value) is UseFlags.GUESSED
        ranges = self._resolve(record, is_guess)
        for replay, offset, size, name, is_beneath in ranges:
            duration = record.duration_ns * size // record.size
            event = TraceEvent(replay.index, offset, size, time, duration, name)
            if track == "uses":
                event.how, event.spilled = _use_flags(record.value), replay.spilled(offset, size)
                if replay.buffer.freed_ns is not None or (is_beneath and not event.spilled):
                    continue
            elif track == "moves":
                event.tier, event.copied = _TIERS[record.value], record.what == RecordType.MOVED
                replay.is_slow[offset // replay.buffer.page_size] = event.tier is TraceTier.SLOW
            elif track != "stalls":
                is_known = record.value != tracing.ALL_SPILLED_BYTES and len(ranges) == 1
                event.crossed = record.value if is_known else replay.spilled(offset, size)
            getattr(replay.space, track).append(event)
            time += duration

    def _update_mappings(self, record: JournalRecord, space: SpaceTrace | None, time: int) -> None:
        start, end = record.address, record.address + record.size
        match record.what:
            case RecordType.BUFFER if space:
                added = _BufferReplay(space, TracedBuffer("", start, 0, record.value, time))
                self._buffers.append(added)
                self._owners.set(start, end, (added, start))
                self._views.set(start, end, None)
            case RecordType.VIEW if owner := self._owner(record.value):
                self._views.set(start, end, (owner, start))
            case RecordType.FREED if owner := self._owner(start):
                owner.buffer.freed_ns = time
            case RecordType.BORN if owner := self._owner(start):
                owner.add_page(record.size, _TIERS[record.value], time)
            case RecordType.NAMED:
                for first, last, (replay, base) in self._mappings(record, is_guess=False):
                    replay.names.set(first - base, last - base, record.name or None)
                    if record.name:
                        replay.past_names.set(first - base, last - base, record.name)
                        kind, names = NameKind(record.value), replay.space.names
                        _, size = names.get(record.name, (kind, 0))
                        names[record.name] = kind, max(size, record.size)

    def _owner(self, address: int) -> _BufferReplay | None:
        return next((owner for _, _, (owner, _) in self._owners.within(address, address + 1)), None)

    def _mappings(self, record: JournalRecord, is_guess: bool) -> list[tuple[int, int, _Mapped]]:
        start, end = record.address, record.address + record.size
        owned = self._owners.within(start, end)
        if owned and not is_guess and owned[0][2][0].buffer.freed_ns is None:
            return owned
        return self._views.within(start, end) or owned

    def _resolve(self, record: JournalRecord, is_guess: bool) -> list[_NamedRange]:
        key = (record.address, record.size, is_guess)
        if (ranges := self._resolved.get(key)) is None:
            ranges = self._resolved[key] = []
            for start, end, (replay, base) in self._mappings(record, is_guess):
                offset = start - base
                if (size := min(end - base, replay.buffer.size) - offset) > 0:
                    name = replay.name_in(replay.names, offset, size)
                    above = self._owner(start) or replay
                    is_beneath = above is not replay and above.buffer.freed_ns is None
                    ranges.append((replay, offset, size, name, is_beneath))
        return ranges
