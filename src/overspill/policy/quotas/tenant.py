"""What is known of one tenant of a pool, and what follows from that."""

from dataclasses import dataclass, field

from overspill.policy.quotas.grants import Grant
from overspill.policy.quotas.lease import UNLIMITED, Terms, Usage
from overspill.policy.quotas.time_slices import Place, Speeds

PATIENCE = 1.0
"""Seconds of silence, or of owing memory and returning none, until it counts as stuck."""
_END_OF_GROWTH = 0.25
_DISTRUST = 5.0


@dataclass(slots=True, eq=False)
class Tenant:
    name: str
    user: int
    quota: int
    has_gate: bool
    """Whether its pages can be moved at any moment."""
    heard_at: float
    host_limit: int = UNLIMITED
    is_suspended: bool = False
    has_started: bool = False
    """Whether a process of it has a context."""
    usage: Usage = field(default_factory=Usage)
    grant: Grant = field(default_factory=Grant)
    secured: int = 0
    """As much of what it cannot spill as has been guaranteed."""
    worked_at: float = -1e9
    missed_at: float = -1e9
    """When it last touched memory that it lacked. Only `lru` keeps this."""
    place: Place = field(default_factory=lambda: Place(0.0))
    _paid_at: float = 0.0
    _stuck_at: float = -1e9
    _filled_at: float = 0.0
    _grew_at: float = 0.0
    _growth: int = 0

    @property
    def reserved(self) -> int:
        """What it is guaranteed."""
        return max(self.secured, 0 if self.is_suspended else self.quota)

    @property
    def committed(self) -> int:
        """What no other tenant can be guaranteed: that, or what it has and cannot give up now."""
        usage = self.usage
        unbacked = usage.resident - max(0, usage.spillable - usage.spilled)
        return max(self.reserved, unbacked if self.has_gate else self.grant.charge)

    def pledgeable(self, now: float) -> int:
        """How much of its own it has host room for, unless it has lately failed to pay."""
        if now - self._stuck_at < _DISTRUST:
            return 0
        return max(
            0, min(self.own - self.secured, self.usage.spillable - self.usage.demand + self.own)
        )

    @property
    def own(self) -> int:
        """What it uses of its guarantee, or soon will if it goes on growing. The rest is idle."""
        if not self.has_gate:
            return self.reserved
        return min(self.reserved, self.usage.demand + self._growth)

    @property
    def most(self) -> int:
        """With every loan that it could use, and repay."""
        if self.is_suspended or not self.has_gate:
            return self.own
        return max(self.own, min(self.usage.demand, self.reserved + self.usage.repayable))

    @property
    def borrowed(self) -> int:
        return max(0, self.usage.resident - max(self.quota, self.secured))

    def is_busy(self, speeds: Speeds, now: float) -> bool:
        if self.is_suspended or self.grant.is_stuck:
            return False
        grace = speeds.grace_seconds(self.most - self.own)
        return bool(self.usage.active) or now - self.worked_at < grace

    def is_filling(self, now: float) -> bool:
        return bool(self.usage.filling) and now - self._filled_at < PATIENCE / 2

    def hear(self, usage: Usage, speeds: Speeds, now: float, *, is_silent: bool = False) -> None:
        """`is_silent` is about one of its processes."""
        if usage.active and not self.usage.active and not self.is_busy(speeds, now):
            self.place = Place(now)
        if usage.active or self.usage.active:
            self.worked_at = now
        if usage.demand != self.usage.demand:
            self._growth = max(0, self._growth + usage.demand - self.usage.demand)
            self._grew_at = now
        if usage.resident > self.usage.resident or usage.filling > self.usage.filling:
            self._filled_at = now
        if usage.holding < self.usage.holding:
            self._paid_at = now
        self.usage = usage
        self.heard_at = min(self.heard_at, now - 2 * PATIENCE) if is_silent else now
        self.grant.hear(usage.serial, usage.holding)

    def judge(self, now: float) -> None:
        """Call it before the budget changes, so that a new debt has its full time."""
        if now - self._grew_at > _END_OF_GROWTH:
            self._growth = 0
        if self.grant.charge <= self.grant.budget:
            self._paid_at = now
        self.grant.is_stuck = now - min(self.heard_at, self._paid_at) > PATIENCE
        if now - self._paid_at > PATIENCE:
            self._stuck_at = now

    def terms(self, guaranteed: int, pledged: int, contested: bool, link_is_taken: bool) -> Terms:
        """An unmapping takes 50 ms, and not 1, while any kernel reads in place at full speed."""
        grant, spills = self.grant, self.usage.demand > self.grant.promised
        gives_way = link_is_taken and spills and not self.usage.filling
        held = self.is_suspended or self.place.is_waiting or gives_way
        return Terms(
            serial=grant.serial,
            answered=self.usage.asks,
            budget=grant.budget,
            promised=grant.promised,
            guaranteed=guaranteed,
            pledged=pledged,
            host_limit=self.host_limit,
            held=int(held),
            contested=int(contested and self.most > self.own),
        )
