"""Getting each piece of a sweep to the device in time, and back. Callers hold the space's lock."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from overspill._base.errors import OverspillError
from overspill._base.sizes import GRANULE, round_up
from overspill.arrays.devices import Card
from overspill.arrays.pager import Paged
from overspill.arrays.region import Export, Hold
from overspill.arrays.slots import Slots, WriteDetector, take_slots
from overspill.memory import native
from overspill.memory.address_space import Extent
from overspill.memory.gpu import Gpu, Stopwatch
from overspill.memory.pipeline import Pipeline
from overspill.memory.tracing import Happening
from overspill.policy.paging.prefetch import slot_position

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
        self._pipeline = Pipeline(self._pager.space)
        self.address = 0
        """Of the present piece."""
        if self._buffer.slow_bytes:
            self._join_ring(_PIECES_IN_RAM * (round_up(route.largest, GRANULE) + GRANULE))
        # With no part of its own it still reads through another's, once its pages are evicted.
        self._pager.readers.setdefault(self._pipeline.end_pass, 0)

    def serve(self, index: int) -> None:
        route, pipeline = self._route, self._pipeline
        offset, size = route.pieces[index]
        first = index + _PIECES_IN_RAM - 1 if pipeline.expects_more() else index
        ahead = range(first, min(index + _PIECES_IN_RAM, len(route.pieces)))
        pipeline.expect(Extent(self._buffer, *route.pieces[each]) for each in ahead if size)
        if size and pipeline.can_stage(extent := Extent(self._buffer, offset, size)):
            pipeline.acquire(extent, 0)
        self.address = self._buffer.address + offset
        if not route.reads:
            ctypes.memset(self.address, 0, size)

    def admit(self, stream: int | None) -> None:
        pass

    def export(self) -> object:
        return self._route.memory

    def take_back(self) -> None:
        self._pipeline.release()

    def close(self) -> None:
        self._pipeline.end_pass()
        if self._pager.readers.pop(self._pipeline.end_pass, 0) and not any(
            self._pager.readers.values()
        ):
            self._pager.fit_ring(0)

    def _join_ring(self, wanted: int) -> None:
        pager = self._pager
        part = min(wanted, pager.space.budget.limit // 2 // GRANULE * GRANULE)
        if pager.residency.make_room(part):
            pager.fit_ring(pager.space.ring_bytes + part)
            pager.readers[self._pipeline.end_pass] = part


class _Overlap(NamedTuple):
    """Rows that an earlier piece's view and the next piece have at different addresses, so that
    neither sees a write through the other. These are the numbers of the two copies' hashes."""

    earlier: int
    later: int


@dataclass(eq=False)
class _Staged:
    """A piece that has a slot."""

    index: int
    piece: Piece
    slot: int
    position: int
    was_written: bool
    owned: int
    """How many of its bytes go home from here. The next piece takes over those that they share."""
    overlaps: list[_Overlap] = field(default_factory=list)


