"""`suspend`, `resume` and `resize`."""

from __future__ import annotations

from overspill._base.errors import NoRoomError
from overspill._base.sizes import format_size
from overspill.daemon.admission import Admission, RefusedError
from overspill.daemon.tenant_table import Entry
from overspill.quota.protocol import Done, Error, Queued

_PATIENCE = 12.0  # longer than a tenant waits for its work to drain
_PROGRESS_SECONDS = 1.0


class Suspension:
    """Making one begins it."""

    def __init__(self, entry: Entry, now: float) -> None:
        _require_host_room(entry, entry.tenant.secured, "be suspended")
        entry.tenant.is_suspended = True
        self._entry = entry
        self._unstuck_at = self._told_at = now

    def news(self, now: float) -> Done | Error | Queued | None:
        tenant = self._entry.tenant
        name, resident = repr(tenant.name), format_size(tenant.usage.resident)
        if tenant not in self._entry.device.pool.tenants or not tenant.is_suspended:
            return Error("refused", f"{name} ended, or was resumed, before it was emptied.")
        if tenant.grant.charge <= tenant.secured:
            kept = f" It keeps {resident} that cannot spill." if tenant.usage.resident else ""
            return Done(f"{name} is suspended.{kept}")
        if not tenant.has_gate:
            return Done(f"{name} has no gate. It stops, and gives up {resident}, at its next call.")
        if not tenant.grant.is_stuck:
            self._unstuck_at = now
        if now - self._unstuck_at > _PATIENCE:
            return Error(
                "refused",
                f"{name} is held, but still has {resident} resident. It may be stopped, or be in a "
                "kernel that does not end. It empties as soon as it can, unless you resume it.",
            )
        if now - self._told_at < _PROGRESS_SECONDS:
            return None
        self._told_at = now
        return Queued(f"{resident} to go")


def resume(entry: Entry, admission: Admission) -> Done:
    tenant = entry.tenant
    if not tenant.is_suspended:
        return Done(f"{tenant.name!r} was not suspended.")
    try:
        admission.require(entry.device, tenant.user, tenant.quota, tenant)
    except RefusedError as refusal:
        remedy = f"{tenant.name!r} stays suspended. Try again later, or resize it first."
        raise NoRoomError(f"{refusal.cause} {remedy}") from None
    tenant.is_suspended = False
    return Done(f"{tenant.name!r} is resumed.")


def resize(entry: Entry, size: str, admission: Admission) -> Done:
    tenant, quota = entry.tenant, admission.quota_on(entry.device, size)
    if tenant.is_suspended:
        admission.require_possible(entry.device, tenant.user, quota)
    else:
        admission.require(entry.device, tenant.user, quota, tenant)
    if quota < tenant.quota:
        _require_host_room(entry, quota, f"shrink to {format_size(quota)}")
    before, tenant.quota = tenant.quota, quota
    when = "" if tenant.has_gate else " It has no gate, so that applies from its next call."
    return Done(f"{tenant.name!r} has {format_size(quota)}, and had {format_size(before)}.{when}")


def _require_host_room(entry: Entry, kept: int, purpose: str) -> None:
    tenant, most = entry.tenant, entry.tenant.usage.spillable
    if (spilled := tenant.usage.spilled + tenant.usage.resident - kept) > most:
        raise NoRoomError(
            f"{tenant.name!r} cannot {purpose}: {format_size(spilled)} of it would have to be in "
            f"host RAM, where its limit and the machine leave {format_size(most)}. Free some RAM, "
            "or start it with a higher --host-limit."
        )
