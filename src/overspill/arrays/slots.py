"""GPU memory for the pieces of a sweep. Callers hold the space's lock."""

from __future__ import annotations

import array
import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from overspill._base.errors import NoRoomError
from overspill._base.sizes import GRANULE, format_enough, format_size
from overspill.arrays.devices import Card
from overspill.arrays.pager import Paged, Pager
from overspill.arrays.region import Claim, Export, Hold, Region
from overspill.memory import hashing, native
from overspill.memory.gpu import Gpu
from overspill.memory.tracing import Kind
from overspill.policy.paging.prefetch import LARGEST_PAGE, MOST_SLOTS, slot_count, slots_bytes

if TYPE_CHECKING:
    from overspill.arrays.prefetcher import Route

_LEAST_FOR_OVERLAP = 2
_SPAN_BYTES, _DIGEST_BYTES = 16, 8 * hashing.DIGEST_WORDS
_NAME = "a sweep's slots"


class Slots:
    """Room for a few pieces, with a stream for each direction of the link.

    The program reaches each slot through a mapping of its own. Those lie far apart, so that the
    array's pages, which are larger than pieces, can be mapped in the place of several slots.
    """

    def __init__(self, memory: Paged, gpu: Gpu) -> None:
        self.memory, self._gpu = memory, gpu
        self.inward, self.outward = gpu.stream(), gpu.stream()
        self.filled = [gpu.event() for _ in range(MOST_SLOTS)]
        self.emptied = [gpu.event() for _ in range(MOST_SLOTS)]
        self.views: weakref.WeakKeyDictionary[Export, object] = weakref.WeakKeyDictionary()
        """Frameworks' live views of pieces, each with its piece."""
        self.count = 0
        """How many slots the present sweep divides the room into."""
        self._claim: Claim | None = None
        self.starts = [memory.address + n * _spacing(self.size) for n in range(MOST_SLOTS)]
        """Where the room starts in each slot's mapping."""
        for start in self.starts[1:]:
            memory.region.buffer.repeat(start)

    @property
    def size(self) -> int:
        return self.memory.region.buffer.size

    @functools.cached_property
    def writes(self) -> WriteDetector:
        kernel = self.memory.pager.residency.hash_kernel()
        assert kernel is not None
        return WriteDetector(self._gpu, kernel, self.size)

    def take(self, count: int) -> None:
        region, self.count = self.memory.region, count
        self._claim = region.claim(range(len(region.pages)), Hold.USE, writes=True)

    def give_back(self) -> None:
        self._claim = None
        if self.size and not self.memory.pager.is_closed:
            self.memory.pager.idle_slots.append(self)

    def show(self, home: Paged, pieces: Sequence[native.Piece], is_required: bool) -> None:
        """Let the addresses of those pieces lead to the array's pages, and free all the room."""
        region, residency = self.memory.region, self.memory.pager.residency
        try:
            region.buffer.alias(home.region.buffer, pieces, is_required)
        finally:
            if not self.size:
                self.memory.keep(home)
                residency.remove(region)
                region.pages.clear()
                residency.add(region)


