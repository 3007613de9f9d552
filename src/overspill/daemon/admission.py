"""Whether a quota fits, and where. A refusal gives the numbers."""

from __future__ import annotations

import pwd
from collections.abc import Sequence

from overspill._base.errors import NoRoomError, UnsupportedError
from overspill._base.sizes import format_size, parse_size
from overspill.daemon.config import Config, check_size
from overspill.daemon.devices import Device
from overspill.policy.quotas.lease import UNLIMITED
from overspill.policy.quotas.tenant import Tenant
from overspill.quota.protocol import CPU, Join


class RefusedError(NoRoomError):
    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause} {remedy}")
        self.cause = cause


class NeverFitsError(RefusedError):
    """Waiting would not help."""


class OwnProblemError(RefusedError):
    """It would not help if other users' tenants ended, so those need not wait behind it."""


def user_name(user: int) -> str:
    try:
        return pwd.getpwuid(user).pw_name
    except KeyError:
        return str(user)


class Admission:
    def __init__(self, devices: Sequence[Device], config: Config) -> None:
        self._devices = devices
        self._config = config

    def candidates(self, words: list[str] | None) -> list[Device]:
        """Among several, the CPU stands in only where the daemon serves no GPU."""
        gpus = [device for device in self._devices if device.hardware.id != CPU]
        among = gpus if gpus and words != [CPU] else self._devices
        named = [d for d in among if words is None or any(map(d.hardware.answers_to, words))]
        if not named:
            served = ", ".join(device.hardware.label for device in self._devices)
            asked = ", ".join(word for word in words or () if word != CPU) or "the CPU"
            raise UnsupportedError(f"The daemon serves {served}, and not {asked:.200}.")
        return named

    def quota_on(self, device: Device, asked: str | None) -> int:
        """Under `strict` nothing is lent, so a default of nothing would keep nothing resident."""
        default = self._config.default_quota or ("25%" if self._config.policy == "strict" else "0")
        quota = check_size(default if asked is None else asked, "quota")
        return parse_size(quota, name="quota", whole=device.pool.room_if_empty())

    def place(self, join: Join, user: int, candidates: Sequence[Device]) -> tuple[Device, int]:
        """On the one with the most room, of those where it fits."""
        refusals = []
        for device in sorted(candidates, key=_crowding):
            quota = self.quota_on(device, join.quota)
            try:
                self.require(device, user, quota)
                return device, quota
            except RefusedError as refusal:
                refusals.append(refusal)
        raise min(refusals, key=lambda refusal: isinstance(refusal, NeverFitsError))

    def require_possible(self, device: Device, user: int, quota: int) -> None:
        """Raise unless that quota would fit if it were the only one."""
        most, cap, label = device.pool.most, self._cap(device, user), device.hardware.label
        if quota > min(most, cap):
            limit = f"{label}'s pool" if most <= cap else f"the cap for {user_name(user)}"
            raise NeverFitsError(
                f"A quota of {format_size(quota)} is more than {limit}, which is "
                f"{format_size(min(cap, most))}.",
                "Ask for less: what does not fit a quota is borrowed, or spills.",
            )

    def require(self, device: Device, user: int, quota: int, tenant: Tenant | None = None) -> None:
        """Raise unless that tenant, or else a new one, can have that quota now."""
        self.require_possible(device, user, quota)
        pool, label, asked = device.pool, device.hardware.label, f"A quota of {format_size(quota)}"
        reserved, has, newcomers = (tenant.reserved, tenant.committed, 0) if tenant else (0, 0, 1)
        if quota > (left := self.left_of_cap(device, user) + reserved):
            cap = self._cap(device, user)
            raise OwnProblemError(
                f"{asked} does not fit: the cap for {user_name(user)} is {format_size(cap)}, and "
                f"that user's other tenants have {format_size(cap - left)}.",
                f"Ask for at most {format_size(left)}, or wait until one ends.",
            )
        if (room := pool.room(newcomers) + has) < quota and (newcomers or quota > has):
            taken = pool.size - pool.capacity(newcomers)
            raise (OwnProblemError if quota > pool.room_if_empty() else RefusedError)(
                f"{asked if quota else 'Another context'} does not fit {label}: of a pool of "
                f"{format_size(pool.size)}, other tenants are guaranteed "
                f"{format_size(pool.reserved - has)}"
                + (f", contexts and other programs take {format_size(taken)}" if taken else "")
                + f", and {format_size(max(0, room))} is left.",
                "Ask for less, or wait until memory is free." if room > 0 else "Wait for memory.",
            )

    def left_of_cap(self, device: Device, user: int) -> int:
        tenants = (tenant for each in self._alike(device) for tenant in each.pool.tenants)
        return max(0, self._cap(device, user) - sum(t.reserved for t in tenants if t.user == user))

    def _cap(self, device: Device, user: int) -> int:
        if (cap := self._config.user_caps.get(user, self._config.user_cap)) is None:
            return UNLIMITED
        return parse_size(cap, name="cap", whole=sum(d.pool.size for d in self._alike(device)))

    def _alike(self, device: Device) -> list[Device]:
        """A cap is for all GPUs together, and once more for the CPU."""
        is_cpu = device.hardware.id == CPU
        return [each for each in self._devices if (each.hardware.id == CPU) == is_cpu]


def _crowding(device: Device) -> tuple[int, int]:
    tenants = device.pool.tenants
    wanted = sum(max(tenant.reserved, tenant.usage.demand) for tenant in tenants)
    return wanted - device.pool.capacity(), len(tenants)
