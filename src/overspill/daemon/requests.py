"""This module answers requests, and sends each tenant its grant. It has no socket and no clock."""

import difflib
import itertools
import logging
import math
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

from overspill._base.errors import ArgumentError, NoRoomError, OverspillError
from overspill._base.ram import read_ram
from overspill._base.sizes import format_size, parse_size
from overspill.daemon.admission import AdmissionControl, AdmissionError, Caller, user_name
from overspill.daemon.config import DaemonConfig
from overspill.daemon.devices import ServedDevice
from overspill.policy.quotas.grants import GrantLedger
from overspill.policy.quotas.lease import UNLIMITED, Grant, QuotaUsage
from overspill.policy.quotas.tenant import Tenant
from overspill.quota import messages
from overspill.quota.messages import DoneReply, ErrorReply, GrantReply, ProtocolError, QueuedReply
from overspill.quota.protocol import CPU, LONGEST_NAME, MOST_PIDS, check_name

REJOIN_SECONDS = 0.5  # A new daemon grants nothing for this long, while earlier tenants rejoin.
_FIRST_REPORT_SECONDS = 20.0  # A new tenant's agent has this long to start.
_SAMPLE_SECONDS, _SAMPLES = 0.5, 7
_THRASHING_SHARE = 0.25  # A tenant that thrashes spends this share of its time moving pages.
_REPEAT_SECONDS, _PROGRESS_SECONDS = 0.5, 1.0
_SUSPEND_TIMEOUT_SECONDS = 12.0  # This is longer than a tenant waits for its work to drain.

_log = logging.getLogger(__name__)


class TenantRow:
    """A TenantRow is a row of the daemon's tenant table: its status, and the changes to it."""

    def __init__(self, tenant: Tenant, device: ServedDevice, caller: Caller) -> None:
        self.tenant, self.device, self._caller = tenant, device, caller
        self.pids, self.user_name = [caller.pid], user_name(caller.user)
        self.full_quota = tenant.quota  # This is more if the quota was cut when it rejoined.
        self._sent: GrantReply | None = None
        self._sent_at = 0.0
        self._samples: deque[tuple[float, QuotaUsage]] = deque(maxlen=_SAMPLES)

    def send_grant(self, grant: Grant, now: float) -> None:
        """Send a grant that has changed, and repeat one that is pending. Sample the usage too."""
        if not self._samples or now - self._samples[-1][0] >= _SAMPLE_SECONDS:
            self._samples.append((now, self.tenant.usage))
        reply = GrantReply(grant, self.full_quota, self.tenant.is_suspended)
        is_repeated = grant.is_pending and now - self._sent_at >= _REPEAT_SECONDS
        if (reply != self._sent or is_repeated) and not self._caller.is_congested():
            self._sent, self._sent_at = reply, now
            self._caller.send(reply)

    def restore_quota(self, control: AdmissionControl) -> None:
        """Grow a quota that was cut back toward its full size, as far as there is room."""
        tenant = self.tenant
        if tenant.quota < self.full_quota and not tenant.is_suspended:
            room = tenant.committed + self.device.pool.room()
            allowed = tenant.reserved + control.left_of_cap(self.device, tenant.user)
            tenant.quota = max(tenant.quota, min(self.full_quota, room, allowed))

    def suspend(self, now: float) -> "Suspension":
        self._require_host_room(self.tenant.secured, "be suspended")
        self.tenant.is_suspended = True
        return Suspension(self, now)

    def resume(self, control: AdmissionControl) -> str:
        tenant = self.tenant
        if not tenant.is_suspended:
            return f"{tenant.name!r} was not suspended."
        try:
            control.require(self.device, tenant.user, tenant.quota, tenant)
        except AdmissionError as refusal:
            remedy = f"{tenant.name!r} stays suspended. Try again later, or resize it first."
            raise NoRoomError(f"{refusal.cause} {remedy}") from None
        tenant.is_suspended = False
        return f"{tenant.name!r} is resumed."

    def resize(self, size: str, control: AdmissionControl) -> str:
        tenant, before, quota = self.tenant, self.tenant.quota, control.quota_on(self.device, size)
        if tenant.is_suspended:
            control.require_possible(self.device, tenant.user, quota)
        else:
            control.require(self.device, tenant.user, quota, tenant)
        if quota < before:
            self._require_host_room(quota, f"shrink to {format_size(quota)}")
        tenant.quota = self.full_quota = quota
        when = "" if tenant.has_gate else " It has no gate, so that applies from its next call."
        return f"{tenant.name!r} has {format_size(quota)}, and had {format_size(before)}.{when}"

    def status(self, now: float) -> dict[str, Any]:
        tenant, usage = self.tenant, self.tenant.usage
        then, before = self._samples[0] if self._samples else (now, usage)
        seconds, traffic = max(now - then, _SAMPLE_SECONDS), max(0, usage.traffic - before.traffic)
        moving_share = (usage.moving_ns - before.moving_ns) / 1e9 / seconds
        return {
            "name": tenant.name,
            "user": self.user_name,
            "pids": self.pids,
            "device": self.device.id,
            "state": self._state(now),
            "quota_bytes": tenant.quota,
            "budget_bytes": tenant.ledger.budget,
            "resident_bytes": usage.resident,
            "spilled_bytes": usage.spilled,
            "borrowed_bytes": max(0, usage.resident - max(tenant.quota, tenant.secured)),
            "pinned_bytes": usage.pinned,
            "host_limit_bytes": None if tenant.host_limit == UNLIMITED else tenant.host_limit,
            "traffic_bytes": usage.traffic,
            "traffic_bytes_per_second": round(traffic / seconds),
            "stall_seconds": usage.stall_ns / 1e9,
            "stall_share": min(1.0, max(0, usage.stall_ns - before.stall_ns) / 1e9 / seconds),
            # One long move is no thrashing, so more must have crossed than the tenant holds.
            "is_thrashing": moving_share > _THRASHING_SHARE and traffic > usage.demand,
        }

    def _state(self, now: float) -> str:
        if self.tenant.ledger.is_stuck:
            return "stuck"
        if self.tenant.is_suspended:
            return "suspended"
        if self.tenant.place.is_waiting and self.tenant.usage.active:
            return "waiting"
        return "running" if self.tenant.is_busy(self.device.speeds, now) else "idle"

    def _require_host_room(self, kept: int, purpose: str) -> None:
        usage = self.tenant.usage
        if (spilled := usage.spilled + usage.resident - kept) > (most := usage.spillable):
            raise NoRoomError(
                f"{self.tenant.name!r} cannot {purpose}: {format_size(spilled)} of it would have "
                f"to be in host RAM, where its limit and the machine leave {format_size(most)}. "
                "Free some RAM, or start it with a higher --host-limit."
            )


