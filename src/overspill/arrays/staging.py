"""This module passes a sweep's chunks through slots and back. Callers hold the space's lock."""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from overspill.arrays.layout import SweepPlan
from overspill.arrays.region import AccessKind, ArrayRegion, ExportedView
from overspill.arrays.slots import SweepSlots, WriteDetector
from overspill.arrays.streams import SweepStreams
from overspill.memory import hashing, tracing
from overspill.memory.copy_streams import StreamTimer
from overspill.policy.paging.prefetch import slot_position


@dataclass(eq=False)
class StagedChunk:
    index: int
    offset: int  # This is where the chunk lies in its array.
    size: int
    slot: int
    position: int  # This is where it lies in the slots' memory.
    base: int  # An offset in the array is added to this, to give an address in the slot.
    is_dirty: bool
    owned: int  # So many bytes are written back from here. The next chunk takes over the rest.
    shared_rows: list[WriteDetector] = field(default_factory=list)
    views: weakref.WeakSet[ExportedView] = field(default_factory=weakref.WeakSet)


class ChunkStager:
    """A stager keeps each chunk's slot while it is fetched, in use, and then being written back."""

    def __init__(
        self, region: ArrayRegion, plan: SweepPlan, streams: SweepStreams, slots: SweepSlots
    ) -> None:
        self._region, self._plan, self._streams, self._gpu = region, plan, streams, streams.gpu
        self.slots, self._count, self.pipeline = slots, slots.count, slots.pipeline
        self.fetched: deque[StagedChunk] = deque()
        self.in_use: deque[StagedChunk] = deque()
        self._released: deque[StagedChunk] = deque()
        self.missed_write = False  # One copy of rows that two chunks share was written.
        self._shared_rows: Sequence[WriteDetector] = ()  # These are the current chunk's.
        self._backing, own = region.buffer.address, slots.memory.region
        self.access = own.open(range(len(own.pages)), AccessKind.KERNEL, writes=True)
        slots.memory.pager.space.drain()
        idle = self.pipeline.fetch_stream
        self.pipeline.timer = StreamTimer(self._gpu, idle) if tracing.is_on() else None

    def reserve(self, index: int) -> StagedChunk | None:
        """Find a slot for a chunk. Return None if the chunks that are in use leave no room."""
        offset, size = self._plan[index]
        while (place := self._free_place(offset, size)) is None:
            if not self._released:
                return None
            self._keep_write(earlier := self._released.popleft())
            self.pipeline.recycle(earlier.slot)
        slot, position = place
        base = self.slots.mappings[slot] + position - offset
        return StagedChunk(index, offset, size, slot, position, base, self._plan.writes, size)

    def fetch(self, chunk: StagedChunk) -> None:
        runs = self._region.runs(chunk.offset, chunk.size) if self._plan.reads else ()
        self.pipeline.fetch(chunk.slot, chunk.base, self._backing, runs)
        if not (self._plan.writes or self._plan.halo):
            self._hash(chunk, self.pipeline.filled[chunk.slot])
        self.fetched.append(chunk)

    def acquire(self, index: int) -> StagedChunk | None:
        """Make the sweep's stream wait for a chunk, and return it, if it was fetched."""
        if chunk := next((each for each in self.fetched if each.index == index), None):
            streams, address = self._streams, self._backing + chunk.offset
            streams.ready = self.pipeline.filled[chunk.slot]
            self.pipeline.acquire(chunk.slot, streams.main, address, chunk.size)
        return chunk

    def pass_halo(self, index: int, chunk: StagedChunk | None, *, has_earlier_view: bool) -> None:
        """Give a chunk the newest bytes of the rows that it shares with the one before.

        They pass through the array, so that the slot equals the array when it is hashed. A view of
        the earlier chunk shows those rows at another address, so then both copies are watched.
        """
        gpu, pipeline, streams, backing = self._gpu, self.pipeline, self._streams, self._backing
        last = next(reversed(self.in_use or self._released), None)
        before = last if last and last.index == index - 1 else None
        if not (owner := before or chunk):
            if last and last.shared_rows and last.index == index - 2:
                streams.ready = pipeline.emptied[last.slot]  # A write must not overtake the hashes.
                gpu.wait(streams.main, streams.ready)
            return
        offset, stream = self._plan[index][0], pipeline.write_stream
        size = sum(self._plan[index - 1]) - offset if index else 0
        runs = self._region.runs(offset, size)
        gpu.wait_for_streams(stream, streams.users, streams.event)
        if before:
            before.owned = before.size - size
            gpu.copy_runs(backing, before.base, runs, stream)
            gpu.record(pipeline.emptied[before.slot], stream)
        if chunk:
            gpu.wait(stream, pipeline.filled[chunk.slot])
            gpu.copy_runs(chunk.base, backing, runs, stream)
        gpu.record(streams.event, stream)
        if size and has_earlier_view:
            detectors = self.slots.detectors[owner.slot]
            self._shared_rows = detectors.tail if before else detectors.head
            owner.shared_rows += self._shared_rows
            for detector, each in zip(self._shared_rows, (before, chunk), strict=True):
                detector.begin((each.base if each else backing) + offset, size, streams.event)
        if chunk:
            self._hash(chunk, streams.event)
        streams.ready = streams.event
        gpu.wait(streams.main, streams.ready)

    def release(self) -> None:
        """Start to write back the chunks in use. Each keeps its slot while a view of it lives."""
        self._rehash_shared_rows()
        self._shared_rows = ()
        while self.in_use and not self.in_use[0].views:
            self._write_back(self.in_use[0])
            self._released.append(self.in_use.popleft())

    def flush(self) -> None:
        """Bring the array up to date with its slots, and wait for that. Chunks stay in use."""
        self._rehash_shared_rows()
        while self._released:
            self._keep_write(self._released.popleft())
        for chunk in self.in_use:
            self._write_back(chunk)
            self._keep_write(chunk)
        self._gpu.finish(self.pipeline.write_stream)
        if self.pipeline.timer:
            self.pipeline.timer.report()

    def _free_place(self, offset: int, size: int) -> tuple[int, int] | None:
        """Return a slot, and a position in the slots' memory."""
        live, room = (*self._released, *self.in_use, *self.fetched), self.slots.buffer.size
        slot = (live[-1].slot + 1) % self._count if live else 0
        taken = [(each.position, each.size) for each in live]
        alignment = 1 if self._plan.writes else hashing.ALIGNMENT
        position = slot_position(offset, size, room, slot * (room // self._count), taken, alignment)
        return None if position is None or len(live) == self._count else (slot, position)

    def _hash(self, chunk: StagedChunk, filled: int) -> None:
        start = self.slots.buffer.address + chunk.position
        self.slots.detectors[chunk.slot].chunk.begin(start, chunk.size, filled)

    def _rehash_shared_rows(self) -> None:
        if self._shared_rows:
            stream = self.pipeline.write_stream
            self._gpu.wait_for_streams(stream, self._streams.users, self._streams.event)
            for detector in self._shared_rows:
                detector.end(stream)

    def _write_back(self, chunk: StagedChunk) -> None:
        """After the work queued so far, copy a dirty chunk out, or hash a clean one again."""
        self.pipeline.release(chunk.slot, self._streams.users)
        if not chunk.is_dirty:
            self.slots.detectors[chunk.slot].chunk.end(self.pipeline.write_stream)
        runs = self._region.runs(chunk.offset, chunk.owned) if chunk.is_dirty else ()
        self.pipeline.write_back(chunk.slot, self._backing, chunk.base, runs)

    def _keep_write(self, chunk: StagedChunk) -> None:
        """Write back a chunk that was only to be read, if its hashes show that it was written."""
        if chunk.is_dirty and not chunk.shared_rows:
            return
        detectors, stream = self.slots.detectors[chunk.slot], self.pipeline.write_stream
        self._gpu.call("cuEventSynchronize", self.pipeline.emptied[chunk.slot])
        if not chunk.is_dirty and detectors.chunk.found_write():
            chunk.is_dirty = True
            self._write_back(chunk)
        if written := [detector for detector in chunk.shared_rows if detector.found_write()]:
            self.missed_write, chunk.shared_rows = True, []
        if detectors.tail[0] in written:  # It was through this chunk, to rows that it had given up.
            runs = self._region.runs(chunk.offset, chunk.size)
            self._gpu.copy_runs(self._backing, chunk.base, runs, stream)
            self._gpu.finish(stream)