class WriteDetector:
    """Hashes each slot before and after its use. The kernel reads its spans from pinned memory.

    A slot's hashes go by its number. It has two more pairs of numbers, for both copies of the rows
    that its piece shares with each neighbour.
    """

    def __init__(self, gpu: Gpu, kernel: hashing.Kernel, size: int) -> None:
        def divided(allocate: Callable[[int], int], each: int) -> range:
            first = allocate(total := 5 * MOST_SLOTS * each)
            return range(first, first + total, each)

        self._gpu, self._kernel = gpu, kernel
        self._stream = gpu.stream()
        pages = hashing.page_count(size)
        self._spans = divided(gpu.pinned, _SPAN_BYTES * pages)
        self._on_gpu = divided(gpu.allocate, 2 * _DIGEST_BYTES * pages)
        self._on_host = divided(gpu.pinned, 2 * _DIGEST_BYTES * pages)
        self._counts = [0] * len(self._spans)

    @staticmethod
    def pair(slot: int, *, is_tail: bool) -> tuple[int, int]:
        first = MOST_SLOTS + 4 * slot + 2 * is_tail
        return first, first + 1

    def begin(self, slot: int, start: int, size: int, filled: int) -> None:
        """The event `filled` then stands for the hash too. It has a stream of its own, since the
        next copy must not wait for a kernel."""
        end = start + size
        starts = range(start - start % hashing.ALIGNMENT, end, hashing.PAGE)
        spans = array.array("Q", [hashing.PAGE]) * (2 * len(starts))
        spans[::2], spans[-1] = array.array("Q", starts), end - starts[-1]
        ctypes.memmove(self._spans[slot], spans.tobytes(), _SPAN_BYTES * len(starts))
        self._counts[slot] = len(starts)
        self._gpu.wait(self._stream, filled)
        self._kernel.queue(self._spans[slot], len(starts), self._on_gpu[slot], self._stream)
        self._gpu.record(filled, self._stream)

    def end(self, slot: int, stream: int) -> None:
        size = _DIGEST_BYTES * (count := self._counts[slot])
        self._kernel.queue(self._spans[slot], count, self._on_gpu[slot] + size, stream)
        self._gpu.copy(self._on_host[slot], self._on_gpu[slot], 2 * size, stream)

    def happened(self, slot: int) -> bool:
        """What `end` queued must be done."""
        found, size = self._on_host[slot], _DIGEST_BYTES * self._counts[slot]
        return ctypes.string_at(found, size) != ctypes.string_at(found + size, size)


def take_slots(pager: Pager, region: Region, card: Card, route: Route) -> Slots | None:
    """They take at most half the budget, so that another array can be swept beside this one."""
    pieces, half = route.pieces, pager.space.budget.limit // 2
    wanted = min(slot_count(reads=route.reads, writes=route.writes), len(pieces))
    size_for = functools.partial(slots_bytes, pieces, route.largest)
    for count in range(wanted, 0, -1):
        if (size := size_for(count, half)) > half and count > 1:
            continue
        if slots := _idle(pager, size) or _new(pager, card, size):
            break
    else:
        slots, count = None, 0
    if slots and not (route.writes or _can_hash(slots)):
        slots, count = None, 0
    if slots:
        slots.take(count)
    if count < min(wanted, _LEAST_FOR_OVERLAP):
        region.warn_once(
            "slots",
            f"A budget of {format_size(pager.space.budget.limit)} has no room to fetch pieces of "
            f"{format_size(route.largest)} ahead, so sweeping {region.label} is slow. Give "
            f"chunks() fewer rows, or have {format_enough(2 * size_for(wanted, 1 << 62))} of the "
            "budget out of use.",
        )
    return slots


def _spacing(size: int) -> int:
    return size + 2 * LARGEST_PAGE


def _can_hash(slots: Slots) -> bool:
    try:
        return bool(slots.memory.pager.residency.hash_kernel() and slots.writes)
    except NoRoomError:
        return False


def _idle(pager: Pager, size: int) -> Slots | None:
    fitting: list[Slots] = [
        slots
        for slots in pager.idle_slots
        if size <= slots.size <= 2 * size + GRANULE
        if not slots.memory.region.buffer.slow_bytes
    ]
    if not fitting:
        return None
    pager.idle_slots.remove(slots := min(fitting, key=lambda slots: slots.size))
    return slots


def _new(pager: Pager, card: Card, size: int) -> Slots | None:
    if not pager.residency.make_room(size):
        return None
    try:
        pager.space.set_margin(MOST_SLOTS * _spacing(size))
        memory = pager.allocate(size, min(size, LARGEST_PAGE), _NAME, _NAME, Kind.SCRATCH)
    except NoRoomError:  # another process took the room meanwhile
        return None
    finally:
        pager.space.set_margin(0)
    memory.region.buffer.is_private = False
    return Slots(memory, Gpu(card.gpu.driver, card.ordinal))