class Suspension:
    """A Suspension follows the eviction of a suspended tenant's pages, for whoever asked for it."""

    def __init__(self, row: TenantRow, now: float) -> None:
        self._tenant, self._pool = row.tenant, row.device.pool
        self._unstuck_at = self._reported_at = now

    def progress(self, now: float) -> DoneReply | ErrorReply | QueuedReply | None:
        tenant = self._tenant
        name, left = repr(tenant.name), format_size(tenant.usage.resident)
        if tenant not in self._pool.tenants or not tenant.is_suspended:
            return ErrorReply("refused", f"{name} ended, or was resumed, before it was emptied.")
        if tenant.ledger.charge <= tenant.secured:
            kept = f" It keeps {left} that cannot spill." if tenant.usage.resident else ""
            return DoneReply(f"{name} is suspended.{kept}")
        if not tenant.has_gate:
            return DoneReply(f"{name} has no gate. It stops, and frees {left}, at its next call.")
        if not tenant.ledger.is_stuck:
            self._unstuck_at = now
        if now - self._unstuck_at > _SUSPEND_TIMEOUT_SECONDS:
            return ErrorReply(
                "refused",
                f"{name} is held, but still has {left} resident. It may be stopped, or be in a "
                "kernel that does not end. It empties as soon as it can, unless you resume it.",
            )
        if now - self._reported_at < _PROGRESS_SECONDS:
            return None
        self._reported_at = now
        return QueuedReply(f"{left} to go")


