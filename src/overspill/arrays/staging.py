"""This module passes a sweep's chunks through slots and back. Callers hold the space's lock."""

import array
import contextlib
import ctypes
import functools
import itertools
import logging
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from overspill._base.errors import NoRoomError
from overspill._base.sizes import GRANULE, format_enough, format_size
from overspill.arrays.devices import current_streams
from overspill.arrays.layout import SweepPlan
from overspill.arrays.pager import ArrayPager, PagedMemory
from overspill.arrays.region import AccessKind, ArrayRegion, ExportedView
from overspill.memory import hashing, tracing
from overspill.memory.gpu import Gpu
from overspill.memory.hashing import GpuPageHasher
from overspill.memory.native import AliasedChunk, core
from overspill.memory.pipeline import StreamTimer, TwoWayPipeline
from overspill.policy.paging.prefetch import LARGEST_PAGE, MOST_SLOTS, slot_position, slots_bytes

_LEAST_FOR_OVERLAP = 2
_SPAN_BYTES, _DIGEST_BYTES = 16, 8 * hashing.DIGEST_WORDS
_NAME = "a sweep's slots"

_log = logging.getLogger(__name__)


class WriteDetector:
    """A detector hashes a range before and after its use. Its spans are in pinned memory."""

    def __init__(self, kernel: GpuPageHasher, stream: int, spans: int, on_gpu: int, on_host: int):
        self._kernel, self._stream, self._spans = kernel, stream, spans
        self._on_gpu, self._on_host, self._count = on_gpu, on_host, 0

    def begin(self, start: int, size: int, filled: int) -> None:
        """Hash after an event, which then stands for the hash too. No copy waits for the kernel."""
        end, gpu = start + size, self._kernel.gpu
        starts = range(start - start % hashing.ALIGNMENT, end, hashing.PAGE)
        spans = array.array("Q", [hashing.PAGE]) * (2 * len(starts))
        spans[::2], spans[-1] = array.array("Q", starts), end - starts[-1]
        ctypes.memmove(self._spans, spans.tobytes(), _SPAN_BYTES * len(starts))
        self._count = len(starts)
        gpu.wait(self._stream, filled)
        self._kernel.queue(self._spans, self._count, self._on_gpu, self._stream)
        gpu.record(filled, self._stream)

    def end(self, stream: int) -> None:
        size = _DIGEST_BYTES * self._count
        self._kernel.queue(self._spans, self._count, self._on_gpu + size, stream)
        self._kernel.gpu.copy(self._on_host, self._on_gpu, 2 * size, stream)

    def found_write(self) -> bool:
        """Compare the two hashes. What `end` queued must be done."""
        size = _DIGEST_BYTES * self._count
        return ctypes.string_at(self._on_host, size) != ctypes.string_at(self._on_host + size, size)


class SlotDetectors(NamedTuple):
    """These watch a chunk, and both copies of the rows that it shares with each neighbour."""

    chunk: WriteDetector
    head: Sequence[WriteDetector]  # The earlier chunk's copy is the first of the two.
    tail: Sequence[WriteDetector]


class SweepSlots:
    """This is room for a few chunks, with the pipeline that fills it.

    The program reaches each slot through a mapping of its own. Those lie far apart, so that the
    array's pages, which are larger than chunks, can be mapped in the place of several slots.
    """

    def __init__(self, pager: ArrayPager, gpu: Gpu, size: int) -> None:
        spacing = size + 2 * LARGEST_PAGE
        try:
            core().ovs_set_margin(pager.space.handle, MOST_SLOTS * spacing)
            region = pager.allocate(size, min(size, LARGEST_PAGE), _NAME)
        finally:
            core().ovs_set_margin(pager.space.handle, 0)
        self.memory = PagedMemory(pager, region)
        tracing.name(region.buffer.address, size, _NAME, tracing.NameKind.SCRATCH)
        self.buffer, region.buffer.is_private = region.buffer, False
        self._gpu = gpu = Gpu(gpu.driver, gpu.ordinal)
        self.pipeline = TwoWayPipeline(gpu, gpu, MOST_SLOTS, pager.space.budget.counters)
        self.mappings = [self.buffer.address + slot * spacing for slot in range(MOST_SLOTS)]
        for start in self.mappings[1:]:
            core().ovs_map_in_margin(self.buffer.handle, start)
        self.count = 0  # The current sweep divides the room into so many slots.
        self.detectors: list[SlotDetectors] = []
        _log.info("A sweep takes %s of the budget for its slots.", format_size(size))

    def prepare_detectors(self) -> bool:
        """Make the write detectors unless they exist, and return whether they do."""
        if not self.detectors and (kernel := self.memory.pager.residency.hash_kernel()):
            gpu, pages = self._gpu, hashing.page_count(self.buffer.size)
            with contextlib.suppress(NoRoomError):
                spans = _divide(gpu.pinned, _SPAN_BYTES * pages)
                on_gpu = _divide(gpu.allocate, 2 * _DIGEST_BYTES * pages)
                on_host = _divide(gpu.pinned, 2 * _DIGEST_BYTES * pages)
                make = functools.partial(WriteDetector, kernel, gpu.stream())
                detectors = map(make, spans, on_gpu, on_host)
                for chunk in detectors:
                    head, tail = (list(itertools.islice(detectors, 2)) for _ in range(2))
                    self.detectors.append(SlotDetectors(chunk, head, tail))
        return bool(self.detectors)

    def alias(self, backing: PagedMemory, chunks: list[AliasedChunk], is_required: bool) -> None:
        """Map the array's own pages at the addresses of those chunks, and free all the room."""
        try:
            self.buffer.alias(backing.region.buffer, chunks, is_required)
        finally:
            if not self.buffer.size:
                self.memory.aliased = backing
                self.memory.pager.residency.forget_pages(self.memory.region)
                self.memory.region.pages.clear()


