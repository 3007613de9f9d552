"""The three ways to divide a pool. Each gives the budgets to aim at, the most deserved first."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

from overspill.policy.quotas.grants import fair_shares
from overspill.policy.quotas.tenant import Tenant
from overspill.policy.quotas.time_slices import Need, Speeds, Turns

Targets = dict[Tenant, int]

_LRU_ROUND = 0.25  # seconds


class Policy(ABC):
    def __init__(self, speeds: Speeds) -> None:
        self._speeds = speeds

    @abstractmethod
    def divide(self, tenants: Sequence[Tenant], capacity: int, now: float) -> Targets: ...

    def guarantee(self, tenant: Tenant) -> int:
        return tenant.reserved - self.pledge(tenant)

    def pledge(self, tenant: Tenant) -> int:
        return 0


class Strict(Policy):
    """Each has its quota and no more, so it evicts only its own pages."""

    def divide(self, tenants: Sequence[Tenant], capacity: int, now: float) -> Targets:
        return {tenant: tenant.reserved for tenant in tenants}


class Lru(Policy):
    """One order for all, as under a pager that learns of use from faults alone.

    Whoever last touched memory that it lacked is first, and takes what it wants from the last.
    """

    _round_began = -_LRU_ROUND

    def guarantee(self, tenant: Tenant) -> int:
        return tenant.secured if tenant.has_gate else tenant.reserved

    def divide(self, tenants: Sequence[Tenant], capacity: int, now: float) -> Targets:
        missing = [t for t in tenants if t.usage.active and t.grant.budget < t.most]
        if missing and now - self._round_began >= _LRU_ROUND:
            self._round_began = now
            min(missing, key=lambda tenant: tenant.missed_at).missed_at = now
        order = sorted(tenants, key=lambda tenant: -tenant.missed_at)
        division = _Division(capacity, {tenant: self.guarantee(tenant) for tenant in order})
        division.in_order(order, lambda tenant: tenant.most)
        return division.targets


class Lend(Policy):
    """Each has what it uses of its quota. The rest of the pool is lent, to the busy first."""

    def __init__(self, speeds: Speeds) -> None:
        super().__init__(speeds)
        self._turns = Turns(speeds)
        self._pledges: Targets = {}

    def pledge(self, tenant: Tenant) -> int:
        return self._pledges.get(tenant, 0)

    def divide(self, tenants: Sequence[Tenant], capacity: int, now: float) -> Targets:
        # Who lacks some of its own is funded first.
        tenants = sorted(tenants, key=lambda tenant: tenant.grant.charge >= tenant.own)
        busy = [tenant for tenant in tenants if tenant.is_busy(self._speeds, now)]
        kept_by_stuck = {t: max(0, t.grant.charge - t.own) for t in tenants if t.grant.is_stuck}
        spare = capacity - sum(tenant.own for tenant in tenants) - sum(kept_by_stuck.values())
        waiting = self._take_turns(tenants, busy, max(0, spare), now)
        running = [tenant for tenant in busy if not tenant.place.is_waiting]
        # Those without work keep one order, or who is leaving in mid-move would be offered room.
        eager = [tenant for tenant in waiting if tenant.usage.active]
        quiet = sorted(set(tenants) - {*running, *eager}, key=lambda t: (-t.worked_at, t.name))

        def lend(kept: Targets) -> Targets:
            least = {t: t.own - self.pledge(t) + kept.get(t, 0) for t in tenants}
            division = _Division(capacity, least)
            division.evenly(running, _working)
            division.in_order(running, _resident)
            division.evenly(running, lambda tenant: tenant.most)
            for group in (eager, quiet):
                division.in_order(group, _resident)
                division.in_order(group, lambda tenant: tenant.most)
            division.in_order(tenants, lambda tenant: tenant.reserved)
            return division.targets

        # The stuck are asked for what they would be anyway, and the others plan without it.
        targets = lend({})
        if kept_by_stuck:
            asked = {t: min(targets[t], t.own + kept) for t, kept in kept_by_stuck.items()}
            targets = lend(kept_by_stuck) | asked
        return targets

    def _take_turns(
        self, tenants: Sequence[Tenant], busy: Sequence[Tenant], spare: int, now: float
    ) -> list[Tenant]:
        """Return those who wait, the next first."""
        needy = {tenant.place: tenant for tenant in busy if _working(tenant) > tenant.own}
        for tenant in tenants:
            tenant.place.is_waiting &= tenant.place in needy
        needs = {place: _need(tenant, now) for place, tenant in needy.items()}
        # Who falls idle while it takes turns goes on pledging, as if it waited.
        resting = {
            tenant: min(self._pledges[tenant], tenant.pledgeable(now))
            for tenant in set(tenants).difference(busy).intersection(self._pledges)
            if needy and tenant.usage.demand > tenant.reserved and not tenant.grant.is_stuck
        }
        queue = self._turns.decide(needs, spare + sum(resting.values()), now)
        self._pledges = resting | {needy[place]: pledge for place, pledge in queue.items()}
        return [needy[place] for place in queue if place.is_waiting]


POLICIES: dict[str, type[Policy]] = {"lend": Lend, "strict": Strict, "lru": Lru}


def _working(tenant: Tenant) -> int:
    return min(tenant.most, max(tenant.own, tenant.usage.working))


def _need(tenant: Tenant, now: float) -> Need:
    sizes = _working(tenant), tenant.most, tenant.own, tenant.pledgeable(now)
    return Need(*sizes, is_active=bool(tenant.usage.active), is_filling=bool(tenant.usage.filling))


def _resident(tenant: Tenant) -> int:
    return min(tenant.most, tenant.usage.resident)


class _Division:
    """Raising targets toward goals, for as long as the pool lasts."""

    def __init__(self, capacity: int, least: Targets) -> None:
        self.targets = least
        self._left = max(0, capacity - sum(least.values()))

    def evenly(self, tenants: Sequence[Tenant], goal: Callable[[Tenant], int]) -> None:
        wishes = [max(0, goal(tenant) - self.targets[tenant]) for tenant in tenants]
        for tenant, share in zip(tenants, fair_shares(self._left, wishes), strict=True):
            self.targets[tenant] += share
            self._left -= share

    def in_order(self, tenants: Iterable[Tenant], goal: Callable[[Tenant], int]) -> None:
        for tenant in tenants:
            share = min(self._left, max(0, goal(tenant) - self.targets[tenant]))
            self.targets[tenant] += share
            self._left -= share
