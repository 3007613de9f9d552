"""Getting each piece of a sweep to the device in time, and back. Callers hold the space's lock."""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from overspill._errors import NoRoomError, OverspillError
from overspill._sizes import format_enough, format_size, round_up
from overspill.arrays.devices import Card
from overspill.arrays.pager import Memory, Paged, Pager
from overspill.arrays.region import Hold, Region
from overspill.memory.gpu import Gpu, Stopwatch
from overspill.memory.staging import Extent, Stager
from overspill.memory.tracing import Happening, Kind
from overspill.policy.layout import ALIGNMENT, GRANULE, page_size

_LEAST_FOR_OVERLAP = 2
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


class CpuCourier:
    """A piece is used at its home. The ring's threads read the next ones from the disk."""

    def __init__(self, route: Route) -> None:
        self._route, self._pager = route, route.memory.pager
        self._buffer = route.memory.region.buffer
        self._stager = Stager(self._pager.space)
        if self._buffer.slow_bytes:
            self._join_ring(_PIECES_IN_RAM * (round_up(route.largest, GRANULE) + GRANULE))
        # With no part of its own it still reads through another's, once its pages are evicted.
        self._pager.readers.setdefault(self._stager.cancel, 0)

    def serve(self, index: int) -> tuple[int, Memory]:
        """Return the piece's address, and what keeps that valid."""
        route, stager = self._route, self._stager
        offset, size = route.pieces[index]
        first = index + _PIECES_IN_RAM - 1 if stager.expects_more() else index
        ahead = range(first, min(index + _PIECES_IN_RAM, len(route.pieces)))
        stager.expect(Extent(self._buffer, *route.pieces[each]) for each in ahead if size)
        if size and stager.wants(extent := Extent(self._buffer, offset, size)):
            stager.acquire(extent, 0)
        if not route.reads:
            ctypes.memset(self._buffer.address + offset, 0, size)
        return self._buffer.address + offset, route.memory

    def admit(self, stream: int) -> None:
        pass

    def write_back(self) -> None:
        pass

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


class Slots:
    """Room for a few pieces, with a stream for each direction of the link."""

    def __init__(self, memory: Paged, gpu: Gpu, count: int) -> None:
        self.memory, self.gpu = memory, gpu
        self.inward, self.outward = gpu.stream(), gpu.stream()
        self.filled = [gpu.event() for _ in range(count)]
        self.emptied = [gpu.event() for _ in range(count)]

    @property
    def size(self) -> int:
        return self.memory.region.buffer.size


