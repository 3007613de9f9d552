"""This module holds what a pool knows of one tenant, and the sizes that follow from that."""

from dataclasses import dataclass, field

from overspill.policy.quotas.grants import STUCK_SECONDS, GrantLedger
from overspill.policy.quotas.lease import UNLIMITED, Grant, QuotaUsage
from overspill.policy.quotas.time_slices import Bandwidths, QueuePlace, SliceDemand

_GROWTH_SECONDS = 0.25
_DISTRUST_SECONDS = 5.0


@dataclass(slots=True, eq=False)
class Tenant:
    name: str
    user: int
    quota: int
    has_gate: bool  # Its work can be held, so that its pages can move, at any moment.
    heard_at: float
    host_limit: int = UNLIMITED
    is_suspended: bool = False
    has_started: bool = False  # One of its processes has a CUDA context.
    is_protected: bool = True  # Its quota is safe from eviction. Only `lru` clears this.
    usage: QuotaUsage = field(default_factory=QuotaUsage)
    ledger: GrantLedger = field(default_factory=GrantLedger)
    secured: int = 0  # This much of what it cannot spill is guaranteed.
    yielded: int = 0  # It lends this much of its quota during others' time slices.
    worked_at: float = -1e9
    missed_at: float = -1e9  # It last touched memory that it lacked then. Only `lru` sets this.
    place: QueuePlace = field(default_factory=QueuePlace)
    _repaid_at: float = 0.0
    _stuck_at: float = -1e9
    _filled_at: float = 0.0
    _grew_at: float = 0.0
    _growth: int = 0

    @property
    def reserved(self) -> int:
        return max(self.secured, 0 if self.is_suspended else self.quota)

    @property
    def guaranteed(self) -> int:
        return self.reserved - self.yielded if self.is_protected else self.secured

    @property
    def committed(self) -> int:
        """Return what no other tenant can be guaranteed: its reservation, or what cannot leave."""
        unbacked = self.usage.resident - max(0, self.usage.spillable - self.usage.spilled)
        return max(self.reserved, unbacked if self.has_gate else self.ledger.charge)

    @property
    def own(self) -> int:
        """Return what it uses of its reservation, or soon will if it goes on growing."""
        wanted = self.usage.demand + self._growth
        return min(self.reserved, wanted) if self.has_gate else self.reserved

    @property
    def ceiling(self) -> int:
        """Return its budget with the largest loan that it could both use and repay."""
        if self.is_suspended or not self.has_gate:
            return self.own
        return max(self.own, min(self.usage.demand, self.reserved + self.usage.repayable))

    @property
    def working(self) -> int:
        return min(self.ceiling, max(self.own, self.usage.working))

    def yieldable(self, now: float) -> int:
        """Return how much of `own` it has host room for, or 0 if it lately failed to repay."""
        if now - self._stuck_at < _DISTRUST_SECONDS:
            return 0
        host_room = self.usage.spillable - self.usage.demand + self.own
        return max(0, min(self.own - self.secured, host_room))

    def slice_demand(self, now: float) -> SliceDemand:
        sizes = self.working, self.ceiling, self.own, self.yieldable(now)
        return SliceDemand(self.place, *sizes, bool(self.usage.active), bool(self.usage.filling))

    def is_busy(self, speeds: Bandwidths, now: float) -> bool:
        if self.is_suspended or self.ledger.is_stuck:
            return False
        grace = speeds.grace_seconds(self.ceiling - self.own)
        return bool(self.usage.active) or now - self.worked_at < grace

    def is_filling(self, now: float) -> bool:
        return bool(self.usage.filling) and now - self._filled_at < STUCK_SECONDS / 2

    def record(self, usage: QuotaUsage, speeds: Bandwidths, now: float) -> None:
        if usage.active and not self.usage.active and not self.is_busy(speeds, now):
            self.place = QueuePlace(now)
        if usage.active or self.usage.active:
            self.worked_at = now
        if usage.demand != self.usage.demand:
            self._growth = max(0, self._growth + usage.demand - self.usage.demand)
            self._grew_at = now
        if usage.resident > self.usage.resident or usage.filling > self.usage.filling:
            self._filled_at = now
        if usage.holding < self.usage.holding:
            self._repaid_at = now
        self.usage, self.heard_at = usage, now
        self.ledger.acknowledge(usage.serial, usage.holding)

    def check_progress(self, now: float) -> None:
        """Decide if it is stuck. Call this before its budget changes, to give a new debt time."""
        if now - self._grew_at > _GROWTH_SECONDS:
            self._growth = 0
        if self.ledger.charge <= self.ledger.budget:
            self._repaid_at = now
        self.ledger.is_stuck = now - min(self.heard_at, self._repaid_at) > STUCK_SECONDS
        if now - self._repaid_at > STUCK_SECONDS:
            self._stuck_at = now

    def grant(self, is_contested: bool, is_link_busy: bool) -> Grant:
        # An unmapping takes 50 ms instead of 1 while any kernel reads zero-copy at full speed.
        spills = self.usage.demand > self.ledger.promised
        gives_way = is_link_busy and spills and not self.usage.filling
        return Grant(
            serial=self.ledger.serial,
            answered=self.usage.asks,
            budget=self.ledger.budget,
            promised=self.ledger.promised,
            guaranteed=self.guaranteed,
            yielded=self.yielded,
            host_limit=self.host_limit,
            held=int(self.is_suspended or self.place.is_waiting or gives_way),
            contested=int(is_contested and self.ceiling > self.own),
        )
