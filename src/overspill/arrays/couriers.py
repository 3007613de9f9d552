"""Getting each piece of a sweep to the device in time, and back. Callers hold the space's lock."""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from overspill._errors import OverspillError
from overspill._sizes import round_up
from overspill.arrays.devices import Card
from overspill.arrays.pager import Paged
from overspill.arrays.region import Export, Hold
from overspill.arrays.slots import Slots, take_slots
from overspill.memory.gpu import Gpu, Stopwatch
from overspill.memory.staging import Extent, Stager
from overspill.memory.tracing import Happening
from overspill.policy.layout import GRANULE
from overspill.policy.prefetch import slot_position

_PIECES_IN_RAM = 3


class Piece(NamedTuple):
    offset: int
    size: int


class Route(NamedTuple):
    """What a sweep is to do."""

    memory: Paged
    pieces: Sequence[Piece]
    largest: int
    reads: bool
    writes: bool
    stream: int | None
    has_halo: bool


class CpuCourier:
    """A piece is used at its home. The ring's threads read the next ones from the disk."""

    def __init__(self, route: Route) -> None:
        self._route, self._pager = route, route.memory.pager
        self._buffer = route.memory.region.buffer
        self._stager = Stager(self._pager.space)
        self.address = 0
        """Of the present piece."""
        if self._buffer.slow_bytes:
            self._join_ring(_PIECES_IN_RAM * (round_up(route.largest, GRANULE) + GRANULE))
        # With no part of its own it still reads through another's, once its pages are evicted.
        self._pager.readers.setdefault(self._stager.cancel, 0)

    def serve(self, index: int) -> None:
        route, stager = self._route, self._stager
        offset, size = route.pieces[index]
        first = index + _PIECES_IN_RAM - 1 if stager.expects_more() else index
        ahead = range(first, min(index + _PIECES_IN_RAM, len(route.pieces)))
        stager.expect(Extent(self._buffer, *route.pieces[each]) for each in ahead if size)
        if size and stager.wants(extent := Extent(self._buffer, offset, size)):
            stager.acquire(extent, 0)
        self.address = self._buffer.address + offset
        if not route.reads:
            ctypes.memset(self.address, 0, size)

    def admit(self, stream: int | None) -> None:
        pass

    def export(self) -> object:
        return self._route.memory

    def take_back(self) -> None:
        self._stager.release()

    def close(self) -> None:
        self._stager.cancel()
        if self._pager.readers.pop(self._stager.cancel, 0) and not any(
            self._pager.readers.values()
        ):
            self._pager.fit_ring(0)

    def _join_ring(self, wanted: int) -> None:
        pager = self._pager
        part = min(wanted, pager.space.budget // 2 // GRANULE * GRANULE)
        if pager.residency.make_room(part):
            pager.fit_ring(pager.space.ring_bytes + part)
            pager.readers[self._stager.cancel] = part


@dataclass(eq=False)
class _Staged:
    """A piece that has a slot."""

    index: int
    piece: Piece
    slot: int
    position: int
    was_written: bool


class GpuCourier:
    """A piece is used at its home if it is resident, or if the program can reach it there
    meanwhile. Any other is used in a slot, which is then the only way to it."""

    def __init__(self, route: Route, card: Card) -> None:
        self._route, self._card = route, card
        self._pager, self._region = pager, region = route.memory.pager, route.memory.region
        self.address = 0
        """Of the present piece."""
        self.alias: Paged | None = None
        """The addresses of slots that now show the array's own pages."""
        self._gpu = Gpu(card.gpu.driver, card.ordinal)
        self._handover = self._gpu.event()
        self._is_captured = card.is_capturing(route.stream)
        self._stream = route.stream or 0
        if self._is_captured and route.stream is None:
            self._stream = card.current_streams()[-1]
        first, last = route.pieces[0], route.pieces[-1]
        self._pages = region.pages_in(first.offset, last.offset + last.size - first.offset)
        self._others: set[int | None] = set() if route.stream is not None else {None}
        """The further streams that pieces are used on. None stands for every stream."""
        self._ready = 0
        """The event that the present piece's users must wait for, if any."""
        self._admitted: set[int | None] = set()
        self._shared = region.open_to_writes() | region.exported()
        self._shared |= region.held(Hold.VIEW, Hold.MIRROR) if route.writes else set()
        self._has_other_copies = route.has_halo or bool(region.sweeps)
        self._is_inconsistent = False
        self._present: _Staged | None = None
        self._fetched: deque[_Staged] = deque()
        self._in_use: deque[_Staged] = deque()
        self._released: deque[_Staged] = deque()
        self._slots: Slots | None = None
        is_away = not all(page in self._shared or region.is_resident(page) for page in self._pages)
        if is_away and not (self._is_captured or card.is_integrated or card.other_contexts()):
            self._slots = take_slots(pager, region, card, route)
        if slots := self._slots:
            self._coming = self._next_away(slots, 0)
            pager.space.drain()
            self._stopwatch = Stopwatch(self._gpu, slots.inward)

    def serve(self, index: int) -> None:
        route, gpu, piece = self._route, self._gpu, self._route.pieces[index]
        self.address, self._ready = self._region.buffer.address + piece.offset, 0
        staged = self._serve_from(self._slots, index) if self._slots else None
        self._require_consistent()
        if not route.reads:
            is_reachable = not self._shared.isdisjoint(self._region.pages_in(*piece))
            if not (staged or self._is_captured) and (is_reachable or not index):
                self._follow_earlier_work()
            for offset, size, _ in self._region.runs(*piece):
                start = self.address + offset - piece.offset
                gpu.call("cuMemsetD8Async", start, 0, size, self._stream)
            gpu.record(self._handover, self._stream)
            self._ready = self._handover
        if staged:  # only now does its slot hold what may be sent home
            self._in_use.append(self._fetched.popleft())
        self._present, self._admitted = staged, {self._stream}
        if route.stream is None:
            self._put_behind_piece(None)

    def admit(self, stream: int | None) -> None:
        if self._card.other_contexts():  # no stream of ours can be ordered with those
            self.leave_slots()
            if self._ready and not self._is_captured:
                self._gpu.call("cuEventSynchronize", self._ready)
        self._put_behind_piece(stream)

    def export(self) -> object:
        if self._present is None or self._slots is None:
            return self._route.memory
        self._slots.views[export := Export(self._slots.memory)] = self._present
        return export

    def note_export(self, pages: Sequence[int]) -> None:
        if not self._shared.issuperset(each for each in pages if each in self._pages):
            self.leave_slots()

    def write_back(self) -> None:
        """Bring the array up to date with its slots. It is done on return."""
        if slots := self._slots:
            while self._released:
                self._keep_write(slots, self._released.popleft())
            for staged in self._in_use:
                self._send(slots, staged)
                self._keep_write(slots, staged)
            self._gpu.finish(slots.outward)

    def leave_slots(self) -> None:
        """Use the rest of the pieces in place. The program may have a pointer to the present slot,
        so the array's own pages take that slot's place."""
        if slots := self._slots:
            self._pager.space.drain()
            self.write_back()
            try:
                if self._present:
                    slots.show(self._route.memory, self.address, *self._present.piece)
            finally:
                if not (self._present and slots.size):  # even if Ctrl-C came with the return
                    self._give_back(slots)
        self._shared = set(self._pages)

    def take_back(self) -> None:
        """A piece keeps its slot for as long as a framework's view of it lives."""
        self._present, in_use = None, self._in_use
        while (slots := self._slots) and in_use and in_use[0] not in slots.views.values():
            self._send(slots, in_use[0])
            self._released.append(in_use.popleft())

    def close(self) -> None:
        try:
            self.leave_slots()
        finally:
            self._gpu.close()
        self._require_consistent()

    def _next_away(self, slots: Slots, start: int) -> int | None:
        """Return the index of the next piece that is to have a slot."""
        for index in range(start, len(self._route.pieces)):
            offset, size = self._route.pieces[index]
            pages = self._region.pages_in(offset, size)
            is_away = not all(map(self._region.is_resident, pages))
            if is_away and self._shared.isdisjoint(pages) and offset % GRANULE + size <= slots.size:
                return index
        return None

    def _serve_from(self, slots: Slots, index: int) -> _Staged | None:
        """Only one piece is fetched ahead, since a wait for every stream includes that copy. The
        host queues its work ahead of the GPU, so the link still runs as far as slots are free."""
        if self._coming == index and not self._fetch(slots, index):
            self._coming = self._next_away(slots, index + 1)
        if staged := next((each for each in self._fetched if each.index == index), None):
            self._ready = slots.filled[staged.slot]
            home, self.address = self.address, slots.memory.address + staged.position
            with self._stopwatch.around(self._stream, Happening.STALLED, home, staged.piece.size):
                self._gpu.wait(self._stream, self._ready)
        if self._route.reads and len(self._fetched) == bool(staged) and self._coming is not None:
            self._fetch(slots, self._coming)
        return staged

    def _fetch(self, slots: Slots, index: int) -> bool:
        """Return False if pieces that are still in use leave no room."""
        route, gpu, piece = self._route, self._gpu, self._route.pieces[index]
        while (place := self._free_place(slots, piece)) is None:
            if not self._released:
                return False
            self._keep_write(slots, earlier := self._released.popleft())
            gpu.wait(slots.inward, slots.emptied[earlier.slot])
        staged = _Staged(index, piece, *place, was_written=route.writes)
        if route.reads:
            self._copy(slots, staged, inward=True)
        gpu.record(filled := slots.filled[staged.slot], slots.inward)
        if not route.writes:
            slots.writes.begin(staged.slot, staged.position, piece.size, filled)
        self._fetched.append(staged)
        self._coming = self._next_away(slots, index + 1)
        return True

    def _free_place(self, slots: Slots, piece: Piece) -> tuple[int, int] | None:
        """Return a slot, and the piece's position in the slots' memory."""
        live = (*self._released, *self._in_use, *self._fetched)
        slot = (live[-1].slot + 1) % slots.count if live else 0
        taken = [(each.position, each.piece.size) for each in live]
        preferred, is_hashed = slot * (slots.size // slots.count), not self._route.writes
        position = slot_position(*piece, slots.size, preferred, taken, is_hashed=is_hashed)
        return None if position is None or len(live) == slots.count else (slot, position)

    def _send(self, slots: Slots, staged: _Staged) -> None:
        """After the work that is queued so far, copy the piece home, or hash it once more."""
        gpu, emptied = self._gpu, slots.emptied[staged.slot]
        if None in self._others:
            gpu.wait_for_all(slots.outward, emptied)
        else:
            for stream in (self._stream, *self._others):
                gpu.record(emptied, stream or 0)
                gpu.wait(slots.outward, emptied)
        if staged.was_written:
            self._copy(slots, staged, inward=False)
        else:
            slots.writes.end(staged.slot, slots.outward)
        gpu.record(emptied, slots.outward)

    def _keep_write(self, slots: Slots, staged: _Staged) -> None:
        """Copy home a piece that was only to be read, if its digests show that it was written."""
        if staged.was_written:
            return
        self._gpu.call("cuEventSynchronize", slots.emptied[staged.slot])
        if slots.writes.happened(staged.slot):
            staged.was_written = True
            self._is_inconsistent |= self._has_other_copies
            self._send(slots, staged)

    def _require_consistent(self) -> None:
        if self._is_inconsistent:
            self._is_inconsistent = self._has_other_copies = False
            raise OverspillError(
                f"A chunk of {self._region.label} was written, though a halo or another sweep has "
                "a copy of the same rows, which may have missed the write. Write to the chunks of "
                "another array instead."
            )

    def _put_behind_piece(self, stream: int | None) -> None:
        if self._is_captured and stream is None:
            return
        if self._ready and self._admitted.isdisjoint((stream, None)):
            gpu, event = self._gpu, self._ready
            gpu.all_wait(event) if stream is None else gpu.wait(stream, event)
        self._admitted.add(stream)
        self._others |= {stream} - {self._stream}

    def _follow_earlier_work(self) -> None:
        if self._card.other_contexts():
            self._pager.space.drain()
        self._gpu.wait_for_all(self._stream, self._handover)

    def _copy(self, slots: Slots, staged: _Staged, *, inward: bool) -> None:
        home, space, piece = self._region.buffer.address, self._pager.space, staged.piece
        copy = slots.memory.address + staged.position - piece.offset
        to, source, stream = (copy, home, slots.inward) if inward else (home, copy, slots.outward)
        runs = list(self._region.runs(*piece))
        crossing = sum(size for _, size, is_resident in runs if not is_resident)
        what = Happening.FETCHED if inward else Happening.SENT
        with self._stopwatch.around(stream, what, home + piece.offset, piece.size, crossing):
            for offset, size, _ in runs:
                self._gpu.copy(to + offset, source + offset, size, stream)
        space.swept_bytes += crossing * inward
        space.sent_bytes += crossing * (not inward)

    def _give_back(self, slots: Slots) -> None:
        self._slots = None
        if self._present:
            self.address = self._region.buffer.address + self._present.piece.offset
            self.alias, self._present = slots.memory, None
        self._stopwatch.report()
        slots.give_back()
