"""Answering requests, and sending each tenant its terms. It has no socket and no clock."""

from __future__ import annotations

import difflib
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

from overspill._base.errors import ArgumentError, OverspillError
from overspill._base.ram import read_ram
from overspill._base.sizes import format_size, parse_size
from overspill.daemon import changes
from overspill.daemon.admission import Admission
from overspill.daemon.admission_queue import Lobby
from overspill.daemon.config import Config
from overspill.daemon.devices import Device
from overspill.daemon.tenant_table import Caller, Entry, describe_device
from overspill.policy.quotas.grants import Grant
from overspill.policy.quotas.lease import UNLIMITED, Terms
from overspill.policy.quotas.tenant import Tenant
from overspill.quota import protocol
from overspill.quota.protocol import (
    Admitted,
    Done,
    Error,
    Join,
    Offer,
    Overview,
    ProtocolError,
    Rejoin,
    Report,
    Request,
    Resize,
    Resume,
    Status,
    Suspend,
)

REJOINING_SECONDS = 0.5
"""After its start, the daemon gives nothing away until an earlier one's tenants have returned."""
_REPEAT_SECONDS = 0.5
_FIRST_REPORT_SECONDS = 20.0  # its agent has yet to start


class Desk:
    def __init__(
        self, devices: Sequence[Device], config: Config, now: float, note: Callable[[str], None]
    ) -> None:
        self.devices = devices
        self._note = note
        self._policy = config.policy
        self._admission = Admission(devices, config)
        self._host_limit = UNLIMITED
        if config.host_limit is not None:
            whole = read_ram().total
            self._host_limit = parse_size(config.host_limit, name="host limit", whole=whole)
        self._opens_at = now + REJOINING_SECONDS
        self._entries: dict[Caller, Entry] = {}
        self._uncut_quotas: dict[Entry, int] = {}
        self._lobby = Lobby(self._admission)
        self._suspensions: dict[Caller, changes.Suspension] = {}

    def knows(self, caller: Caller) -> bool:
        return caller in self._entries or caller in self._lobby or caller in self._suspensions

    def handle(self, caller: Caller, request: Request, now: float) -> None:
        """It raises what the caller should be told. `decide` must follow."""
        if isinstance(request, Report) != (caller in self._entries) or caller in self._lobby:
            raise ProtocolError("A tenant's connection carries reports, and no other does.")
        match request:
            case Report():
                entry = self._entries[caller]
                entry.pids = request.pids[: protocol.MOST_PIDS]
                entry.tenant.has_started = request.has_started
                speeds = entry.device.pool.speeds
                entry.tenant.hear(request.usage, speeds, now, is_silent=request.is_silent)
            case Join():
                self._apply(caller, request, now)
            case Rejoin():
                self._readmit(caller, request, now)
            case Status():
                caller.send(Overview(self.status(now)))
            case Suspend():
                entry = self._owned(caller, request.name)
                self._suspensions[caller] = changes.Suspension(entry, now)
            case Resume():
                caller.send(changes.resume(self._owned(caller, request.name), self._admission))
            case Resize():
                entry = self._owned(caller, request.name)
                caller.send(changes.resize(entry, request.quota, self._admission))
                self._uncut_quotas.pop(entry, None)

    def leave(self, caller: Caller, now: float) -> None:
        self._lobby.discard(caller)
        self._suspensions.pop(caller, None)
        if entry := self._entries.pop(caller, None):
            self._uncut_quotas.pop(entry, None)
            entry.device.pool.tenants.remove(entry.tenant)
            if entry.device.pool.card:
                entry.device.left_at = now

    def rename(self, caller: Caller, name: str) -> None:
        if (entry := self._entries.get(caller)) and entry.tenant.name != name:
            entry.tenant.name = self._free_name(name)

    def room_on(self, device: Device) -> int:
        """The largest quota that the daemon's own user would be given there now."""
        left = self._admission.left_of_cap(device, os.geteuid())
        return max(0, min(device.pool.room(newcomers=1), left))

    def decide(self, now: float) -> None:
        if now < self._opens_at:
            return
        self._restore_quotas()
        for caller, join, device, quota in self._lobby.admit(now):
            name = self._free_name(join.name or join.program)
            tenant = Tenant(name, caller.user, quota, join.has_gate, now + _FIRST_REPORT_SECONDS)
            self._enter(caller, tenant, device, join.host_limit)
        terms: dict[Tenant, Terms] = {}
        for device in self.devices:

            def left_of_cap(tenant: Tenant, device: Device = device) -> int:
                return self._admission.left_of_cap(device, tenant.user)

            terms |= device.pool.decide(now, left_of_cap)
        for entry in list(self._entries.values()):
            entry.sample(now)
            tenant = entry.tenant
            quota = self._uncut_quotas.get(entry, tenant.quota)
            offer = Offer(terms[tenant], quota, tenant.is_suspended)
            waits = offer.terms.held or offer.terms.promised > offer.terms.budget
            is_due = offer != entry.offered or (waits and now - entry.offered_at >= _REPEAT_SECONDS)
            if is_due and not entry.caller.is_congested():
                entry.offered, entry.offered_at = offer, now
                entry.caller.send(offer)
        for caller, suspension in list(self._suspensions.items()):
            if news := suspension.news(now):
                caller.send(news)
            if isinstance(news, Done | Error):
                del self._suspensions[caller]

    def status(self, now: float) -> dict[str, Any]:
        return {
            "policy": self._policy,
            "devices": list(map(describe_device, self.devices)),
            "tenants": [entry.describe(now) for entry in self._entries.values()],
            "queue": self._lobby.describe(now),
        }

    def _apply(self, caller: Caller, join: Join, now: float) -> None:
        if join.name is not None and protocol.check_name(join.name) in self._names():
            raise ArgumentError(f"The name {join.name!r} is taken. Choose another, or give none.")
        self._lobby.add(caller, join, now)

    def _readmit(self, caller: Caller, rejoin: Rejoin, now: float) -> None:
        """What it holds is a fact. What is on the card says little until all have rejoined."""
        (device, *_) = self._admission.candidates([rejoin.device])
        pool, usage = device.pool, rejoin.usage
        pool.others = max(0, pool.others - usage.resident)
        room = min(pool.size - pool.reserved, self._admission.left_of_cap(device, caller.user))
        quota = rejoin.quota if rejoin.is_suspended else max(0, min(rejoin.quota, room))
        name = self._free_name(protocol.check_name(rejoin.name))
        tenant = Tenant(name, caller.user, quota, rejoin.has_gate, now, has_started=True)
        tenant.is_suspended, tenant.secured = rejoin.is_suspended, usage.fixed
        tenant.grant = Grant(usage.holding)
        tenant.hear(usage, pool.speeds, now)
        self._enter(caller, tenant, device, rejoin.host_limit)
        if quota < rejoin.quota:
            self._note(f"the pool and the caps leave {name!r} a quota of only {format_size(quota)}")
            self._uncut_quotas[self._entries[caller]] = rejoin.quota

    def _restore_quotas(self) -> None:
        """Those that were cut grow back as room returns, before anyone else is given it."""
        for entry, whole in list(self._uncut_quotas.items()):
            tenant, device = entry.tenant, entry.device
            if tenant.is_suspended:
                continue
            room = tenant.committed + device.pool.room()
            allowed = tenant.reserved + self._admission.left_of_cap(device, tenant.user)
            tenant.quota = max(tenant.quota, min(whole, room, allowed))
            if tenant.quota == whole:
                del self._uncut_quotas[entry]

    def _enter(self, caller: Caller, tenant: Tenant, device: Device, host_limit: int) -> None:
        tenant.host_limit = min(host_limit, self._host_limit)
        device.pool.tenants.append(tenant)
        self._entries[caller] = Entry(tenant, device, caller, [caller.pid])
        caller.send(Admitted(tenant.name, device.hardware.id, device.pool.size, tenant.quota))

    def _names(self) -> set[str]:
        return {entry.tenant.name for entry in self._entries.values()} | self._lobby.names()

    def _free_name(self, stem: str) -> str:
        stem = stem.replace("\0", "").encode(errors="replace").decode()[: protocol.LONGEST_NAME]
        stem, taken = stem if stem.strip() else "tenant", self._names()
        short = stem[: protocol.LONGEST_NAME - 8]
        names = itertools.chain([stem], (f"{short}-{number}" for number in itertools.count(2)))
        return next(name for name in names if name not in taken)

    def _owned(self, caller: Caller, name: str) -> Entry:
        entries = {entry.tenant.name: entry for entry in self._entries.values()}
        if (entry := entries.get(protocol.check_name(name))) is None:
            nearest = difflib.get_close_matches(name, entries, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else "overspill status lists them."
            raise ArgumentError(f"There is no tenant {name!r}. {hint}")
        if caller.user not in (0, entry.tenant.user):
            raise OverspillError(
                f"The tenant {name!r} belongs to {entry.user_name}. Only that user or root may "
                "change it."
            )
        return entry
