"""A library space's side of a lease. `native/interposer/lease.c` is the same for a whole process.

On the CPU a page can move at any moment, so a thread keeps to the terms. A GPU's pages move only
when the owner calls `settle`. What another thread puts off then is done at the next call.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable

from overspill._base.errors import OverspillError, warn
from overspill._base.sizes import MIB
from overspill.memory.native import FAST, SLOW, ThreadBusyError
from overspill.memory.space import OwnedSpace, PageMove
from overspill.policy.quotas.lease import Terms, Usage

USAGE, TERMS = (struct.Struct(f"{len(kind._fields)}Q") for kind in (Usage, Terms))
CPU_AGENT = "_OVERSPILL_CPU_AGENT"

_TICK, _HEARTBEAT, _PATIENCE, _FIRST_PATIENCE = 0.05, 0.25, 3.0, 30.0
_BUSY_SHARE_OF_A_CORE = 0.2
_ANY_FILE = 1 << 50
_LARGEST_BATCH = 128 * MIB

_leases: weakref.WeakSet[Lease] = weakref.WeakSet()


def _forget_in_child() -> None:
    """Else the tenant would outlive its process."""
    for lease in _leases:
        lease._connection.close()


os.register_at_fork(after_in_child=_forget_in_child)


class Lease:
    def __init__(self, agent: str, *, has_gate: bool) -> None:
        """`agent` is the abstract name of its socket. It raises `OSError` if nobody is there."""
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            self._connection.connect("\0" + agent)
        except OSError:
            self._connection.close()
            raise
        self.aside = 0
        """Fast memory that the owner holds outside the space."""
        self._has_gate = has_gate
        self._process = os.getpid()
        self._news = threading.Condition()  # never held while the space's lock is taken
        self._stepping = threading.RLock()  # taken before the owner's locks, and the space's
        self._close_ring: Callable[[], None] = lambda: None
        self._terms = Terms()
        self._space: OwnedSpace | None = None
        self._evicted: list[PageMove] = []
        self._asks = self._asked_for = self._most = self._wanted = self._budget = self._planned = 0
        self._waiters = self._stall_ns = self._moving_ns = 0
        self._is_active, self._is_open, self._was_put_off = False, True, False
        self._sent, self._sent_at = Usage(), 0.0
        _leases.add(self)
        threading.Thread(target=self._keep, name="overspill", daemon=True).start()

    @classmethod
    def inherited(cls) -> Lease | None:
        """A share of the tenant that this process belongs to, if that is on the CPU."""
        with contextlib.suppress(KeyError, OSError):
            return cls(os.environ[CPU_AGENT], has_gate=True)
        return None

    @property
    def host_limit(self) -> int:
        return self._terms.host_limit

    def begin(self, most: int, demand: int) -> int:
        """Return the budget to open the space with. It will never be more than `most`."""
        self._most, self._wanted = most, min(most, demand)
        self._ask(_FIRST_PATIENCE)
        if self._terms.held:
            self._wait_for_turn(lambda: False)
            self._ask(_PATIENCE)
        with self._news:
            self._planned = self._budget = self._allowed()
        return self._budget

    def may_plan_for(self, budget: int) -> bool:
        """With a gate, a space can begin all spilled, and get that budget later."""
        return self._has_gate and budget <= self._most

    def attach(self, space: OwnedSpace, close_ring: Callable[[], None] = lambda: None) -> None:
        """Until now, the first budget stood. The lease ends when the space closes."""
        space.on_close, self._close_ring = self.close, close_ring
        self._space = space

    def close_unless_attached(self) -> None:
        if self._space is None:
            self.close()

    def close(self) -> None:
        self._is_open = False
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def settle(self, may_move: Callable[[], bool], replan: Callable[[], None]) -> None:
        """For the owner, before it starts work: wait while held, and follow a new budget."""
        space = self._space
        if space is None or os.getpid() != self._process:
            return
        is_outdated = self._evicted or self._was_put_off or self._planned != self._allowed()
        if self._terms.held or is_outdated or self._has_grown_into_lent_quota(space):
            self._wait_for_turn(may_move)
            with self._stepping:
                if self._planned != space.budget.limit and not self._was_put_off and may_move():
                    self._planned, self._evicted = space.budget.limit, []
                    replan()

    def _has_grown_into_lent_quota(self, space: OwnedSpace) -> bool:
        """Since it last asked, so that a neighbour who does not pay delays only one call."""
        budget = self._terms.budget
        return budget < self._terms.guaranteed and (
            min(self._most, self._figures(space).demand) > max(budget, self._asked_for)
        )

    def _wait_for_turn(self, may_move: Callable[[], bool]) -> None:
        start = time.monotonic_ns()
        self._waiters += 1
        try:
            self._ask(_PATIENCE)
            while True:
                terms = self._terms
                while may_move() and self._take_step():
                    pass
                with self._news:
                    if not terms.held:
                        return
                    if terms is self._terms:
                        self._news.wait(_HEARTBEAT)
        finally:
            self._waiters -= 1
            self._stall_ns += time.monotonic_ns() - start

    def _ask(self, patience: float) -> None:
        """Wait while memory is on its way back from the neighbours."""

        def has_come() -> bool:
            terms = self._terms
            is_whole = terms.budget >= min(terms.promised, self._sent.demand)
            return not self._is_open or (terms.answered >= self._asks and is_whole)

        self._asks += 1
        self._is_active = True
        self._report()
        with self._news:
            self._asked_for = self._sent.demand
            self._news.wait_for(has_come, patience)

    def _keep(self) -> None:
        looked_at, used = time.monotonic(), time.process_time() - time.thread_time()
        with self._connection:
            while self._is_open:
                self._receive()
                if (now := time.monotonic()) - looked_at >= _TICK:
                    before, used = used, time.process_time() - time.thread_time()
                    computes = used - before > _BUSY_SHARE_OF_A_CORE * (now - looked_at)
                    self._is_active, looked_at = computes or self._waiters > 0, now
                with contextlib.suppress(OverspillError):  # the space may be closing
                    self._report()
                    while self._has_gate and self._take_step():
                        self._receive(0)

    def _receive(self, patience: float = _TICK) -> None:
        readable = select.poll()
        readable.register(self._connection, select.POLLIN)
        while self._is_open and readable.poll(patience * 1e3):
            try:
                terms = Terms._make(TERMS.unpack(self._connection.recv(TERMS.size)))
            except (OSError, struct.error):
                terms = self._terms._replace(budget=self._terms.guaranteed, held=0)
                if self._is_open:
                    warn("The link to the daemon was killed. The model goes on within its quota.")
                self._is_open = False
            with self._news:
                self._terms, patience = terms, 0
                self._news.notify_all()

    def _allowed(self) -> int:
        return max(0, min(self._most, self._terms.budget - self.aside))

    def _figures(self, space: OwnedSpace) -> Usage:
        counters, held = space.peek(), space.budget.unpaged.total
        staged = counters.staged_bytes + space.budget.counters.chunk_bytes
        spilled = counters.slow_bytes - counters.pool_bytes
        return Usage(
            resident=counters.fast_bytes + held + self.aside,
            demand=counters.fast_bytes - counters.ring_bytes + spilled + held,
            spilled=spilled,
            pinned=0 if self._has_gate else counters.slow_bytes,
            spillable=min(space.budget.host_limit, _ANY_FILE) + counters.ring_bytes,
            traffic=counters.promoted_bytes + counters.demoted_bytes + staged,
            stall_ns=self._stall_ns + counters.stall_ns,
            moving_ns=self._moving_ns,
        )

    def _report(self) -> None:
        with self._space.lock if self._space else contextlib.nullcontext():
            usage = self._figures(self._space) if self._space else Usage(demand=self._wanted)
            with self._news:
                demand = min(self._most, max(usage.demand, usage.resident))
                self._asked_for = min(self._asked_for, demand)
                usage = usage._replace(
                    serial=self._terms.serial,
                    asks=self._asks,
                    active=self._is_active,
                    holding=max(self._terms.budget, self._budget + self.aside, usage.resident),
                    demand=demand,
                    working=demand,
                    repayable=demand * self._has_gate,  # the spill file has room for every page
                )
                if usage != self._sent or time.monotonic() - self._sent_at >= _HEARTBEAT:
                    with contextlib.suppress(OSError):
                        flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
                        self._connection.send(USAGE.pack(*usage), flags)
                        self._sent, self._sent_at = usage, time.monotonic()

    def _take_step(self) -> bool:
        """One batch toward the budget. Return whether there was one."""
        if (space := self._space) is None:
            return False
        with self._stepping:
            with self._news:
                floor, self._budget = self._terms.guaranteed, self._allowed()
            with space.lock:
                space.set_budget(self._budget)
            kept = max(self._budget, min(floor - self.aside, self._most))
            if space.ring_bytes > kept:
                self._close_ring()
                self._planned = -1
            with space.lock:
                return self._move(space, kept)

    def _move(self, space: OwnedSpace, kept: int) -> bool:
        used = space.peek().fast_bytes + space.budget.unpaged.total
        owed, self._was_put_off = used - kept, False
        batch = self._victims(space, owed) if owed > 0 else self._returning(self._budget - used)
        if not batch:
            return False
        start = time.monotonic_ns()
        space.drain()
        try:
            space.move(batch)
        except ThreadBusyError:
            self._was_put_off = True
            self._evicted += reversed(batch) if owed <= 0 else ()
            return False
        finally:
            self._moving_ns += time.monotonic_ns() - start
        if owed > 0:
            self._evicted += (change._replace(tier=FAST) for change in batch)
        self._report()
        return True

    @staticmethod
    def _victims(space: OwnedSpace, owed: int) -> list[PageMove]:
        """From the ends, so that what is resident of a buffer stays its start."""
        batch: list[PageMove] = []
        owed = min(owed, _LARGEST_BATCH)
        for buffer in sorted(space.buffers, key=lambda buffer: -buffer.size):
            held = buffer.held_pages()
            for change in reversed(buffer.changes_to(0)):
                if owed <= 0:
                    return batch
                if change.page not in held:
                    batch.append(change)
                    owed -= change.size
        return batch

    def _returning(self, room: int) -> list[PageMove]:
        """What was evicted, the latest first."""
        batch, room = [], min(room, _LARGEST_BATCH)
        while self._evicted and self._evicted[-1].size <= room:
            buffer, page, _ = change = self._evicted.pop()
            is_away = buffer in buffer.space.buffers and buffer.tiers[page] == SLOW
            if is_away and page not in buffer.held_pages():
                batch.append(change)
                room -= change.size
        return batch