class GpuCourier:
    """A piece is used at its home if it is resident, or if the program can reach it there
    meanwhile. Any other is used in a slot, which is then the only way to it.

    It outlasts its sweep, in `Region.leftovers`, while a framework's view of a slot lives.
    """

    def __init__(self, route: Route, card: Card, in_place: set[int]) -> None:
        self._route, self._card = route, card
        self._pager, self._region = pager, region = route.memory.pager, route.memory.region
        self.address = 0
        """Of the present piece."""
        self._index, self._piece = 0, Piece(0, 0)
        self._views: weakref.WeakKeyDictionary[Export, int] = weakref.WeakKeyDictionary()
        """Frameworks' live views of this sweep's pieces, each with its piece's index."""
        self._overlap: _Overlap | None = None
        """Of the present piece."""
        self._alias: Paged | None = None
        """The addresses of slots that now show the array's own pages."""
        self._gpu = Gpu(card.gpu.driver, card.ordinal)
        self._handover = self._gpu.event()
        self._is_captured = card.is_capturing(route.stream)
        self._stream = route.stream or 0
        if self._is_captured and route.stream is None:
            self._stream = card.current_streams()[-1]
        first, last = route.pieces[0], route.pieces[-1]
        span = last.offset + last.size - first.offset
        self._pages: Collection[int] = region.pages_in(first.offset, span)
        self._others: set[int | None] = set() if route.stream is not None else {None}
        """The further streams that pieces are used on. None stands for every stream."""
        self._ready = 0
        """The event that the present piece's users must wait for, if any."""
        self._admitted: set[int | None] = set()
        self._shared = in_place | region.open_to_writes() | region.exported()
        self._shared |= region.held(Hold.VIEW, Hold.MIRROR) if route.writes else set()
        self._earlier_views = weakref.WeakSet(region.piece_exports)
        """Of other sweeps' chunks. Most die long before this sweep gets to their pages."""
        self._once_viewed = {page for view in self._earlier_views for page in view.pages}
        self._is_inconsistent = self._has_raised = False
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
        self._region.clear_leftovers(pages := self._region.pages_in(*piece))
        if self._has_halo_view_before(index - 1):  # only neighbours' shared rows are hashed
            self.leave_slots()
        self._index, self._piece = index, piece
        self.address, self._ready = self._region.buffer.address + piece.offset, 0
        staged = self._serve_from(self._slots, index) if self._slots else None
        self._require_consistent()
        if not route.reads:
            is_reachable = any(page in self._shared or page in self._once_viewed for page in pages)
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
        export = Export((self._route.memory, self._alias), self._region.pages_in(*self._piece))
        if self._present and self._slots:
            export.owner, self._slots.views[export] = self._slots.memory, self._present
        self._views[export] = self._index
        self._region.piece_exports.add(export)
        self._region.has_bare_pointer |= self._is_captured  # a graph outlives the view
        return export

    def note_export(self, pages: Sequence[int]) -> None:
        if not self._shared.issuperset(each for each in pages if each in self._pages):
            if self in self._region.leftovers and self._card.is_capturing():
                raise OverspillError(
                    f"A view of a chunk of {self._region.label} has outlived its sweep, and its "
                    "slot cannot be given up while a graph is captured. Delete that view before "
                    "the capture begins."
                )
            self.leave_slots()

    def write_back(self) -> None:
        """Bring the array up to date with its slots. It is done on return."""
        if slots := self._slots:
            self._hash_overlap_again()
            while self._released:
                self._keep_write(slots, self._released.popleft())
            for staged in self._in_use:
                self._send(slots, staged)
                self._keep_write(slots, staged)
            self._gpu.finish(slots.outward)

    def leave_slots(self, *, is_required: bool = True) -> None:
        """Use the rest of the pieces in place. The program may have pointers to the present slot
        and to those with views, so the array's own pages take those slots' places."""
        if slots := self._slots:
            self._pager.space.drain()
            self.write_back()
            pieces = []
            for each in self._reachable(slots):
                is_stale = self._is_inconsistent and not each.was_written
                address = slots.starts[each.slot] + each.position
                pieces.append(native.Piece(address, *each.piece, 0 if is_stale else each.owned))
            try:
                if pieces:
                    slots.show(self._route.memory, pieces, is_required)
            finally:
                if not (pieces and slots.size):  # even if Ctrl-C came with the return
                    self._give_back(slots)
        self._shared = set(self._pages)

    def take_back(self) -> None:
        """A piece keeps its slot for as long as a framework's view of it lives."""
        self._hash_overlap_again()
        self._present, self._overlap, in_use = None, None, self._in_use
        while (slots := self._slots) and in_use and in_use[0] not in slots.views.values():
            self._send(slots, in_use[0])
            self._released.append(in_use.popleft())

    def close(self) -> None:
        self._present = None
        try:
            if self._slots and self._reachable(self._slots):
                self._stay_for_views(self._slots)
            else:
                self.leave_slots()
        finally:
            if self not in self._region.leftovers:
                self._gpu.close()
        self._require_consistent()

    def _reachable(self, slots: Slots) -> list[_Staged]:
        viewed = list(slots.views.values())
        return [each for each in self._in_use if each is self._present or each in viewed]

    def _has_halo_view_before(self, index: int) -> bool:
        return (
            self._route.has_halo
            and self._slots is not None
            and any(each < index for each in self._views.values())
        )

    def _stay_for_views(self, slots: Slots) -> None:
        """The last view of an ordinary loop outlives it. It mostly dies before anything else needs
        its rows, and then one more copy takes the place of a remapping."""
        views = list(slots.views)
        self._pager.space.drain()
        self.write_back()
        self._stopwatch.report()
        self._in_use, self._others = deque(self._reachable(slots)), {None}
        self._pages = {page for view in views for page in view.pages}
        self._region.leftovers[self], self._shared = None, set()
        for view in views:
            weakref.finalize(view, self._pager.soon, self._leave_if_unviewed).atexit = False
        if self._has_halo_view_before(self._index):
            self.leave_slots()  # the rows that two pieces share must be the array's own

    def _leave_if_unviewed(self) -> None:
        if self._slots and not self._reachable(self._slots):
            with contextlib.suppress(OverspillError):  # the next access tries again
                self.leave_slots()

    def _next_away(self, slots: Slots, start: int) -> int | None:
        """Return the index of the next piece that is to have a slot."""
        for index in range(start, len(self._route.pieces)):
            offset, size = self._route.pieces[index]
            pages = self._region.pages_in(offset, size)
            is_away = not all(map(self._region.is_resident, pages))
            is_shared = not self._shared.isdisjoint(pages) or any(
                page in view.pages for view in self._earlier_views for page in pages
            )
            if is_away and not is_shared and offset % GRANULE + size <= slots.size:
                return index
        return None

    def _serve_from(self, slots: Slots, index: int) -> _Staged | None:
        """Only one piece is fetched ahead, since a wait for every stream includes that copy. The
        host queues its work ahead of the GPU, so the link still runs as far as slots are free."""
        if self._coming == index and not self._fetch(slots, index):
            self._coming = self._next_away(slots, index + 1)
        if staged := next((each for each in self._fetched if each.index == index), None):
            self._ready = slots.filled[staged.slot]
            home, self.address = self.address, slots.starts[staged.slot] + staged.position
            with self._stopwatch.around(self._stream, Happening.STALLED, home, staged.piece.size):
                self._gpu.wait(self._stream, self._ready)
        if self._route.has_halo:
            self._pass_halo(slots, index, staged)
        if self._route.reads and len(self._fetched) == bool(staged) and self._coming is not None:
            self._fetch(slots, self._coming)
        return staged

    def _pass_halo(self, slots: Slots, index: int, staged: _Staged | None) -> None:
        """Give a piece the newest bytes of the rows that it shares with the one before, which may
        have been written since it was fetched. They pass through the array, so that the slot
        equals the array when it is hashed."""
        gpu, piece, handover = self._gpu, self._piece, self._handover
        held = (*self._released, *self._in_use)
        before = held[-1] if held and held[-1].index == index - 1 else None
        if not (owner := before or staged):
            if held and held[-1].overlaps and held[-1].index == index - 2:
                self._ready = slots.emptied[held[-1].slot]  # a write must not overtake the hashes
                gpu.wait(self._stream, self._ready)
            return
        size = sum(self._route.pieces[index - 1]) - piece.offset if index else 0
        self._follow_users(slots.outward, handover)
        if before:
            before.owned = before.piece.size - size
            self._copy_range(slots, before, Piece(piece.offset, size), slots.outward, inward=False)
            gpu.record(slots.emptied[before.slot], slots.outward)
        if staged:
            gpu.wait(slots.outward, slots.filled[staged.slot])
            self._copy_range(slots, staged, Piece(piece.offset, size), slots.outward, inward=True)
        gpu.record(handover, slots.outward)
        if size and self._has_halo_view_before(index):
            self._overlap = _Overlap(*WriteDetector.pair(owner.slot, is_tail=owner is before))
            owner.overlaps.append(self._overlap)
            for number, each in zip(self._overlap, (before, staged), strict=True):
                slots.writes.begin(number, self._start(slots, each) + piece.offset, size, handover)
        if staged:
            start = slots.memory.address + staged.position
            slots.writes.begin(staged.slot, start, piece.size, handover)
        gpu.wait(self._stream, handover)
        self._ready = handover

    def _hash_overlap_again(self) -> None:
        if (slots := self._slots) and self._overlap:
            self._follow_users(slots.outward, self._handover)
            for number in self._overlap:
                slots.writes.end(number, slots.outward)

    def _start(self, slots: Slots, staged: _Staged | None) -> int:
        """Return the address that offsets count from, in a piece's slot or else in the array."""
        if staged is None:
            return self._route.memory.address
        return slots.starts[staged.slot] + staged.position - staged.piece.offset

    def _fetch(self, slots: Slots, index: int) -> bool:
        """Return False if pieces that are still in use leave no room."""
        route, gpu, piece = self._route, self._gpu, self._route.pieces[index]
        while (place := self._free_place(slots, piece)) is None:
            if not self._released:
                return False
            self._keep_write(slots, earlier := self._released.popleft())
            gpu.wait(slots.inward, slots.emptied[earlier.slot])
        staged = _Staged(index, piece, *place, was_written=route.writes, owned=piece.size)
        self._region.clear_leftovers(pages := self._region.pages_in(*piece))
        if not self._once_viewed.isdisjoint(pages):
            gpu.wait_for_all(slots.inward, slots.filled[staged.slot])  # the view's work is queued
        if route.reads:
            self._copy(slots, staged, inward=True)
        gpu.record(filled := slots.filled[staged.slot], slots.inward)
        if not (route.writes or route.has_halo):
            start = slots.memory.address + staged.position
            slots.writes.begin(staged.slot, start, piece.size, filled)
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
        self._follow_users(slots.outward, emptied)
        if staged.was_written:
            self._copy(slots, staged, inward=False)
        else:
            slots.writes.end(staged.slot, slots.outward)
        gpu.record(emptied, slots.outward)

    def _follow_users(self, stream: int, event: int) -> None:
        if None in self._others:
            self._gpu.wait_for_all(stream, event)
            return
        for user in (self._stream, *self._others):
            self._gpu.record(event, user or 0)
            self._gpu.wait(stream, event)

    def _keep_write(self, slots: Slots, staged: _Staged) -> None:
        """Copy home a piece that was only to be read, if its digests show that it was written."""
        if staged.overlaps or not staged.was_written:
            self._gpu.call("cuEventSynchronize", slots.emptied[staged.slot])
        if not staged.was_written and slots.writes.happened(staged.slot):
            staged.was_written = True
            self._send(slots, staged)
        written = {each for pair in staged.overlaps for each in pair if slots.writes.happened(each)}
        if written:
            self._is_inconsistent, staged.overlaps = True, []
        if _Overlap(*WriteDetector.pair(staged.slot, is_tail=True)).earlier in written:
            self._copy_range(slots, staged, staged.piece, slots.outward, inward=False)
            self._gpu.finish(slots.outward)

    def _require_consistent(self) -> None:
        if self._is_inconsistent and not self._has_raised:
            self._has_raised = True
            raise OverspillError(
                f"Rows of {self._region.label} were written that a chunk shares with a view of "
                "the one before, and one of the two may have missed the write. Delete each "
                "chunk's views before the next is asked for, or write to another array."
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
        space, piece = self._pager.space, Piece(staged.piece.offset, staged.owned)
        stream = slots.inward if inward else slots.outward
        crossing = sum(
            size for _, size, is_resident in self._region.runs(*piece) if not is_resident
        )
        what = Happening.FETCHED if inward else Happening.SENT
        home = self._region.buffer.address + piece.offset
        with self._stopwatch.around(stream, what, home, piece.size, crossing):
            self._copy_range(slots, staged, piece, stream, inward=inward)
        space.budget.counters.chunk_bytes += crossing * inward
        space.budget.counters.sent_bytes += crossing * (not inward)

    def _copy_range(
        self, slots: Slots, staged: _Staged, part: Piece, stream: int, *, inward: bool
    ) -> None:
        home, copy = self._region.buffer.address, self._start(slots, staged)
        to, source = (copy, home) if inward else (home, copy)
        for offset, size, _ in self._region.runs(*part):
            self._gpu.copy(to + offset, source + offset, size, stream)

    def _give_back(self, slots: Slots) -> None:
        self._slots = None
        if self._present:
            self.address = self._region.buffer.address + self._present.piece.offset
            self._alias, self._present = slots.memory, None
        self._stopwatch.report()
        slots.give_back()
        if self in self._region.leftovers:
            del self._region.leftovers[self]
            self._gpu.close()