class RequestHandler:
    def __init__(self, devices: Sequence[ServedDevice], config: DaemonConfig, now: float) -> None:
        self.devices, self.admission = devices, AdmissionControl(devices, config)
        self._policy, self._host_limit = config.policy, UNLIMITED
        if (limit := config.host_limit) is not None:
            self._host_limit = parse_size(limit, name="host limit", whole=read_ram().total)
        self._opens_at = now + REJOIN_SECONDS
        self._rows: dict[Caller, TenantRow] = {}
        self._suspensions: dict[Caller, Suspension] = {}

    def knows(self, caller: Caller) -> bool:
        return any(caller in t for t in (self._rows, self.admission.pending, self._suspensions))

    def handle(self, caller: Caller, request: messages.Request, now: float) -> None:
        """Act on a request, or raise what the caller should be told. `decide` must follow."""
        is_report = isinstance(request, messages.UsageReport)
        if is_report != (caller in self._rows) or caller in self.admission.pending:
            raise ProtocolError("A tenant's connection carries reports, and no other does.")
        match request:
            case messages.UsageReport(usage, pids, has_started, is_silent):
                row = self._rows[caller]
                row.pids, row.tenant.has_started = pids[:MOST_PIDS], has_started
                row.tenant.record(usage, row.device.speeds, now)
                if is_silent:  # One silent process makes its whole tenant stuck.
                    row.tenant.heard_at = -math.inf
            case messages.JoinRequest(name):
                if name is not None and check_name(name) in self._names():
                    raise ArgumentError(f"The name {name!r} is taken. Choose another, or none.")
                self.admission.enqueue(caller, request, now)
            case messages.RejoinRequest():
                self._readmit(caller, request, now)
            case messages.StatusRequest():
                caller.send(messages.StatusReply(self.status(now)))
            case messages.SuspendRequest(name):
                self._suspensions[caller] = self._owned(caller, name).suspend(now)
            case messages.ResumeRequest(name):
                caller.send(DoneReply(self._owned(caller, name).resume(self.admission)))
            case messages.ResizeRequest(name, quota):
                caller.send(DoneReply(self._owned(caller, name).resize(quota, self.admission)))

    def remove(self, caller: Caller, now: float) -> None:
        self.admission.pending.pop(caller, None)
        self._suspensions.pop(caller, None)
        if row := self._rows.pop(caller, None):
            row.device.pool.tenants.remove(row.tenant)
            if row.device.id != CPU:
                row.device.left_at = now

    def rename(self, caller: Caller, name: str) -> None:
        if (row := self._rows.get(caller)) and row.tenant.name != name:
            row.tenant.name = self._free_name(name)

    def decide(self, now: float) -> None:
        """Admit who fits, divide each pool anew, and send the grants that have changed."""
        if now < self._opens_at:
            return
        for row in self._rows.values():  # Cut quotas grow back before anyone else gets the room.
            row.restore_quota(self.admission)
        for caller, join, device, quota in self.admission.admit(now):
            name = self._free_name(join.name or join.program)
            tenant = Tenant(name, caller.user, quota, join.has_gate, now + _FIRST_REPORT_SECONDS)
            self._add(caller, tenant, device, join.host_limit)
        grants: dict[Tenant, Grant] = {}
        for device in self.devices:
            grants |= device.pool.decide(now, partial(self.admission.left_of_cap, device))
        for row in list(self._rows.values()):
            row.send_grant(grants[row.tenant], now)
        for caller, suspension in list(self._suspensions.items()):
            if reply := suspension.progress(now):
                caller.send(reply)
                if not isinstance(reply, QueuedReply):
                    del self._suspensions[caller]

    def status(self, now: float) -> dict[str, Any]:
        return {
            "policy": self._policy,
            "devices": [device.status() for device in self.devices],
            "tenants": [row.status(now) for row in self._rows.values()],
            "queue": self.admission.queue_status(now),
        }

    def _readmit(self, caller: Caller, rejoin: messages.RejoinRequest, now: float) -> None:
        """Take back an earlier daemon's tenant, with the memory that it holds.

        Only the pool and the caps limit its quota: the card's use means little until all are back.
        """
        (device, *_) = self.admission.candidates([rejoin.device])
        pool, usage = device.pool, rejoin.usage
        pool.others = max(0, pool.others - usage.resident)
        room = min(pool.size - pool.reserved, self.admission.left_of_cap(device, caller.user))
        quota = rejoin.quota if rejoin.is_suspended else max(0, min(rejoin.quota, room))
        name = self._free_name(check_name(rejoin.name))
        tenant = Tenant(name, caller.user, quota, rejoin.has_gate, now, has_started=True)
        tenant.is_suspended, tenant.secured = rejoin.is_suspended, usage.fixed
        tenant.ledger = GrantLedger(usage.holding)
        tenant.record(usage, pool.speeds, now)
        self._add(caller, tenant, device, rejoin.host_limit)
        self._rows[caller].full_quota = rejoin.quota
        if quota < rejoin.quota:
            _log.warning("the pool and caps leave %r a quota of only %s", name, format_size(quota))

    def _add(self, caller: Caller, tenant: Tenant, device: ServedDevice, host_limit: int) -> None:
        _log.info("admitted %r to %s with %s", tenant.name, device.label, format_size(tenant.quota))
        tenant.host_limit = min(host_limit, self._host_limit)
        device.pool.tenants.append(tenant)
        self._rows[caller] = TenantRow(tenant, device, caller)
        caller.send(messages.AdmittedReply(tenant.name, device.id, device.pool.size, tenant.quota))

    def _names(self) -> set[str | None]:
        pending = {join.request.name for join in self.admission.pending.values()}
        return pending | {row.tenant.name for row in self._rows.values()}

    def _free_name(self, stem: str) -> str:
        stem = stem.replace("\0", "").encode(errors="replace").decode()[:LONGEST_NAME]
        stem, taken = stem if stem.strip() else "tenant", self._names()
        numbered = (f"{stem[: LONGEST_NAME - 8]}-{number}" for number in itertools.count(2))
        return next(name for name in itertools.chain([stem], numbered) if name not in taken)

    def _owned(self, caller: Caller, name: str) -> TenantRow:
        """Return the tenant of that name, if the caller may change it."""
        rows = {row.tenant.name: row for row in self._rows.values()}
        if (row := rows.get(check_name(name))) is None:
            nearest = difflib.get_close_matches(name, rows, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else "overspill status lists them."
            raise ArgumentError(f"There is no tenant {name!r}. {hint}")
        if caller.user not in (0, row.tenant.user):
            raise OverspillError(
                f"The tenant {name!r} belongs to {row.user_name}. Only that user or root may "
                "change it."
            )
        return row
