"""This module moves budget between holders so that no two ever have the same memory.

A pool does that among its tenants, and a ProcessGroup among one tenant's processes. A lower budget
is only a request. The memory is free once its holder reports having released it.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from overspill.policy.quotas.lease import UNLIMITED, Grant, QuotaUsage

STUCK_SECONDS = 1.0  # A holder is stuck once it is silent, or repays nothing, for this long.
_COUNTERS = ("traffic", "stall_ns", "moving_ns")


class GrantLedger:
    """A GrantLedger tracks the budgets sent to one holder, and which it has acknowledged."""

    def __init__(self, holding: int = 0) -> None:
        self.budget = self.promised = self._holding = holding
        self.serial = 0
        self.is_stuck = False  # Nobody is promised memory that a stuck holder owes.
        self._in_flight: deque[tuple[int, int]] = deque()  # These are (serial, falling budget).

    @property
    def charge(self) -> int:
        """Return the most that the holder can have resident, whatever messages are in flight."""
        return max(self._holding, self.budget, self._in_flight[0][1] if self._in_flight else 0)

    def acknowledge(self, serial: int, holding: int) -> None:
        self._holding = holding
        while self._in_flight and self._in_flight[0][0] <= serial:
            self._in_flight.popleft()

    def set_budget(self, budget: int) -> None:
        if budget == self.budget:
            return
        self.serial += 1
        self.budget = budget
        while self._in_flight and self._in_flight[-1][1] <= budget:
            self._in_flight.pop()
        self._in_flight.append((self.serial, budget))


def fund(capacity: int, targets: Mapping[GrantLedger, int]) -> None:
    """Move each budget as near to its target as is safe now, in the order of `targets`."""
    free = capacity - sum(ledger.charge for ledger in targets)
    owed = sum(max(0, each.charge - goal) for each, goal in targets.items() if not each.is_stuck)
    for ledger, target in targets.items():
        charge = ledger.charge
        lacking = max(0, target - charge)
        now, soon = min(lacking, max(0, free)), min(lacking, max(0, free + owed))
        free, owed = free - now, owed - (soon - now)
        ledger.set_budget(min(target, charge + now))
        ledger.promised = min(target, charge + soon)


def fair_shares(room: int, demands: Sequence[int]) -> list[int]:
    """Return max-min fair shares: equal ones, where what a small demand leaves goes to the rest."""
    shares, left = [0] * len(demands), max(0, room)
    for done, index in enumerate(sorted(range(len(demands)), key=demands.__getitem__)):
        shares[index] = min(demands[index], left // (len(demands) - done))
        left -= shares[index]
    return shares


def raise_fairly(shares: Sequence[int], goals: Sequence[int], room: int) -> list[int]:
    """Return `shares`, raised toward `goals` by max-min fair parts of `room`."""
    demands = [max(0, goal - share) for goal, share in zip(goals, shares, strict=True)]
    return [share + more for share, more in zip(shares, fair_shares(room, demands), strict=True)]


@dataclass(slots=True, eq=False)
class GroupMember:
    pid: int = 0
    heard_at: float = 0.0
    usage: QuotaUsage = field(default_factory=QuotaUsage)
    ledger: GrantLedger = field(default_factory=GrantLedger)
    sent: Grant | None = None
    answered: int = 0
    awaited_ask: int = 0  # This ask of the tenant stands for the process's latest one.


class ProcessGroup:
    """A ProcessGroup sums the usage of a tenant's processes, and splits its grant fairly."""

    def __init__(self) -> None:
        self.members: list[GroupMember] = []
        self.grant = Grant()
        self.asks = 0
        self._exited = QuotaUsage()  # This keeps the counters of processes that have exited.

    def record(self, member: GroupMember, usage: QuotaUsage, now: float) -> None:
        """Record a report. A process joins with its first, so that no grant ignores its memory."""
        if member not in self.members:
            self.members.append(member)
        if usage.asks != member.usage.asks:
            member.awaited_ask = self.asks = self.asks + 1
        member.usage, member.heard_at = usage, now
        member.ledger.acknowledge(usage.serial, usage.holding)

    def discard(self, member: GroupMember) -> None:
        self.members = [other for other in self.members if other is not member]
        counts = {n: getattr(self._exited, n) + getattr(member.usage, n) for n in _COUNTERS}
        self._exited = QuotaUsage(**counts)

    def usage(self) -> QuotaUsage:
        usages = (self._exited, *(member.usage for member in self.members))
        total = QuotaUsage(*map(sum, zip(*usages, strict=True)))
        # Each process can spill into its own host pages. The room for more is common to all.
        own = [max(usage.spilled, min(usage.pinned, usage.spillable)) for usage in usages]
        common = max(usage.spillable - pages for usage, pages in zip(usages, own, strict=True))
        return total._replace(
            serial=self.grant.serial,
            asks=self.asks,
            active=min(1, total.active),
            filling=min(1, total.filling),
            spillable=sum(own) + common,
            holding=max(self.grant.budget, sum(member.ledger.charge for member in self.members)),
        )

    def split(self, now: float) -> dict[GroupMember, Grant]:
        members, grant = self.members, self.grant
        for member in members:
            member.ledger.is_stuck = now - member.heard_at > STUCK_SECONDS
            if grant.answered >= member.awaited_ask:
                member.answered = member.usage.asks
        targets = _shares(members, grant.promised)
        fund(grant.budget, {m.ledger: target for m, target in zip(members, targets, strict=True)})
        pinned = sum(member.usage.pinned for member in members)
        guarantees = _shares(members, grant.guaranteed)
        quotas = _shares(members, grant.guaranteed + grant.yielded) if grant.yielded else guarantees
        grants = {}
        for member, target, least, quota in zip(members, targets, guarantees, quotas, strict=True):
            by_others = min(UNLIMITED, pinned - member.usage.pinned)
            grants[member] = grant._replace(
                serial=member.ledger.serial,
                answered=member.answered,
                budget=member.ledger.budget,
                promised=min(target, member.ledger.promised + grant.promised - grant.budget),
                guaranteed=least,
                yielded=max(0, quota - least),
                host_limit=max(0, grant.host_limit - by_others),
                pinned_by_others=by_others,
            )
        return grants


def _shares(members: Sequence[GroupMember], room: int) -> list[int]:
    """Give `room` to what cannot spill, then to working sets, then to demand, then evenly."""
    shares = [0] * len(members)
    goals = [(m.usage.fixed, m.usage.working, m.usage.demand, room) for m in members]
    for stage in zip(*goals, strict=True):
        shares = raise_fairly(shares, stage, room - sum(shares))
    return shares
