"""One device's pool: what it can guarantee, and each tenant's terms. It has no clock of its own."""

from collections.abc import Callable
from dataclasses import dataclass

from overspill.policy.quotas.division import POLICIES
from overspill.policy.quotas.grants import fund
from overspill.policy.quotas.lease import UNLIMITED, Terms
from overspill.policy.quotas.tenant import Tenant
from overspill.policy.quotas.time_slices import Speeds

_CARD_PER_HEADROOM = 128  # as the interposer leaves free


@dataclass(frozen=True, slots=True)
class Card:
    total: int
    context: int
    """What is set aside for a tenant that has yet to make its context."""

    @property
    def usable(self) -> int:
        return self.total - self.total // _CARD_PER_HEADROOM


class Pool:
    def __init__(self, size: int, policy: str, speeds: Speeds, card: Card | None = None) -> None:
        self.size = size
        self.speeds = speeds
        self.card = card
        self.tenants: list[Tenant] = []
        self.others = 0
        """What is in use on the card besides tenants' pages: contexts, and other programs."""
        self.booked = 0
        """What is guaranteed to tenants that are yet to come. It is lent meanwhile."""
        self._policy = POLICIES[policy](speeds)
        self._sampled: dict[Tenant, tuple[int, int]] = {}
        self._last_bound = 0

    @property
    def reserved(self) -> int:
        return self.booked + sum(tenant.committed for tenant in self.tenants)

    @property
    def most(self) -> int:
        """What one tenant could be guaranteed on an empty card."""
        return min(self.size, self.card.usable - self.card.context) if self.card else self.size

    def room_if_empty(self) -> int:
        """If every tenant ended. Their contexts' size is a guess."""
        if self.card is None:
            return self.size
        contexts = self.card.context * sum(tenant.has_started for tenant in self.tenants)
        outside = max(0, self.others - contexts)
        return max(0, min(self.size, self.card.usable - self.card.context - outside))

    def capacity(self, newcomers: int = 0) -> int:
        """What tenants' pages may take now. It is negative if not even the contexts fit."""
        if self.card is None:
            return self.size
        unstarted = newcomers + sum(not tenant.has_started for tenant in self.tenants)
        return min(self.size, self.card.usable - self.others - unstarted * self.card.context)

    def room(self, newcomers: int = 0) -> int:
        """What could still be guaranteed."""
        return self.capacity(newcomers) - self.reserved

    def note_used(self, used: int) -> None:
        """Reports lag behind the card, so a sample gives only bounds. A rise must show twice."""
        before = self._sampled
        self._sampled = {t: (t.usage.resident, t.usage.moving_ns) for t in self.tenants}
        least = sum(min(t.usage.resident, before.get(t, (0,))[0]) for t in self.tenants)
        most = sum(resident for resident, _ in before.values())
        for tenant in self.tenants:
            if (then := before.get(tenant, (0,))) != self._sampled[tenant]:
                most += max(0, tenant.grant.charge - then[0])
        risen, self._last_bound = min(self._last_bound, used - most), used - most
        self.others = max(0, min(max(self.others, risen), used - least))

    def decide(
        self, now: float, left_of_cap: Callable[[Tenant], int] = lambda _: UNLIMITED
    ) -> dict[Tenant, Terms]:
        for tenant in self.tenants:
            tenant.judge(now)
            tenant.secured = min(tenant.usage.fixed, tenant.reserved)
            if (more := tenant.usage.fixed - tenant.secured) > 0:
                tenant.secured += max(0, min(more, self.room(), left_of_cap(tenant)))
        capacity = max(0, self.capacity())
        targets = self._policy.divide(self.tenants, capacity, now)
        fund(capacity, {tenant.grant: target for tenant, target in targets.items()})
        contested = sum(tenant.most for tenant in self.tenants) > capacity
        taken = any(tenant.is_filling(now) for tenant in self.tenants)
        guarantee, pledge = self._policy.guarantee, self._policy.pledge
        return {t: t.terms(guarantee(t), pledge(t), contested, taken) for t in self.tenants}
