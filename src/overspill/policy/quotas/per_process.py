"""Dividing one tenant's terms among its processes, which are equals."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from overspill.policy.quotas.grants import Grant, fair_shares, fund
from overspill.policy.quotas.lease import UNLIMITED, Terms, Usage
from overspill.policy.quotas.tenant import PATIENCE

_COUNTERS = ("traffic", "stall_ns", "moving_ns")


@dataclass(slots=True, eq=False)
class Member:
    heard_at: float
    usage: Usage = field(default_factory=Usage)
    grant: Grant = field(default_factory=Grant)
    answered: int = 0
    awaits: int = 0
    """The tenant's ask that stands for its own latest one."""


class Household:
    def __init__(self) -> None:
        self.members: list[Member] = []
        self.terms = Terms()
        self.asks = 0
        self._departed = Usage()

    def hear(self, member: Member, usage: Usage, now: float) -> None:
        if usage.asks != member.usage.asks:
            member.awaits = self.asks = self.asks + 1
        member.usage, member.heard_at = usage, now
        member.grant.hear(usage.serial, usage.holding)

    def remove(self, member: Member) -> None:
        self.members.remove(member)
        counts = {n: getattr(self._departed, n) + getattr(member.usage, n) for n in _COUNTERS}
        self._departed = Usage(**counts)

    def usage(self) -> Usage:
        usages = (self._departed, *(member.usage for member in self.members))
        total = Usage(*map(sum, zip(*usages, strict=True)))
        charges = sum(member.grant.charge for member in self.members)
        return total._replace(
            serial=self.terms.serial,
            asks=self.asks,
            active=min(1, total.active),
            filling=min(1, total.filling),
            spillable=sum(map(_provided, usages)) + max(u.spillable - _provided(u) for u in usages),
            holding=max(self.terms.budget, charges),
        )

    def divide(self, now: float) -> dict[Member, Terms]:
        members, terms = self.members, self.terms
        for member in members:
            member.grant.is_stuck = now - member.heard_at > PATIENCE
            if terms.answered >= member.awaits:
                member.answered = member.usage.asks
        targets = dict(
            zip((m.grant for m in members), _shares(members, terms.promised), strict=True)
        )
        fund(terms.budget, targets)
        coming, pinned = terms.promised - terms.budget, sum(m.usage.pinned for m in members)
        guarantees = _shares(members, terms.guaranteed)
        quotas = _shares(members, terms.guaranteed + terms.pledged) if terms.pledged else guarantees
        result = {}
        for member, guaranteed, quota in zip(members, guarantees, quotas, strict=True):
            grant, by_others = member.grant, min(UNLIMITED, pinned - member.usage.pinned)
            result[member] = terms._replace(
                serial=grant.serial,
                answered=member.answered,
                budget=grant.budget,
                promised=min(targets[grant], grant.promised + coming),
                guaranteed=guaranteed,
                pledged=max(0, quota - guaranteed),
                host_limit=max(0, terms.host_limit - by_others),
                pinned_by_others=by_others,
            )
        return result


def _provided(usage: Usage) -> int:
    """What a process can spill into its own host pages. The room for more is common to all."""
    return max(usage.spilled, min(usage.pinned, usage.spillable))


def _shares(members: Sequence[Member], room: int) -> list[int]:
    """What cannot spill comes first, then working sets, then the rest. Spare room is split."""
    shares = [0] * len(members)
    goals = [(m.usage.fixed, m.usage.working, m.usage.demand, room) for m in members]
    for stage in zip(*goals, strict=True):
        wishes = [max(0, goal - share) for goal, share in zip(stage, shares, strict=True)]
        more = fair_shares(room - sum(shares), wishes)
        shares = [share + extra for share, extra in zip(shares, more, strict=True)]
    return shares