class GpuCourier:
    """A piece is used at its home if it is resident, or if another access may write it there
    meanwhile. Any other is used in a slot."""

    def __init__(self, route: Route, card: Card) -> None:
        self._route, self._card = route, card
        self._pager, self._region = route.memory.pager, route.memory.region
        self._gpu = Gpu(card.gpu.driver, card.ordinal)
        self._handover = self._gpu.event()
        self._streams: list[int] = []
        """Where the present piece may be used. The first is the one that the slots follow."""
        self._slot: int | None = None
        self._piece = Piece(0, 0)
        self._fetched: deque[tuple[int, int]] = deque()
        """The index of each piece that is on its way, and its slot."""
        self._digests: dict[int, list[bytes]] = {}
        """In debug mode, of the home of each slot's piece, as it was when the two last agreed."""
        self._shared = self._region.open_to_writes()
        self._away = (i for i, piece in enumerate(route.pieces) if not self._is_at_home(piece))
        self._pitch = round_up(route.largest, ALIGNMENT) + ALIGNMENT
        self._slots = self._take_slots() if self._may_need_slots() else None
        if slots := self._slots:
            region = slots.memory.region
            self._claim = region.claim(range(len(region.buffer.tiers)), Hold.USE, writes=True)
            self._pager.residency.drain()
            self._stopwatch = Stopwatch(self._gpu, slots.inward)
            for slot in range(min(len(slots.filled), slots.size // self._pitch)):
                self._fetch_next(slots, slot)

    def serve(self, index: int) -> tuple[int, Memory]:
        route, gpu, piece = self._route, self._gpu, self._route.pieces[index]
        streams = self._card.current_streams() if route.stream is None else [route.stream]
        first, home = streams[0], self._region.buffer.address + piece.offset
        self._streams, self._piece, address, owner = [first], piece, home, route.memory
        if (slots := self._slots) and self._fetched and self._fetched[0][0] == index:
            self._slot = slot = self._fetched.popleft()[1]
            address, owner = self._address_in(slots, slot, piece), slots.memory
            with self._stopwatch.around(first, Happening.STALLED, home, piece.size):
                gpu.wait(first, slots.filled[slot])
        if not route.reads:
            for stream in streams[1:]:  # at home, earlier work may still be reading it
                self._order(first, after=stream)
            for offset, size, _ in self._region.runs(*piece):
                gpu.call("cuMemsetD8Async", address + offset - piece.offset, 0, size, first)
        for stream in streams[1:]:
            self.admit(stream)
        return address, owner

    def admit(self, stream: int) -> None:
        if stream not in self._streams:
            self._order(stream, after=self._streams[0])
            self._streams.append(stream)

    def write_back(self) -> None:
        """Work in flight must have been drained. It is done on return."""
        if self._route.writes and self._slot is not None and (slots := self._slots):
            is_intact = self._is_home_intact(self._slot)
            self._copy(slots, self._slot, self._piece, inward=False)
            self._gpu.finish(slots.outward)
            self._note_home(self._slot, self._piece)
            if not is_intact:
                raise self._overwritten()

    def take_back(self) -> None:
        slot, self._slot = self._slot, None
        if slot is None or (slots := self._slots) is None:
            return
        is_intact = self._is_home_intact(slot)
        last, *others = self._streams
        for stream in others:
            self._order(last, after=stream)
        if self._route.writes:
            self._order(slots.outward, after=last)
            self._copy(slots, slot, self._piece, inward=False)
        self._gpu.record(slots.emptied[slot], slots.outward if self._route.writes else last)
        self._fetch_next(slots, slot)
        if not is_intact:
            raise self._overwritten()

    def close(self) -> None:
        slots, self._slots = self._slots, None
        self._away.close()
        if slots:
            self._pager.residency.drain()
            self._stopwatch.report()
            slots.memory.region.claims.discard(self._claim)
            if not self._pager.is_closed:
                self._pager.idle_slots.append(slots)
        self._gpu.close()

    def _order(self, stream: int, *, after: int) -> None:
        self._gpu.record(self._handover, after)
        self._gpu.wait(stream, self._handover)

    def _is_at_home(self, piece: Piece) -> bool:
        pages = self._region.pages_in(*piece)
        return all(map(self._region.is_resident, pages)) or not self._shared.isdisjoint(pages)

    def _may_need_slots(self) -> bool:
        first, last = self._route.pieces[0], self._route.pieces[-1]
        pages = self._region.pages_in(first.offset, last.offset + last.size - first.offset)
        return not self._card.is_integrated and not all(
            page in self._shared or self._region.is_resident(page) for page in pages
        )

    def _note_home(self, slot: int, piece: Piece) -> None:
        if self._pager.audit.is_on and self._route.writes:
            self._digests[slot] = self._pager.audit.digests(self._region, *piece)

    def _is_home_intact(self, slot: int) -> bool:
        known = self._digests.pop(slot, None)
        return known is None or known == self._pager.audit.digests(self._region, *self._piece)

    def _overwritten(self) -> OverspillError:
        offset, size = self._piece
        return OverspillError(
            f"An undeclared write changed {self._region.label} during its sweep, between bytes "
            f"{offset:,} and {offset + size:,}, and is lost. Write to the chunks, or end the sweep "
            "first, as `with a.chunks() as chunks:` does."
        )

    def _address_in(self, slots: Slots, slot: int, piece: Piece) -> int:
        """Aligned as its home is, so that libraries choose the same kernels."""
        return slots.memory.address + slot * self._pitch + piece.offset % ALIGNMENT

    def _fetch_next(self, slots: Slots, slot: int) -> None:
        if (index := next(self._away, None)) is None:
            return
        self._note_home(slot, self._route.pieces[index])
        self._gpu.wait(slots.inward, slots.emptied[slot])
        if self._route.reads:
            self._copy(slots, slot, self._route.pieces[index], inward=True)
        self._gpu.record(slots.filled[slot], slots.inward)
        self._fetched.append((index, slot))

    def _copy(self, slots: Slots, slot: int, piece: Piece, *, inward: bool) -> None:
        home, space = self._region.buffer.address, self._pager.space
        copy = self._address_in(slots, slot, piece) - piece.offset
        to, source, lane = (copy, home, slots.inward) if inward else (home, copy, slots.outward)
        runs = list(self._region.runs(*piece))
        crossing = sum(size for _, size, is_resident in runs if not is_resident)
        what = Happening.FETCHED if inward else Happening.SENT
        with self._stopwatch.around(lane, what, home + piece.offset, piece.size, crossing):
            for offset, size, _ in runs:
                self._gpu.copy(to + offset, source + offset, size, lane)
        space.swept_bytes += crossing * inward
        space.sent_bytes += crossing * (not inward)

    def _take_slots(self) -> Slots | None:
        """One for the piece in use, one for each direction, and one to absorb unevenness. They
        take at most half the budget, so that another array can be swept beside this one."""
        route, pager = self._route, self._pager
        wanted = min(2 + route.reads + route.writes, len(route.pieces))
        affordable = min(wanted, max(1, pager.space.budget // 2 // self._pitch))
        for count in range(affordable, 0, -1):
            if slots := _idle(pager, count, self._pitch) or _new(
                pager, self._card, count, self._pitch
            ):
                break
        else:
            slots, count = None, 0
        if count < min(wanted, _LEAST_FOR_OVERLAP):
            _warn_of_room(self._region, pager, route.largest, 2 * wanted * self._pitch)
        return slots


def _idle(pager: Pager, count: int, pitch: int) -> Slots | None:
    fitting: list[Slots] = [
        slots
        for slots in pager.idle_slots
        if len(slots.filled) >= count and count * pitch <= slots.size <= 2 * count * pitch + GRANULE
        if not slots.memory.region.buffer.slow_bytes
    ]
    if not fitting:
        return None
    pager.idle_slots.remove(slots := min(fitting, key=lambda slots: slots.size))
    return slots


def _new(pager: Pager, card: Card, count: int, pitch: int) -> Slots | None:
    size = round_up(count * pitch, GRANULE)
    if not pager.residency.make_room(size):
        return None
    try:
        memory = pager.allocate(
            size, page_size(size), "a sweep's slots", "a sweep's slots", Kind.SCRATCH
        )
    except NoRoomError:  # another process took the room meanwhile
        return None
    return Slots(memory, Gpu(card.gpu.driver, card.ordinal), count)


def _warn_of_room(region: Region, pager: Pager, piece: int, enough: int) -> None:
    region.warn_once(
        "slots",
        f"A budget of {format_size(pager.space.budget)} has no room to fetch pieces of "
        f"{format_size(piece)} ahead, so sweeping {region.label} is slow. Give chunks() fewer "
        f"rows, or have {format_enough(enough)} of the budget out of use.",
    )
