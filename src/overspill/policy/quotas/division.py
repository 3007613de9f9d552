"""This module holds the three policies that divide a pool: `lend`, `strict` and `lru`."""

from collections.abc import Callable, Sequence
from typing import Protocol

from overspill.policy.quotas.grants import raise_fairly
from overspill.policy.quotas.tenant import Tenant
from overspill.policy.quotas.time_slices import Bandwidths, SliceDemand, TimeSlicer

Targets = dict[Tenant, int]

_LRU_ROUND_SECONDS = 0.25


class SharingPolicy(Protocol):
    def divide(self, tenants: Sequence[Tenant], capacity: int, now: float) -> Targets:
        """Return the budget to aim at for each tenant, in the order in which to fund them."""


class StrictPolicy:
    """Each tenant has its quota and no more, so it evicts only its own pages."""

    def divide(self, tenants: Sequence[Tenant], capacity: int, now: float) -> Targets:
        return {tenant: tenant.reserved for tenant in tenants}


class GlobalLruPolicy:
    """The tenant that missed last takes from the others, as under a pager that sees only faults."""

    _round_began = -_LRU_ROUND_SECONDS

    def divide(self, tenants: Sequence[Tenant], capacity: int, now: float) -> Targets:
        missing = [t for t in tenants if t.usage.active and t.ledger.budget < t.ceiling]
        if missing and now - self._round_began >= _LRU_ROUND_SECONDS:
            self._round_began = now
            min(missing, key=lambda tenant: tenant.missed_at).missed_at = now
        for tenant in tenants:
            tenant.is_protected = not tenant.has_gate
        order = sorted(tenants, key=lambda tenant: -tenant.missed_at)
        targets = {tenant: tenant.guaranteed for tenant in order}
        _raise_in_order(targets, capacity, {tenant: tenant.ceiling for tenant in order})
        return targets


class LendPolicy:
    """Each tenant has what it uses of its quota. The rest is lent, to busy tenants first."""

    def __init__(self, speeds: Bandwidths) -> None:
        self._speeds, self._slicer = speeds, TimeSlicer(speeds)

    def divide(self, tenants: Sequence[Tenant], capacity: int, now: float) -> Targets:
        # A tenant that lacks some of its own quota is funded first.
        tenants = sorted(tenants, key=lambda tenant: tenant.ledger.charge >= tenant.own)
        busy = [tenant for tenant in tenants if tenant.is_busy(self._speeds, now)]
        kept_by_stuck = {t: max(0, t.ledger.charge - t.own) for t in tenants if t.ledger.is_stuck}
        spare = capacity - sum(tenant.own for tenant in tenants) - sum(kept_by_stuck.values())
        waiting = self._schedule_slices(tenants, busy, max(0, spare), now)
        running = [tenant for tenant in busy if not tenant.place.is_waiting]
        runnable = [tenant for tenant in waiting if tenant.usage.active]
        # Idle tenants keep a stable order, or one that is half evicted would be offered room.
        idle = sorted(set(tenants) - {*running, *runnable}, key=lambda t: (-t.worked_at, t.name))

        def lend(kept: Targets) -> Targets:
            targets = {t: t.own - t.yielded + kept.get(t, 0) for t in tenants}
            _raise_evenly(targets, capacity, {t: _working_set(t) for t in running})
            for group in (running, runnable, idle):
                resident = {t: min(t.ceiling, t.usage.resident) for t in group}
                _raise_in_order(targets, capacity, resident)
                raise_rest = _raise_evenly if group is running else _raise_in_order
                raise_rest(targets, capacity, {t: t.ceiling for t in group})
            _raise_in_order(targets, capacity, {t: t.reserved for t in tenants})
            return targets

        # A stuck tenant is asked to return its loan as usual, but the others do not count on it.
        targets = lend({})
        if kept_by_stuck:
            asked = {t: min(targets[t], t.own + kept) for t, kept in kept_by_stuck.items()}
            targets = lend(kept_by_stuck) | asked
        return targets

    def _schedule_slices(
        self, tenants: Sequence[Tenant], busy: Sequence[Tenant], spare: int, now: float
    ) -> list[Tenant]:
        """Set what each tenant yields, and return those that wait for a time slice, in order."""
        borrowers = {tenant.place: tenant for tenant in busy if _working_set(tenant) > tenant.own}
        # A tenant that falls idle during time slicing goes on yielding, as if it waited.
        yields = {
            tenant: min(tenant.yielded, tenant.yieldable(now))
            for tenant in set(tenants).difference(busy)
            if borrowers and tenant.usage.demand > tenant.reserved and not tenant.ledger.is_stuck
        }
        demands = {place: _slice_demand(tenant, now) for place, tenant in borrowers.items()}
        queue = self._slicer.decide(demands, spare + sum(yields.values()), now)
        for tenant in tenants:
            tenant.place.is_waiting &= tenant.place in borrowers
            tenant.yielded = queue.get(tenant.place, yields.get(tenant, 0))
        return [borrowers[place] for place in queue if place.is_waiting]


POLICIES: dict[str, Callable[[Bandwidths], SharingPolicy]] = {
    "lend": LendPolicy,
    "strict": lambda _: StrictPolicy(),
    "lru": lambda _: GlobalLruPolicy(),
}


def _working_set(tenant: Tenant) -> int:
    return min(tenant.ceiling, max(tenant.own, tenant.usage.working))


def _slice_demand(tenant: Tenant, now: float) -> SliceDemand:
    sizes = _working_set(tenant), tenant.ceiling, tenant.own, tenant.yieldable(now)
    return SliceDemand(*sizes, bool(tenant.usage.active), bool(tenant.usage.filling))


def _raise_evenly(targets: Targets, capacity: int, goals: Targets) -> None:
    shares, left = [targets[tenant] for tenant in goals], capacity - sum(targets.values())
    targets.update(zip(goals, raise_fairly(shares, list(goals.values()), left), strict=True))


def _raise_in_order(targets: Targets, capacity: int, goals: Targets) -> None:
    left = capacity - sum(targets.values())
    for tenant, goal in goals.items():
        share = max(0, min(left, goal - targets[tenant]))
        targets[tenant] += share
        left -= share
