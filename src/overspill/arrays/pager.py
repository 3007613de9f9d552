"""The pager opens a space, allocates and frees its arrays' memory, and has the lock over it all."""

import contextlib
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from overspill._base import sizes
from overspill._base.errors import BudgetError, NoRoomError, OverspillError, warn
from overspill._base.ram import DEFAULT_PINNED_SHARE, read_ram
from overspill._base.sizes import GRANULE, Size, format_enough, format_size, parse_size
from overspill.arrays.devices import ArrayDevice, ordinal_of
from overspill.arrays.layout import Layout
from overspill.arrays.region import AccessWindow, ArrayRegion, ExportedView, WriteAudit
from overspill.arrays.residency import Residency
from overspill.memory import spill
from overspill.memory.native import core
from overspill.memory.space import OwnedSpace
from overspill.policy.paging.prefetch import spread
from overspill.quota.protocol import CPU
from overspill.quota.tenancy import TenantOptions

_DEFAULT_SHARE_OF_FREE = 0.75
_STRAY_PAGES = 2
_TIMEOUT = 60.0
_FINALIZER_TIMEOUT = 0.05  # This outlasts a lease's report, and is a way out of any deadlock.

_log = logging.getLogger(__name__)


class ArrayPager:
    """Entering a pager takes the space's lock, and runs what finalizers have deferred."""

    def __init__(
        self,
        budget: Size | None,
        device_name: object,
        host_limit: Size | None,
        spill_dir: str | os.PathLike[str] | None,
        tenant_options: TenantOptions,
        debug: bool,
    ) -> None:
        ram = read_ram()
        pinned = int(ram.available * DEFAULT_PINNED_SHARE)
        if host_limit is not None:
            pinned = parse_size(host_limit, name="host limit", whole=ram.total)
        if budget is not None:  # A mistake is reported before CUDA starts, which is slow.
            parse_size(budget, name="budget")
        self.device = device = ArrayDevice(ordinal_of(device_name))
        self.most_budget = most = _budget_on(device, budget)  # A lease may grant less.
        self.idle_slots: list[Any] = []  # Sweeps reuse these. They go first when room is short.
        self.ring_users: dict[Callable[[], object], int] = {}
        """For each sweep on the CPU, this maps what stops its prefetching to its ring bytes."""
        self.is_closed = False
        self._process = os.getpid()
        self._deferred: deque[Callable[[], None]] = deque()
        self._folder = None if (gpu := device.gpu) else spill.choose_folder(spill_dir)
        lease = tenant_options.open_lease(gpu.driver.uuids()[gpu.ordinal] if gpu else CPU)
        try:
            granted = lease.begin(most, 0) if lease else most
            if self._folder is not None:
                space = OwnedSpace.on_cpu(self._folder, granted)
                space.set_stray_limit(_STRAY_PAGES * sizes.page_size(most))
            elif gpu:
                pinned = min(pinned, lease.host_limit) if lease else pinned
                space = OwnedSpace.on_gpu(gpu.ordinal, granted, pinned, gpu.driver.path)
                core().ovs_keep_copy_windows(space.handle)  # This halves the cost of evicting.
            self.space, self._lease = space, lease
            self._unlocked = threading.Condition(space.lock)
            self.audit = WriteAudit(space, device, is_on=debug)
            self.residency = Residency(space, device, self.audit, self._drop_idle_slots)
            space.gate.other_contexts = device.other_contexts
            if lease:
                lease.attach(space, self.resize_ring)
        finally:
            if lease:
                lease.close_unless_attached()
        _log.info("A space on %s has a budget of %s.", device.name, format_size(granted))

    def __enter__(self) -> None:
        if os.getpid() != self._process:
            raise OverspillError("A space cannot be used after a fork. Make one in this process.")
        if self._lease:
            self._lease.follow_grant(lambda: not self.device.is_capturing(), lambda: None)
        self.space.lock.acquire()
        try:
            self._run_deferred()
        except BaseException:
            self.space.lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._unlocked.notify_all()
            self._run_deferred()
        finally:
            self.space.lock.release()

    def defer(self, work: Callable[[], None], *, waits: bool = False) -> None:
        """Run work under the lock, now or else later, since a finalizer may interrupt anything."""
        if os.getpid() == self._process:
            self._deferred.append(work)
            lock: Any = self.space.lock
            if not lock._is_owned() and lock.acquire(timeout=-1 if waits else _FINALIZER_TIMEOUT):
                self.__exit__()

    def wait_for_other_threads(self, region: ArrayRegion, pages: Collection[int]) -> None:
        """Release the lock until no other thread uses those of the pages that are resident."""

        def is_unused() -> bool:
            used = region.in_use_by_other_threads()
            return not any(page in pages and region.is_resident(page) for page in used)

        if not self._unlocked.wait_for(is_unused, _TIMEOUT):
            raise OverspillError(
                f"Pages of {region.label} must move, but another thread has been using them for "
                f"{_TIMEOUT:.0f} s. End its use() or chunks() first."
            )

    def allocate(self, nbytes: int, page: int, label: str) -> ArrayRegion:
        """Allocate uninitialized memory. What fits in the free room is resident, spread evenly."""
        size = sizes.round_up(max(nbytes, 1), GRANULE)
        if size > self.residency.room():
            self._drop_idle_slots()
        room, pages = self.residency.room(), range(-(-size // page))
        self._require_room(size, max(0, size - room), label)
        resident = set(spread(pages, len(pages) if size <= room else room // page))
        try:
            buffer = self.space.allocate_pages(size, page, resident)
        except NoRoomError as error:
            raise NoRoomError(
                f"There is no room for {label}: {error}. Free memory, or raise host_limit."
            ) from None
        self.residency.add(region := ArrayRegion(buffer, page, label))
        return region

    def free(self, region: ArrayRegion) -> None:
        del self.residency.regions[region]
        self.residency.forget_pages(region)
        self.audit.digests.pop(region, None)
        with contextlib.suppress(OverspillError):  # A kernel hangs, or has spoilt the context.
            self.space.drain()
            region.buffer.free()
            self.space.clear_pool(kept=self.space.counters().fast_bytes)
            self._close_if_empty()

    def close(self) -> None:
        """Close the space once its last array is freed."""
        self.is_closed = True
        self.idle_slots.clear()
        with contextlib.suppress(OverspillError):
            self._close_if_empty()

    def resize_ring(self, capacity: int = 0) -> None:
        with self.space.lock:
            for stop_prefetching in self.ring_users:
                stop_prefetching()
            self.space.resize_ring(0)
            self.space.resize_ring(capacity)

    def _close_if_empty(self) -> None:
        if self.is_closed and not self.residency.regions:
            self.space.close()
            if self.residency.hasher:
                self.residency.hasher.close()
            self.device.close()

    def _run_deferred(self) -> None:
        """Do nothing during a graph's capture, since freeing waits for the GPU."""
        if self._deferred and self.space.is_open and not self.device.is_capturing():
            while self._deferred:
                self._deferred.popleft()()

    def _drop_idle_slots(self) -> None:
        self.idle_slots.clear()
        self._run_deferred()

    def _require_room(self, size: int, spilled: int, label: str) -> None:
        more = spilled - self.space.counters().pool_bytes
        if self._folder is not None:
            spill.require_room(self._folder, size)
        elif (short := spilled - self.space.host_room()) > 0:
            limit = self.space.budget.host_limit
            raise NoRoomError(
                f"What does not fit the budget of {label} needs {format_size(spilled)} of pinned "
                f"RAM, which would pass the host limit of {format_size(limit)}. Raise host_limit "
                f"to {format_enough(limit + short)}, or the budget by {format_enough(short)}."
            )
        elif spilled and more > (free := read_ram().available):
            raise NoRoomError(
                f"What does not fit the budget of {label} needs {format_size(more)} more RAM, but "
                f"{format_size(free)} is available. Free some, or raise the budget."
            )


def _budget_on(device: ArrayDevice, budget: Size | None) -> int:
    free, total = device.free_and_total()
    most = int(free * _DEFAULT_SHARE_OF_FREE)
    if budget is not None and (most := parse_size(budget, name="budget", whole=total)) < GRANULE:
        raise BudgetError(
            f"A budget of {format_size(most)} is less than one page. Raise it to at least 2MiB."
        )
    if device.is_integrated:
        warn(f"{device.name} shares the host's memory, so there is nothing to page, and no budget.")
    return 0 if device.is_integrated else most


class ArrayMemory:
    """These are the bytes behind arrays. The program gets their address only after `export`."""

    def __init__(self, device: ArrayDevice, address: int) -> None:
        self.device, self.address = device, address

    def use_on(self, stream: int | None) -> None:
        """Prepare for work on that stream. None stands for any stream."""

    def export(self, layout: Layout | None) -> object:
        """Prepare to hand out a pointer, and return what a view of those elements must hold.

        Without a layout it is a raw pointer, which may reach anything for as long as this lives.
        """
        return self


class PagedMemory(ArrayMemory):
    """This is the memory of a space's array. Its region is freed when it is collected."""

    def __init__(self, pager: ArrayPager, region: ArrayRegion) -> None:
        super().__init__(pager.device, region.buffer.address)
        self.pager, self.region = pager, region
        self.aliased: PagedMemory | None = None  # These addresses may show that memory's pages.
        weakref.finalize(self, pager.defer, lambda: pager.free(region)).atexit = False

    def export(self, layout: Layout | None) -> object:
        region = self.region
        if region.has_raw_pointer or not self.device.gpu:
            return self
        if layout is None or self.device.is_capturing():  # A graph outlives the view.
            layout, pages = None, range(len(region.pages))
        else:
            pages = region.pages_in(layout.offset, layout.span)
        with self.pager.space.lock:
            self.pager.residency.publish(region)
            for owner in list(region.slot_owners):
                owner.unstage(pages)
            region.exports.add(view := ExportedView(self, pages))
            region.has_raw_pointer |= layout is None
        return view

    def window(self, layout: Layout, *, writes: bool = False) -> AccessWindow:
        return AccessWindow(self.region, layout, layout.pages(self.region.page_size), writes, self)
