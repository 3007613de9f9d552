"""This is where a sweep's chunks are prefetched. Callers hold the space's lock."""

import contextlib
import ctypes
import weakref
from collections import deque
from collections.abc import Collection, Sequence

from overspill._base.errors import OverspillError
from overspill._base.sizes import GRANULE, round_up
from overspill.arrays.layout import SweepPlan
from overspill.arrays.pager import PagedMemory
from overspill.arrays.region import AccessKind, ExportedView
from overspill.arrays.staging import ChunkStager, StagedChunk, SweepStreams, take_slots
from overspill.memory.address_space import Extent
from overspill.memory.gpu import Gpu
from overspill.memory.native import AliasedChunk
from overspill.memory.pipeline import Pipeline

_CHUNKS_IN_RAM = 3


class CpuSweepPrefetcher:
    """On the CPU a chunk is used in place, while the pipeline reads the next ones from the disk."""

    def __init__(self, memory: PagedMemory, plan: SweepPlan) -> None:
        self._plan, self._buffer, pager = plan, memory.region.buffer, memory.pager
        self._pager, self._pipeline = pager, Pipeline(pager.space)
        self.address = 0  # This is the current chunk's.
        wanted = _CHUNKS_IN_RAM * (round_up(plan.largest, GRANULE) + GRANULE)
        part = min(wanted, pager.space.budget.limit // 2 // GRANULE * GRANULE)
        if has_part := self._buffer.slow_bytes and pager.residency.make_room(part):
            pager.resize_ring(pager.space.ring_bytes + part)
        # With no part of its own it still reads through another's, once its pages are evicted.
        pager.ring_users[self._pipeline.end_pass] = part if has_part else 0

    def acquire(self, index: int) -> None:
        plan, pipeline = self._plan, self._pipeline
        offset, size = plan[index]
        first = index + _CHUNKS_IN_RAM - 1 if pipeline.expects_more() else index
        ahead = range(first, min(index + _CHUNKS_IN_RAM, len(plan)))
        pipeline.expect(Extent(self._buffer, *plan[each]) for each in ahead if size)
        if size and pipeline.can_stage(extent := Extent(self._buffer, offset, size)):
            pipeline.acquire(extent, 0)
        self.address = self._buffer.address + offset
        if not plan.reads:
            ctypes.memset(self.address, 0, size)

    def release(self) -> None:
        self._pipeline.release()

    def close(self) -> None:
        self._pipeline.end_pass()
        users = self._pager.ring_users
        if users.pop(self._pipeline.end_pass, 0) and not any(users.values()):
            self._pager.resize_ring(0)


class GpuSweepPrefetcher:
    """This decides which chunks are staged in slots, and makes sure that no write to one is lost.

    A chunk is used in place if it is resident, or if the program can reach it there meanwhile.
    Any other is used in a slot, which is then the only way to it. The prefetcher outlives its sweep
    for as long as a framework's view of a slot does.
    """

    def __init__(self, memory: PagedMemory, gpu: Gpu, plan: SweepPlan) -> None:
        self._memory, self._plan = memory, plan
        self.window = window = memory.window(plan.layout)
        self._pager, self._region = pager, region = memory.pager, memory.region
        self.is_finished = self._missed_write = self._has_raised = False
        self.address = self._index = 0  # These are the current chunk's.
        self._staged: StagedChunk | None = None  # This is the current chunk, if it has a slot.
        self._stager: ChunkStager | None = None
        self._alias: PagedMemory | None = None  # These slots' addresses show the array's own pages.
        self._views: weakref.WeakKeyDictionary[ExportedView, int] = weakref.WeakKeyDictionary()
        """This maps each live view of a chunk to the chunk's index."""
        self._earlier_views = weakref.WeakSet(region.chunk_exports)
        """These are of other sweeps' chunks. Most die long before this one gets to their pages."""
        self._once_viewed = {page for view in self._earlier_views for page in view.pages}
        self._pages: Collection[int] = window.pages  # Only these can have a copy in a slot.
        self._in_place = region.written_in_place() | region.exported()
        if plan.writes:
            self._in_place |= region.in_use(AccessKind.CPU_VIEW, AccessKind.CPU_COPY)
        for other in list(region.slot_owners):
            if not other.is_finished and other.window.layout.overlaps(window.layout):
                other.unstage(window.pages)  # Either sweep may write, so neither may have a copy.
                self._in_place.update(other.window.pages)
        is_captured = (device := pager.device).is_capturing(plan.stream)
        self._streams = SweepStreams(gpu, plan.stream, is_captured=is_captured)
        spills = not all(page in self._in_place or region.is_resident(page) for page in self._pages)
        can_stage = spills and not (is_captured or device.is_integrated or device.other_contexts())
        if can_stage and (slots := take_slots(memory, gpu, plan)):
            self._next = self._next_to_stage(0, slots.buffer.size)
            self._stager = ChunkStager(region, plan, self._streams, slots)
        region.slot_owners.append(self)

    def acquire(self, index: int) -> None:
        """Make a chunk the current one, and order the streams that may use it after its arrival."""
        region, streams, (offset, size) = self._region, self._streams, self._plan[index]
        region.unstage_finished(pages := region.pages_in(offset, size))
        if self._has_halo_view_before(index - 1):  # Only neighbours' shared rows are hashed.
            self.leave_slots()
        self._index, streams.ready = index, 0
        staged = self._stage(self._stager, index) if self._stager else None
        base = staged.base if staged else region.buffer.address
        self.address = base + offset
        self._require_no_missed_write()
        if not self._plan.reads:
            is_reached = any(page in self._in_place or page in self._once_viewed for page in pages)
            if not (staged or streams.is_captured) and (is_reached or not index):
                if self._pager.device.other_contexts():
                    self._pager.space.drain()
                streams.gpu.wait_for_streams(streams.main, [None], streams.event)
            streams.gpu.zero_runs(base, region.runs(offset, size), streams.main)
            streams.gpu.record(streams.event, streams.main)
            streams.ready = streams.event
        if staged and self._stager:  # Only now does its slot hold what may be written back.
            self._stager.in_use.append(self._stager.fetched.popleft())
        self._staged = staged
        streams.begin_chunk(self._plan.stream)

    def use_on(self, stream: int | None) -> None:
        streams = self._streams
        if self._pager.device.other_contexts():  # No stream of ours can be ordered with those.
            self.leave_slots()
            if streams.ready and not streams.is_captured:
                streams.gpu.call("cuEventSynchronize", streams.ready)
        streams.add_user(stream)

    def export(self) -> ExportedView:
        """Return what a framework's view of the current chunk must hold."""
        region = self._region
        view = ExportedView((self._memory, self._alias), region.pages_in(*self._plan[self._index]))
        if self._staged and self._stager:
            view.owner = self._stager.slots.memory
            self._staged.views.add(view)
        self._views[view] = self._index
        region.chunk_exports.add(view)
        region.has_raw_pointer |= self._streams.is_captured  # A graph outlives the view.
        return view

    def release(self) -> None:
        self._staged = None
        if self._stager:
            self._stager.release()

    def write_back(self) -> None:
        if self._stager:
            self._stager.flush()

    def unstage(self, pages: Sequence[int]) -> None:
        """Prepare for those pages to be reached in place, when they can have no copy in a slot."""
        if not self._in_place.issuperset(page for page in pages if page in self._pages):
            if self.is_finished and self._pager.device.is_capturing():
                raise OverspillError(
                    f"A view of a chunk of {self._region.label} has outlived its sweep, and its "
                    "slot cannot be given up while a graph is captured. Delete that view before "
                    "the capture begins."
                )
            self.leave_slots()

    def leave_slots(self, *, is_required: bool = True) -> None:
        """Use the rest of the chunks in place, and map the array's pages under reachable slots."""
        if stager := self._stager:
            self._pager.space.drain()
            stager.flush()
            chunks = []
            for each in self._reachable():
                owned = 0 if stager.missed_write and not each.is_dirty else each.owned
                chunks.append(AliasedChunk(each.base + each.offset, each.offset, each.size, owned))
            try:
                if chunks:
                    stager.slots.alias(self._memory, chunks, is_required)
            finally:
                if not (chunks and stager.slots.buffer.size):  # Ctrl-C may come with the return.
                    self._drop_stager(stager)
        self._in_place = set(self._pages)

    def close(self) -> None:
        self._staged = None
        try:
            if self._stager and self._reachable():
                self._stay_for_views(self._stager)
            else:
                self.leave_slots()
        finally:
            if not self.is_finished:
                self._retire()
        self._require_no_missed_write()

    def _stage(self, stager: ChunkStager, index: int) -> StagedChunk | None:
        """Return the chunk if it has a slot, and prefetch the next one that is to have one.

        Only one is prefetched, since a wait for every stream includes that copy. The host queues
        its work ahead of the GPU, so the link still runs as far as slots are free.
        """
        if self._next == index and not self._fetch(stager, index):
            self._next = self._next_to_stage(index + 1, stager.slots.buffer.size)
        staged = stager.acquire(index)
        if self._plan.halo:
            stager.pass_halo(index, staged, has_earlier_view=self._has_halo_view_before(index))
        if self._plan.reads and len(stager.fetched) == bool(staged) and self._next is not None:
            self._fetch(stager, self._next)
        return staged

    def _fetch(self, stager: ChunkStager, index: int) -> bool:
        if chunk := stager.reserve(index):
            self._region.unstage_finished(pages := self._region.pages_in(chunk.offset, chunk.size))
            if not self._once_viewed.isdisjoint(pages):  # That view's work may still be queued.
                stream, event = stager.pipeline.fetch_stream, stager.pipeline.filled[chunk.slot]
                self._streams.gpu.wait_for_streams(stream, [None], event)
            stager.fetch(chunk)
            self._next = self._next_to_stage(index + 1, stager.slots.buffer.size)
        return chunk is not None

    def _next_to_stage(self, start: int, room: int) -> int | None:
        for index in range(start, len(self._plan)):
            offset, size = self._plan[index]
            pages = self._region.pages_in(offset, size)
            spills = not all(map(self._region.is_resident, pages))
            is_reached = not self._in_place.isdisjoint(pages) or any(
                page in view.pages for view in self._earlier_views for page in pages
            )
            if spills and not is_reached and offset % GRANULE + size <= room:
                return index
        return None

    def _reachable(self) -> list[StagedChunk]:
        """Return the staged chunks that the program may have pointers to."""
        in_use = self._stager.in_use if self._stager else ()
        # In a view's finalizer, a weak set's length still counts that view. Iteration does not.
        return [chunk for chunk in in_use if chunk is self._staged or any(chunk.views)]

    def _has_halo_view_before(self, index: int) -> bool:
        indices = self._views.values() if self._plan.halo and self._stager else ()
        return any(each < index for each in indices)

    def _stay_for_views(self, stager: ChunkStager) -> None:
        """Keep the slots for the last view of an ordinary loop, which outlives the loop.

        It mostly dies before its rows are needed, and then one more copy replaces a remapping.
        """
        views = [view for chunk in stager.in_use for view in chunk.views]
        self._pager.space.drain()
        stager.flush()
        stager.in_use, self._streams.users = deque(self._reachable()), {None}
        self._pages = {page for view in views for page in view.pages}
        self.is_finished, self._in_place = True, set()
        for view in views:
            weakref.finalize(view, self._pager.defer, self._leave_if_unviewed).atexit = False
        if self._has_halo_view_before(self._index):
            self.leave_slots()  # The rows that two chunks share must be the array's own.

    def _leave_if_unviewed(self) -> None:
        if not self._reachable():
            with contextlib.suppress(OverspillError):  # The next access tries again.
                self.leave_slots()

    def _require_no_missed_write(self) -> None:
        missed = self._stager.missed_write if self._stager else self._missed_write
        if missed and not self._has_raised:
            self._has_raised = True
            raise OverspillError(
                f"Rows of {self._region.label} were written that a chunk shares with a view of "
                "the one before, and one of the two may have missed the write. Delete each "
                "chunk's views before the next is asked for, or write to another array."
            )

    def _drop_stager(self, stager: ChunkStager) -> None:
        self._stager, self._missed_write, slots = None, stager.missed_write, stager.slots
        if self._staged:
            self.address = self._region.buffer.address + self._staged.offset
            self._alias, self._staged = slots.memory, None
        slots.memory.region.accesses.discard(stager.access)
        if slots.buffer.size and not self._pager.is_closed:
            self._pager.idle_slots.append(slots)
        if self.is_finished:
            self._retire()

    def _retire(self) -> None:
        self._region.slot_owners.remove(self)
        self._streams.gpu.close()
