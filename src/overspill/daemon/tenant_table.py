"""One tenant as the daemon keeps it, and as `status` shows it."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Protocol

from overspill.daemon.admission import user_name
from overspill.daemon.devices import Device
from overspill.policy.quotas.lease import UNLIMITED, Usage
from overspill.policy.quotas.tenant import Tenant
from overspill.quota.protocol import Offer, Reply

_SAMPLE_SECONDS, _SAMPLES = 0.5, 7
_THRASHING_SHARE = 0.25  # of its time, spent moving pages


class Caller(Protocol):
    pid: int
    user: int

    def send(self, reply: Reply) -> None: ...

    def is_congested(self) -> bool: ...


@dataclass(slots=True, eq=False)
class Entry:
    tenant: Tenant
    device: Device
    caller: Caller
    pids: list[int]
    user_name: str = ""
    offered: Offer | None = None
    offered_at: float = 0.0
    samples: deque[tuple[float, Usage]] = field(default_factory=lambda: deque(maxlen=_SAMPLES))

    def __post_init__(self) -> None:
        self.user_name = user_name(self.tenant.user)

    def sample(self, now: float) -> None:
        if not self.samples or now - self.samples[-1][0] >= _SAMPLE_SECONDS:
            self.samples.append((now, self.tenant.usage))

    def describe(self, now: float) -> dict[str, Any]:
        tenant, usage = self.tenant, self.tenant.usage
        then, before = self.samples[0] if self.samples else (now, usage)

        def rate(counter: str) -> float:
            growth: int = getattr(usage, counter) - getattr(before, counter)
            return max(0, growth) / max(now - then, _SAMPLE_SECONDS)

        return {
            "name": tenant.name,
            "user": self.user_name,
            "pids": self.pids,
            "device": self.device.hardware.id,
            "state": self._state(now),
            "quota_bytes": tenant.quota,
            "budget_bytes": tenant.grant.budget,
            "resident_bytes": usage.resident,
            "spilled_bytes": usage.spilled,
            "borrowed_bytes": tenant.borrowed,
            "pinned_bytes": usage.pinned,
            "host_limit_bytes": None if tenant.host_limit == UNLIMITED else tenant.host_limit,
            "traffic_bytes": usage.traffic,
            "traffic_bytes_per_second": round(rate("traffic")),
            "stall_seconds": usage.stall_ns / 1e9,
            "stall_share": min(1.0, rate("stall_ns") / 1e9),
            "is_thrashing": rate("moving_ns") / 1e9 > _THRASHING_SHARE and self._keeps_moving(),
        }

    def _keeps_moving(self) -> bool:
        """One long move is no thrashing: more has crossed than the tenant holds."""
        usage = self.tenant.usage
        return usage.traffic - self.samples[0][1].traffic > usage.demand

    def _state(self, now: float) -> str:
        tenant = self.tenant
        if tenant.grant.is_stuck:
            return "stuck"
        if tenant.is_suspended:
            return "suspended"
        if tenant.place.is_waiting and tenant.usage.active:
            return "waiting"
        return "running" if tenant.is_busy(self.device.pool.speeds, now) else "idle"


def describe_device(device: Device) -> dict[str, Any]:
    hardware, pool = device.hardware, device.pool
    return {
        "id": hardware.id,
        "index": hardware.index,
        "name": hardware.name,
        "pool_bytes": pool.size,
        "capacity_bytes": max(0, pool.capacity()),
        "reserved_bytes": pool.reserved,
        "resident_bytes": sum(tenant.usage.resident for tenant in pool.tenants),
        "other_bytes": pool.others,
    }