def take_slots(memory: PagedMemory, gpu: Gpu, plan: SweepPlan) -> SweepSlots | None:
    """Return slots for a sweep. They leave half the budget for a sweep beside this one."""
    pager, region = memory.pager, memory.region
    half = pager.space.budget.limit // 2
    # One slot is in use, one is written back, and one absorbs jitter. Fetching takes another, and
    # so does waiting for the hashes of a chunk that is only read.
    wanted = min(3 + plan.reads + (not plan.writes), len(plan))
    size_for = functools.partial(slots_bytes, plan, plan.largest)
    for count in range(wanted, 0, -1):
        size = size_for(count, half)
        if (size <= half or count == 1) and (slots := _find_slots(pager, gpu, size)):
            break
    if slots and (plan.writes or slots.prepare_detectors()):
        slots.count = count
    else:
        slots, count = None, 0
    if count < min(wanted, _LEAST_FOR_OVERLAP):
        region.warn_once(
            "slots",
            f"A budget of {format_size(pager.space.budget.limit)} has no room to prefetch chunks "
            f"of {format_size(plan.largest)}, so sweeping {region.label} is slow. Give chunks() "
            f"fewer rows, or have {format_enough(2 * size_for(wanted, 1 << 62))} of the budget "
            "out of use.",
        )
    return slots


def _find_slots(pager: ArrayPager, gpu: Gpu, size: int) -> SweepSlots | None:
    """Reuse the smallest idle slots of about that size, or else allocate some."""
    intact: list[SweepSlots] = [each for each in pager.idle_slots if not each.buffer.slow_bytes]
    fitting = (each for each in intact if size <= each.buffer.size <= 2 * size + GRANULE)
    if slots := min(fitting, key=lambda each: each.buffer.size, default=None):
        pager.idle_slots.remove(slots)
        return slots
    try:
        return SweepSlots(pager, gpu, size) if pager.residency.make_room(size) else None
    except NoRoomError:  # Another process took the room meanwhile.
        return None


def _divide(allocate: Callable[[int], int], each: int) -> range:
    """Allocate so many bytes for each of every slot's five detectors. Return their addresses."""
    first = allocate(total := 5 * MOST_SLOTS * each)
    return range(first, first + total, each)


class SweepStreams:
    """These are the streams that use a sweep's chunks. None stands for every stream."""

    def __init__(self, gpu: Gpu, stream: int | None, *, is_captured: bool) -> None:
        self.gpu, self.is_captured = Gpu(gpu.driver, gpu.ordinal), is_captured
        self.main = current_streams(gpu)[-1] if is_captured and stream is None else stream or 0
        self.users = {self.main, stream}
        self.event = self.gpu.event()
        self.ready = 0  # The current chunk's users must wait for this event, if there is one.
        self._waiting: set[int | None] = set()

    def begin_chunk(self, stream: int | None) -> None:
        """Add the first user of a new chunk, for which only the main stream has waited so far."""
        self._waiting = {self.main}
        self.add_user(stream)

    def add_user(self, stream: int | None) -> None:
        """Make a stream wait for the current chunk, and later write-backs wait for that stream."""
        if self.is_captured and stream is None:
            return
        if self.ready and self._waiting.isdisjoint((stream, None)):
            self.gpu.wait(stream, self.ready)
        self._waiting.add(stream)
        self.users.add(stream)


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
