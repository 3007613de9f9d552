"""This module accounts for one device's pool: what it can guarantee, and each tenant's grant."""

from collections.abc import Callable

from overspill.policy.quotas.division import POLICIES
from overspill.policy.quotas.grants import fund
from overspill.policy.quotas.lease import UNLIMITED, Grant
from overspill.policy.quotas.tenant import Tenant
from overspill.policy.quotas.time_slices import Bandwidths

_CARD_PER_HEADROOM = 128  # The interposer leaves as much free for the driver.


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

    def decide(
        self, now: float, left_of_cap: Callable[[int], int] = lambda _: UNLIMITED
    ) -> dict[Tenant, Grant]:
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
