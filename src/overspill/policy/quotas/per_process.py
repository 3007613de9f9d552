"""This module sums the usage of a tenant's processes, and splits its grant fairly among them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from overspill.policy.quotas.grants import GrantLedger, fund, raise_fairly
from overspill.policy.quotas.lease import UNLIMITED, Grant, QuotaUsage
from overspill.policy.quotas.tenant import STUCK_SECONDS

_COUNTERS = ("traffic", "stall_ns", "moving_ns")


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
