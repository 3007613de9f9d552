"""This module divides one device's pool among its tenants, by `lend`, `strict` or `lru`.

A policy's `divide` returns the budget to aim at for each tenant, in the order to fund them in.
"""

from collections.abc import Callable, Sequence

from overspill.policy.quotas.grants import fund, raise_fairly
from overspill.policy.quotas.lease import UNLIMITED, Grant
from overspill.policy.quotas.tenant import Tenant
from overspill.policy.quotas.time_slices import Bandwidths, TimeSlicer

Tenants = Sequence[Tenant]
Targets = dict[Tenant, int]

_CARD_PER_HEADROOM = 128  # The interposer leaves as much free for the driver.
_LRU_ROUND_SECONDS = 0.25


class QuotaPool:
    """A QuotaPool is `size` bytes of a card of `card` bytes. The CPU has no card to limit it.

    `context` bytes of the card are set aside for each tenant that has yet to start CUDA.
    """

    def __init__(
        self, size: int, policy: str, speeds: Bandwidths, card: int = UNLIMITED, context: int = 0
    ) -> None:
        self.size, self.speeds, self.card, self.context = size, speeds, card, context
        self.usable = card - card // _CARD_PER_HEADROOM
        self.largest_quota = min(size, self.usable - context)
        self.tenants: list[Tenant] = []
        self.others = 0  # Contexts and other programs use this much of the card.
        self.booked = 0  # This much is guaranteed to future tenants, and is lent meanwhile.
        self._policy = POLICIES[policy](speeds)
        self._sampled: dict[Tenant, tuple[int, int]] = {}
        self._last_bound = 0

    @property
    def reserved(self) -> int:
        return self.booked + sum(tenant.committed for tenant in self.tenants)

    def room_if_empty(self) -> int:
        """Return the room if every tenant ended. The size of their contexts is an estimate."""
        contexts = self.context * sum(tenant.has_started for tenant in self.tenants)
        outside = max(0, self.others - contexts)
        return max(0, min(self.size, self.usable - self.context - outside))

    def capacity(self, newcomers: int = 0) -> int:
        """Return what tenants' pages may take now. It is negative if the contexts do not fit."""
        unstarted = newcomers + sum(not tenant.has_started for tenant in self.tenants)
        return min(self.size, self.usable - self.others - unstarted * self.context)

    def room(self, newcomers: int = 0) -> int:
        """Return what could still be guaranteed."""
        return self.capacity(newcomers) - self.reserved

    def record_used(self, used: int) -> None:
        """Update `others` from a sample of the card's memory in use.

        Tenants' reports lag behind the card, so a sample gives only bounds. A rise must show twice.
        """
        before = self._sampled
        self._sampled = {t: (t.usage.resident, t.usage.moving_ns) for t in self.tenants}
        least = sum(min(t.usage.resident, before.get(t, (0,))[0]) for t in self.tenants)
        most = sum(resident for resident, _ in before.values())
        for tenant in self.tenants:
            if (then := before.get(tenant, (0,))) != self._sampled[tenant]:
                most += max(0, tenant.ledger.charge - then[0])
        risen, self._last_bound = min(self._last_bound, used - most), used - most
        self.others = max(0, min(max(self.others, risen), used - least))

    def decide(self, now: float, left_of_cap: Callable[[int], int]) -> dict[Tenant, Grant]:
        """Return each tenant's grant. `left_of_cap` says how much more a user may be guaranteed."""
        for tenant in self.tenants:
            tenant.check_progress(now)
            tenant.secured = min(tenant.usage.fixed, tenant.reserved)
            if (more := tenant.usage.fixed - tenant.secured) > 0:
                tenant.secured += max(0, min(more, self.room(), left_of_cap(tenant.user)))
        capacity = max(0, self.capacity())
        targets = self._policy.divide(self.tenants, capacity, now)
        fund(capacity, {tenant.ledger: target for tenant, target in targets.items()})
        is_contested = sum(tenant.ceiling for tenant in self.tenants) > capacity
        is_link_busy = any(tenant.is_filling(now) for tenant in self.tenants)
        return {tenant: tenant.grant(is_contested, is_link_busy) for tenant in self.tenants}


class StrictPolicy:
    """Each tenant has its quota and no more, so it evicts only its own pages."""

    def divide(self, tenants: Tenants, capacity: int, now: float) -> Targets:
        return {tenant: tenant.reserved for tenant in tenants}


class GlobalLruPolicy:
    """The tenant that missed last takes from the others, as under a pager that sees only faults."""

    _round_began = -_LRU_ROUND_SECONDS

    def divide(self, tenants: Tenants, capacity: int, now: float) -> Targets:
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

    def divide(self, tenants: Tenants, capacity: int, now: float) -> Targets:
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
            _raise_evenly(targets, capacity, {t: t.working for t in running})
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

    def _schedule_slices(self, tenants: Tenants, busy: Tenants, spare: int, now: float) -> Tenants:
        """Set what each tenant yields, and return those that wait for a time slice, in order."""
        borrowers = {tenant.place: tenant for tenant in busy if tenant.working > tenant.own}
        # A tenant that falls idle during time slicing goes on yielding, as if it waited.
        yields = {
            tenant: min(tenant.yielded, tenant.yieldable(now))
            for tenant in set(tenants).difference(busy)
            if borrowers and tenant.usage.demand > tenant.reserved and not tenant.ledger.is_stuck
        }
        demands = [tenant.slice_demand(now) for tenant in borrowers.values()]
        queue = self._slicer.decide(demands, spare + sum(yields.values()), now)
        for tenant in tenants:
            tenant.place.is_waiting &= tenant.place in borrowers
            tenant.yielded = queue.get(tenant.place, yields.get(tenant, 0))
        return [borrowers[place] for place in queue if place.is_waiting]


POLICIES: dict[str, Callable[[Bandwidths], LendPolicy | StrictPolicy | GlobalLruPolicy]] = {
    "lend": LendPolicy,
    "strict": lambda _: StrictPolicy(),
    "lru": lambda _: GlobalLruPolicy(),
}


def _raise_evenly(targets: Targets, capacity: int, goals: Targets) -> None:
    shares, left = [targets[tenant] for tenant in goals], capacity - sum(targets.values())
    targets.update(zip(goals, raise_fairly(shares, list(goals.values()), left), strict=True))


def _raise_in_order(targets: Targets, capacity: int, goals: Targets) -> None:
    left = capacity - sum(targets.values())
    for tenant, goal in goals.items():
        share = max(0, min(left, goal - targets[tenant]))
        targets[tenant] += share
        left -= share
