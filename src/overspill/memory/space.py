"""A space is one budget on one device. Its buffers keep their addresses while their pages move."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from ctypes import c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

from overspill._base.errors import OverspillError, UnsupportedError
from overspill._base.sizes import page_size, round_up
from overspill.memory import native, spill
from overspill.memory.native import FAST, SLOW, FastTierFullError, core
from overspill.memory.tally import Tally
from overspill.memory.threads import Gate

DRIVER = "libcuda.so.1"
UNLIMITED = (1 << 64) - 1

Resident = int | Sequence[bool]
"""What to have resident of a buffer: so many bytes from its start, or those pages."""

_open_spaces: weakref.WeakSet[Space] = weakref.WeakSet()


def open_spaces() -> list[Space]:
    return [space for space in list(_open_spaces) if space.is_open]


def _unlock_in_child() -> None:
    for space in _open_spaces:
        space.lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


class Change(NamedTuple):
    buffer: Buffer
    page: int
    tier: int

    @property
    def size(self) -> int:
        return self.buffer.page_sizes[self.page]


class Space:
    """Closing is explicit: only the owner knows that nothing points into the buffers any more."""

    def __init__(self, handle: c_void_p, budget: int, host_limit: int) -> None:
        self._handle = handle  # the core clears it
        self.budget = budget
        self.host_limit = host_limit
        self.ring_bytes = 0
        self.arena = 0
        """Where slots lie, for twice `ring_bytes`; 0 if the slots are the homes themselves."""
        self.scratch_bytes = 0
        self.packed_bytes = 0
        """The raw size of the weights that have a packed copy here."""
        self.disk_bytes = self.disk_read_bytes = 0
        self.expert_reads = self.expert_hits = 0.0
        """In bytes."""
        self.cache_bytes = self.optimizer_bytes = self.sent_bytes = self.returned_bytes = 0
        self.swept_bytes = 0
        """Fetched into slots that are not the ring's."""
        self.held = Tally()
        """Ordinary memory that counts against the budget: saved activations, and gradients."""
        self.peak_with_held = 0
        self._placed = 0
        self.link_bytes_per_second: float | None = None
        self.buffers: set[Buffer] = set()
        self.lock = threading.RLock()
        """Over the buffers and their tiers, which a lease's thread changes too."""
        self.on_close: Callable[[], None] = lambda: None
        self.exposed: Callable[[], Mapping[str, int]] = dict
        """Gives the size, by name, of what is not prefetched since its address was taken."""
        self.gate = Gate()
        _open_spaces.add(self)

    @classmethod
    def on_gpu(cls, ordinal: int, budget: int, host_limit: int, driver: str = DRIVER) -> Space:
        handle = c_void_p()
        try:
            core().ovs_open_cuda(os.fsencode(driver), ordinal, budget, host_limit, handle)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"Cannot page on GPU {ordinal}: {error}. Use driver 535 or newer. In Docker, use "
                "driver 580 or newer, or start the container with --cap-add SYS_NICE."
            ) from None
        return cls(handle, budget, host_limit)

    @classmethod
    def on_cpu(cls, folder: Path, budget: int) -> Space:
        handle = c_void_p()
        with spill.create_file(folder) as file:
            core().ovs_open_cpu(file.fileno(), budget, handle)
        return cls(handle, budget, UNLIMITED)

    @property
    def handle(self) -> c_void_p:
        if not self._handle:
            raise OverspillError("This space is closed.")
        return self._handle

    @property
    def is_open(self) -> bool:
        return bool(self._handle)

    def close(self) -> None:
        with self.lock:
            core().ovs_close(self._handle)
            self.buffers.clear()
        self.on_close()

    def __enter__(self) -> Space:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def counters(self) -> native.Counters:
        counters = native.Counters()
        core().ovs_read_counters(self.handle, counters)
        return counters

    def peek(self) -> native.Counters:
        """`counters`, for a thread that is not the owner's, and holds the lock."""
        counters = native.Counters()
        core().ovs_peek_counters(self.handle, counters)
        return counters

    def set_budget(self, nbytes: int) -> None:
        """It moves nothing."""
        core().ovs_set_budget(self.handle, nbytes)
        self.budget = nbytes

    def room(self) -> int:
        """What is left of the budget."""
        self._placed = self.counters().fast_bytes
        return max(0, self.budget - self._placed - self.held.total)

    def note_held(self) -> None:
        """The pages are counted as `room` last saw them, which spares a call of the core."""
        self.peak_with_held = max(self.peak_with_held, self._placed + self.held.total)

    def reserve(self, capacity: int, page: int) -> Buffer:
        """Make a buffer of no size, which can grow to `capacity`."""
        handle = c_void_p()
        core().ovs_reserve(self.handle, capacity, page, handle)
        return Buffer(self, handle, 0, page, capacity)

    def allocate(self, size: int, fast_bytes: int, page: int | None = None) -> Buffer:
        """Make a buffer whose first `fast_bytes` are resident. Its contents are undefined."""
        handle, page = c_void_p(), page or page_size(size)
        core().ovs_alloc(self.handle, size, page, fast_bytes, handle)
        return Buffer(self, handle, size, page, size)

    def allocate_pages(self, size: int, page: int, resident: Container[int]) -> Buffer:
        """`allocate`, with those pages resident as far as the card has room."""
        buffer = self.reserve(size, page)
        try:
            for index in range(len(page_sizes(size, page))):
                end = min(size, (index + 1) * page)
                with contextlib.suppress(FastTierFullError):
                    core().ovs_grow(buffer.handle, end, end if index in resident else 0)
                core().ovs_grow(buffer.handle, end, 0)
        except BaseException:
            buffer.free()
            raise
        with self.lock:
            buffer.size, buffer.page_sizes = size, page_sizes(size, page)
            buffer.refresh()
        return buffer

    def create_ahead(self, size: int, fast_bytes: int, page: int | None = None) -> None:
        """Put the host pages for such a buffer in the pool."""
        page = page or page_size(size)
        for each in page_sizes(size, page)[-(-fast_bytes // page) :]:
            core().ovs_pool_add(self.handle, each)

    def clear_pool(self, kept: int = 0) -> None:
        core().ovs_pool_trim(self.handle, kept)

    def keep_windows(self) -> None:
        core().ovs_keep_windows(self.handle)

    def set_margin(self, nbytes: int) -> None:
        """Buffers that are made from now on keep so many addresses free on each side."""
        core().ovs_set_margin(self.handle, nbytes)

    def set_hasher(self, kernel: native.HashKernel) -> None:
        """Give the core the means to prove that a page's copy on the host is current."""
        core().ovs_set_hasher(self.handle, kernel)

    def admit_peer(self, ordinal: int) -> None:
        core().ovs_admit_peer(self.handle, ordinal)

    def drain(self) -> None:
        for context in self.gate.other_contexts():
            core().ovs_drain_context(self.handle, context)
        core().ovs_drain(self.handle)

    def move(
        self, changes: Sequence[Change], *, waits: bool = True, is_required: bool = False
    ) -> None:
        """Move pages as one batch, while other threads stand still.

        If they do not, it raises `ThreadBusyError`: soon, unless the move `is_required`. Unless it
        `waits`, it is later work on the GPU that waits for pages on their way in.
        """
        with self.lock:
            batch = [native.Change(buffer.handle, page, tier) for buffer, page, tier in changes]
            arguments = (self.handle, (native.Change * len(batch))(*batch), len(batch), not waits)
            move = functools.partial(native.exclusive_core().ovs_move_among, *arguments)
            try:
                if all(change.buffer.is_private for change in changes):
                    move(None)
                else:
                    self.gate.call(move, is_required=is_required)
            finally:
                for buffer, page, _ in changes:
                    buffer.refresh_page(page)

    def await_moves(self) -> None:
        """Wait for the pages that are on their way in, and for nothing else."""
        core().ovs_await_moves(self.handle)

    def resize_ring(self, capacity: int) -> None:
        arena = c_uint64(self.arena)
        try:
            core().ovs_ring_resize(self.handle, capacity, arena)
        finally:
            self.ring_bytes, self.arena = self.counters().ring_bytes, arena.value

    def begin_staging(self, stream: int, every_stream: bool) -> None:
        core().ovs_ring_begin(self.handle, stream, every_stream)

    def set_drain_timeout(self, seconds: float) -> None:
        core().ovs_set_drain_timeout(self.handle, int(seconds * 1000))

    def set_stray_limit(self, nbytes: int) -> None:
        """On the CPU: how much of the slow tier may sit in RAM after being read in place."""
        core().ovs_set_stray_limit(self.handle, nbytes)


def page_sizes(buffer_size: int, page: int) -> list[int]:
    whole, rest = divmod(buffer_size, page)
    return [page] * whole + [rest] * (rest > 0)


class Buffer:
    def __init__(self, space: Space, handle: c_void_p, size: int, page: int, capacity: int) -> None:
        self.space = space
        self._handle = handle  # the core clears it
        self.size = size
        self.capacity = capacity
        self._page = page
        self.address: int = core().ovs_address(handle)
        self.page_sizes = page_sizes(size, page)
        self.held_pages: Callable[[], Container[int]] = tuple
        """Those that a lease must leave where they are."""
        self.is_private = False
        """Whether its addresses are unknown to the program, so that no thread can launch on it."""
        self.refresh()
        with space.lock:
            space.buffers.add(self)

    @property
    def handle(self) -> c_void_p:
        if not (self._handle and self.space._handle):
            raise OverspillError("This buffer was freed.")
        return self._handle

    def refresh(self) -> None:
        pages = range(len(self.page_sizes))
        self.tiers: list[int] = [core().ovs_page_tier(self.handle, page) for page in pages]
        self._slow_bytes = sum(self.page_sizes[page] for page in pages if self.tiers[page] == SLOW)

    def refresh_page(self, page: int) -> None:
        if 0 <= page < len(self.tiers):
            tier, was_slow = core().ovs_page_tier(self.handle, page), self.tiers[page] == SLOW
            self._slow_bytes += self.page_sizes[page] * ((tier == SLOW) - was_slow)
            self.tiers[page] = tier

    @property
    def slow_bytes(self) -> int:
        return self._slow_bytes if self._handle else 0

    @property
    def fast_bytes(self) -> int:
        return self.size - self.slow_bytes

    def grow(self, size: int, fast_bytes: int) -> None:
        """To at least `size`. What is resident stays the start, and no more than `fast_bytes`."""
        with self.space.lock:
            self._grow(round_up(size, self._page), self.round_down(fast_bytes))

    def _grow(self, size: int, fast_bytes: int) -> None:
        try:
            with contextlib.suppress(FastTierFullError):
                core().ovs_grow(self.handle, size, 0 if self.slow_bytes else fast_bytes)
            core().ovs_grow(self.handle, size, 0)
        finally:
            while (tier := core().ovs_page_tier(self.handle, len(self.tiers))) >= 0:
                self.tiers.append(tier)
                self.page_sizes.append(self._page)
                self.size += self._page
                self._slow_bytes += self._page * (tier == SLOW)

    def round_down(self, nbytes: int) -> int:
        """To whole pages."""
        return nbytes - nbytes % self._page

    def changes_to(self, resident: Resident) -> list[Change]:
        if isinstance(resident, int):
            resident = [page * self._page < resident for page in range(len(self.tiers))]
        wanted = (FAST if is_resident else SLOW for is_resident in resident)
        return [Change(self, page, t) for page, t in enumerate(wanted) if t != self.tiers[page]]

    def fetch(self, offset: int, size: int, slot: c_void_p) -> None:
        core().ovs_ring_fetch(self.handle, offset, size, slot)

    def expose(self, pages: Iterable[int], *, in_mirror: bool) -> int:
        """Let the CPU reach those host pages. Return where the buffer starts for it."""
        start = c_uint64(self.address)
        for page in pages:
            core().ovs_expose(self.handle, page, in_mirror, start)
        return start.value

    def repeat(self, address: int) -> None:
        """Map it once more, at an address in its margin."""
        core().ovs_repeat(self.handle, address)

    def alias(self, home: Buffer, pieces: Sequence[native.Piece], is_required: bool) -> None:
        """Write these copies back to `home`, and map its pages in their places.

        This buffer is left with no pages of its own.
        """
        alias = native.exclusive_core().ovs_alias
        arguments = (self.handle, home.handle, (native.Piece * len(pieces))(*pieces), len(pieces))
        with self.space.lock:
            try:
                self.space.gate.call(functools.partial(alias, *arguments), is_required=is_required)
            finally:
                if core().ovs_page_tier(self.handle, 0) < 0:
                    self.size, self.page_sizes = 0, []
                    self.refresh()

    def trim(self) -> None:
        """On the CPU: write out the spilled pages that were touched, and drop them from RAM."""
        core().ovs_trim(self.handle)

    def free(self) -> None:
        """Wait for work in flight, then give the memory back."""
        with self.space.lock:
            if self.space._handle:
                core().ovs_free(self._handle)
            self.space.buffers.discard(self)
