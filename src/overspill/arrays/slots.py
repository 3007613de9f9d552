"""This module allocates the GPU memory for a sweep's chunks. Callers hold the space's lock."""

import array
import contextlib
import ctypes
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from overspill._base.errors import NoRoomError
from overspill._base.sizes import GRANULE, format_enough, format_size
from overspill.arrays.layout import SweepPlan
from overspill.arrays.pager import ArrayPager, PagedMemory
from overspill.arrays.region import ArrayRegion
from overspill.memory import hashing, native, tracing
from overspill.memory.copy_streams import TwoWayPipeline
from overspill.memory.gpu import Gpu
from overspill.policy.paging.prefetch import LARGEST_PAGE, MOST_SLOTS, slot_count, slots_bytes

_LEAST_FOR_OVERLAP = 2
_SPAN_BYTES, _DIGEST_BYTES = 16, 8 * hashing.DIGEST_WORDS
_NAME = "a sweep's slots"

_log = logging.getLogger(__name__)


class WriteDetector:
    """It hashes a range before and after its use. The kernel reads its spans from pinned memory."""

    def __init__(
        self, kernel: hashing.GpuPageHasher, stream: int, spans: int, on_gpu: int, on_host: int
    ):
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
            pager.space.set_margin(MOST_SLOTS * spacing)
            region = pager.allocate(size, min(size, LARGEST_PAGE), _NAME)
        finally:
            pager.space.set_margin(0)
        self.memory = PagedMemory(pager, region)
        tracing.name(region.buffer.address, size, _NAME, tracing.NameKind.SCRATCH)
        self.buffer, region.buffer.is_private = region.buffer, False
        self._gpu = gpu = Gpu(gpu.driver, gpu.ordinal)
        self.pipeline = TwoWayPipeline(gpu, gpu, MOST_SLOTS, pager.space.budget.counters)
        self.mappings = [self.buffer.address + slot * spacing for slot in range(MOST_SLOTS)]
        for start in self.mappings[1:]:
            self.buffer.map_in_margin(start)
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

    def alias(
        self, backing: PagedMemory, chunks: list[native.AliasedChunk], is_required: bool
    ) -> None:
        """Map the array's own pages at the addresses of those chunks, and free all the room."""
        try:
            self.buffer.alias(backing.region.buffer, chunks, is_required)
        finally:
            if not self.buffer.size:
                self.memory.aliased = backing
                self.memory.pager.residency.forget_pages(self.memory.region)
                self.memory.region.pages.clear()


def take_slots(
    pager: ArrayPager, gpu: Gpu, region: ArrayRegion, plan: SweepPlan
) -> SweepSlots | None:
    """Return slots for a sweep. They leave half the budget for a sweep beside this one."""
    half = pager.space.budget.limit // 2
    wanted = min(slot_count(reads=plan.reads, writes=plan.writes), len(plan))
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
    intact: Iterator[SweepSlots] = (each for each in pager.idle_slots if not each.buffer.slow_bytes)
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
