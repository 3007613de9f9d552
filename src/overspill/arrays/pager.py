"""The life of a space's memory: making it, freeing it, and the lock that all of it is under."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from overspill._base.errors import NoRoomError, OverspillError
from overspill._base.ram import read_ram
from overspill._base.sizes import GRANULE, format_enough, format_size, round_up
from overspill.arrays.audit import Audit
from overspill.arrays.devices import Card, Device
from overspill.arrays.layout import Layout
from overspill.arrays.region import Export, Region, Window
from overspill.arrays.residency import Residency
from overspill.memory import spill, tracing
from overspill.memory.space import OwnedSpace, page_sizes
from overspill.policy.paging.prefetch import spread
from overspill.quota.lease import Lease

_PATIENCE = 60.0
_FINALIZERS_PATIENCE = 0.05  # enough for a lease's report, and a way out of any deadlock


class Memory:
    """The bytes behind arrays. They last as long as this does."""

    def __init__(self, device: Device, address: int, owner: object = None) -> None:
        self.device = device
        self._address = address
        self._owner = owner

    @property
    def address(self) -> int:
        """It may be handed to the program only after `export`."""
        return self._address

    def admit(self, stream: int | None) -> None:
        """Work on that stream is about to use it. None stands for any stream."""

    def export(self, layout: Layout | None) -> object:
        """Make ready to hand out a pointer, and return what a view of those elements must hold.

        Without a layout it is a bare pointer, which may reach anything for as long as this lives.
        """
        return self

    def keep(self, other: Memory) -> None:
        self._owner = other


class Paged(Memory):
    def __init__(self, pager: Pager, region: Region) -> None:
        super().__init__(pager.device, region.buffer.address)
        self.pager, self.region = pager, region
        weakref.finalize(self, pager.soon, lambda: pager.free(region)).atexit = False

    def export(self, layout: Layout | None) -> object:
        region = self.region
        if region.has_bare_pointer or not isinstance(self.device, Card):
            return self
        if layout is None or self.device.is_capturing():  # a graph outlives the view
            layout, pages = None, range(len(region.pages))
        else:
            pages = region.pages_in(layout.offset, layout.span)
        with self.pager.space.lock:
            self.pager.residency.reveal(region)
            region.clear_leftovers(pages)
            for sweep in list(region.sweeps):
                sweep.note_export(pages)
            region.exports.add(export := Export(self, pages))
            region.has_bare_pointer |= layout is None
        return export

    def window(self, layout: Layout, *, writes: bool = False) -> Window:
        return Window(self.region, layout, layout.pages(self.region.page_size), writes, self)


class Pager:
    def __init__(
        self,
        space: OwnedSpace,
        device: Device,
        most_budget: int,
        lease: Lease | None,
        folder: Path | None,
        debug: bool,
    ) -> None:
        """`folder` is where the CPU's spill file is."""
        self.space, self.device, self.lease = space, device, lease
        self.most_budget = most_budget
        """Under a lease, the space's own may be less."""
        self.audit = Audit(space, device, is_on=debug)
        self.residency = Residency(space, device, self.audit, self._drop_idle_slots)
        self.idle_slots: list[Any] = []
        """What finished sweeps left for the next ones. It goes first when room is short."""
        self.readers: dict[Callable[[], object], int] = {}
        """The sweeps that share the CPU's ring: what stops each one reading ahead, and its part."""
        self.is_closed = False
        self._folder = folder
        self._process = os.getpid()
        self._chores: deque[Callable[[], None]] = deque()
        self._claims_ended = threading.Condition(space.lock)
        space.gate.other_contexts = device.other_contexts
        if lease:
            lease.attach(space, self._close_ring)

    def __enter__(self) -> None:
        if os.getpid() != self._process:
            raise OverspillError("A space cannot be used after a fork. Make one in this process.")
        if self.lease:
            self.lease.settle(self._may_move, lambda: None)
        self.space.lock.acquire()
        try:
            self._do_chores()
        except BaseException:
            self.space.lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._claims_ended.notify_all()
            self._do_chores()
        finally:
            self.space.lock.release()

    def soon(self, chore: Callable[[], None], *, waits: bool = False) -> None:
        """For a finalizer, which may run in the middle of anything. Then the chore is put off."""
        if os.getpid() != self._process:
            return
        self._chores.append(chore)
        lock: Any = self.space.lock
        if not lock._is_owned() and lock.acquire(timeout=-1 if waits else _FINALIZERS_PATIENCE):
            try:
                self._do_chores()
                self._claims_ended.notify_all()
            finally:
                lock.release()

    def wait_for_others(self, region: Region, pages: Callable[[], Iterable[int]]) -> None:
        """Until no other thread uses those pages. Meanwhile the lock is let go."""
        if not self._claims_ended.wait_for(
            lambda: not (used := region.used_elsewhere()) or used.isdisjoint(pages()), _PATIENCE
        ):
            raise OverspillError(
                f"Pages of {region.label} must move, but another thread has been using them for "
                f"{_PATIENCE:.0f} s. End its use() or chunks() first."
            )

    def allocate(
        self, nbytes: int, page: int, label: str, name: str, kind: tracing.Kind = tracing.Kind.ARRAY
    ) -> Paged:
        """What fits in the free room is resident, spread evenly. The contents are undefined."""
        size = round_up(max(nbytes, 1), GRANULE)
        if size > self.residency.room():
            self._drop_idle_slots()
        room = self.residency.room()
        self._require_room(size, max(0, size - room), label)
        pages = range(len(page_sizes(size, page)))
        resident = set(spread(pages, len(pages) if size <= room else room // page))
        try:
            buffer = self.space.allocate_pages(size, page, resident)
        except NoRoomError as error:
            raise NoRoomError(
                f"There is no room for {label}: {error}. Free memory, or raise host_limit."
            ) from None
        self.residency.add(region := Region(buffer, page, label))
        tracing.name(buffer.address, size, name, kind)
        return Paged(self, region)

    def free(self, region: Region) -> None:
        self.residency.remove(region)
        self.audit.forget(region)
        with contextlib.suppress(OverspillError):  # a kernel hangs, or has spoilt the context
            self.space.drain()
            region.buffer.free()
            self.space.clear_pool(kept=self.space.counters().fast_bytes)
            self._close_if_empty()

    def close(self) -> None:
        """The space itself closes with its last array."""
        self.is_closed = True
        self.idle_slots.clear()
        with contextlib.suppress(OverspillError):
            self._close_if_empty()

    def fit_ring(self, capacity: int) -> None:
        for stop in self.readers:
            stop()
        self.space.resize_ring(0)
        self.space.resize_ring(capacity)

    def _close_ring(self) -> None:
        with self.space.lock:
            self.fit_ring(0)

    def _close_if_empty(self) -> None:
        if self.is_closed and not self.residency.regions:
            self.space.close()
            self.residency.close()
            if isinstance(self.device, Card):
                for card in (self.device, *self.device.peers.values()):
                    card.gpu.close()

    def _may_move(self) -> bool:
        return not self.device.is_capturing()

    def _do_chores(self) -> None:
        """Freeing waits for the GPU, which would spoil a graph's capture."""
        if self._chores and self.space.is_open and not self.device.is_capturing():
            while self._chores:
                self._chores.popleft()()

    def _drop_idle_slots(self) -> None:
        self.idle_slots.clear()
        self._do_chores()

    def _require_room(self, size: int, spilled: int, label: str) -> None:
        if self._folder is not None:
            spill.require_room(self._folder, size)
        elif (short := spilled - self.residency.host_room()) > 0:
            limit = self.space.budget.host_limit
            raise NoRoomError(
                f"What does not fit the budget of {label} needs {format_size(spilled)} of pinned "
                f"RAM, which would pass the host limit of {format_size(limit)}. Raise host_limit "
                f"to {format_enough(limit + short)}, or the budget by {format_enough(short)}."
            )
        elif spilled and (pinned := spilled - self.space.counters().pool_bytes) > (
            available := read_ram().available
        ):
            raise NoRoomError(
                f"What does not fit the budget of {label} needs {format_size(pinned)} more RAM, "
                f"but {format_size(available)} is available. Free some, or raise the budget."
            )
