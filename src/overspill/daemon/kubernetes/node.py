"""The node's allocations: which are tenants now, and what is left to offer.

The kubelet never says that it has taken units back, and it gives an init container's to the
pod's next container before either runs. So allocations can overlap, and of those that do, one at a
time is a tenant. The units that only the others have are booked in the pool.
"""

from __future__ import annotations

import math
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from overspill._base.errors import ArgumentError, NoRoomError, OverspillError
from overspill.daemon.kubernetes import units
from overspill.daemon.kubernetes.bundle import Kits
from overspill.daemon.kubernetes.container_agent import Lodger
from overspill.daemon.kubernetes.container_spec import CdiSpecs, Supply, leave_settings, supply_for
from overspill.daemon.kubernetes.records import Allocation, Records
from overspill.daemon.service import Service
from overspill.quota.protocol import CPU, LONGEST_NAME

ID_DIGITS = 12

_ADMITTING_SECONDS = 2.0  # from Allocate until the kubelet surely lists the container
_REFUSAL_SECONDS = 600.0
_MOST_INIT_CONTAINERS = 16
_FORGETTING_SECONDS = 24 * 3600.0


class Node:
    def __init__(
        self,
        service: Service,
        records: Records,
        kits: Kits,
        cdi: CdiSpecs | None,
        note: Callable[[str], None],
    ) -> None:
        self._service, self._records, self._kits = service, records, kits
        self._cdi, self._note = cdi, note
        self._gpus = {d.hardware.id: d for d in service.desk.devices if d.hardware.id != CPU}
        self._units = {gpu: units.units_of(gpu, d.pool) for gpu, d in self._gpus.items()}
        self._sick: set[str] = set()
        self._refused_at = -math.inf
        self._lodgers: list[Lodger] = []
        """The oldest first."""
        for allocation in sorted(records.load(note), key=lambda allocation: allocation.number):
            self._lodge(allocation).is_expected = allocation.container is not None
            self._supply(allocation)  # a reboot takes the CDI specs
        self._tidy_kits()

    def health(self) -> dict[str, bool]:
        """Of each unit. A free one is unhealthy while something else has its memory."""
        held = _units_of(_holders(self._lodgers))
        free = {}
        for gpu, device in self._gpus.items():
            spare = 0 if gpu in self._sick else self._service.desk.room_on(device) // units.UNIT
            free[gpu] = [unit for unit in self._units[gpu] if unit not in held][:spare]
        if time.monotonic() - self._refused_at < _REFUSAL_SECONDS:
            # The scheduler sees only the node's sum, and would send the same pod here again.
            unlisted = (each for each in self._lodgers if each.allocation.container is None)
            gpu = units.emptiest(free, _units_of(each for each in unlisted if each.is_expected))
            free = {gpu: free[gpu]}
        usable = held.union(*free.values())
        return {
            unit: unit in usable and gpu not in self._sick
            for gpu, of_gpu in self._units.items()
            for unit in of_gpu
        }

    def condemn(self, gpu: str, reason: str) -> None:
        self._sick.add(gpu)
        self._note(
            f"{self._gpus[gpu].hardware.label} ({gpu}) is unhealthy, and takes no new pod: "
            f"{reason}. Reset or replace it, then restart this daemon."
        )

    async def allocate(self, asked: Collection[str]) -> Supply:
        self._check(asked)
        number = _number(self._lodgers[-1]) + 1 if self._lodgers else 1
        name = secrets.token_hex(ID_DIGITS // 2)
        lodger = self._lodge(Allocation(name, number, sorted(asked), self._kits.current))
        try:
            self._records.save(lodger.allocation)
            self._forget_all(_succeeded(self._lodgers))
            if lodger in self._fill_seats(but=lodger):  # else it follows one that has yet to end
                await lodger.apply()
            return self._supply(lodger.allocation)
        except BaseException:
            self._forget(lodger)
            raise

    def hear(self, containers: Mapping[frozenset[str], str], asked_at: float) -> None:
        """Who held which units, when the kubelet was asked."""
        older = [lodger for lodger in self._lodgers if lodger.made_at < asked_at]
        latest = {lodger.units: lodger for lodger in older}
        for lodger in older:
            name = containers.get(lodger.units) if latest[lodger.units] is lodger else None
            lodger.is_expected = name is not None or (
                lodger.is_expected and asked_at - lodger.made_at < _ADMITTING_SECONDS
            )
            if name is not None and lodger.allocation.container != name[:LONGEST_NAME]:
                lodger.allocation.container = name[:LONGEST_NAME]
                self._records.save(lodger.allocation)
                self._service.desk.rename(lodger, lodger.allocation.name)
        self._forget_the_ended(asked_at)

    def settle(self) -> None:
        for lodger in self._fill_seats():
            lodger.exchange()

    def _fill_seats(self, but: Lodger | None = None) -> list[Lodger]:
        """Return those who should be tenants. Nobody is unseated while it runs."""
        chosen: list[Lodger] = []
        taken: set[str] = set()
        for lodger in sorted(self._lodgers, key=_precedence, reverse=True):
            is_needed = lodger.is_running or lodger.is_expected
            if is_needed and lodger.allocation.gpu in self._gpus and not taken & lodger.units:
                chosen.append(lodger)
                taken |= lodger.units
            elif lodger.is_seated and not lodger.is_applying:
                lodger.unseat()
        booked = units.by_gpu(_units_of(_holders(self._lodgers)) - taken)
        for gpu, device in self._gpus.items():
            device.pool.booked = len(booked.get(gpu, ())) * units.UNIT
        for lodger in chosen:
            if not lodger.is_seated and lodger is not but:
                lodger.seat()
        return chosen

    def _check(self, asked: Collection[str]) -> None:
        groups = units.by_gpu(asked)
        if not asked or len(set(asked)) < len(asked) or set(asked) - self.health().keys():
            raise ArgumentError(
                "The kubelet asked for units that this daemon does not have. Its pool may have "
                "changed. Create the pod again."
            )
        if len(groups) > 1:
            self._refused_at = time.monotonic()
            # Whoever had these was of this pod, which now fails, or of an earlier one.
            self._forget_all({each for each in self._lodgers if not each.units.isdisjoint(asked)})
            most = max(map(len, self._units.values()))
            raise NoRoomError(
                f"A request never spans two GPUs. Either no one GPU has {len(asked)} GiB free, or "
                "the one that this pod's init container took has not. The most that a container "
                f"can have here is {most}. Ask for less, since the rest is borrowed or spills, or "
                "create the pod again to have it take the emptiest GPU, wait or go elsewhere."
            )
        if sick := self._sick & groups.keys():
            raise OverspillError(f"{sick.pop()} is unhealthy. Create the pod again.")

    def _lodge(self, allocation: Allocation) -> Lodger:
        lodger = Lodger(allocation, self._records.folder_of(allocation), self._service)
        self._lodgers.append(lodger)
        return lodger

    def _supply(self, allocation: Allocation) -> Supply:
        device = self._gpus.get(allocation.gpu)
        pool = device.pool.size if device else allocation.quota
        kit, sockets = self._kits.path_of(allocation.kit), self._records.folder_of(allocation)
        supply = supply_for(allocation, pool, kit, sockets)
        leave_settings(supply, sockets)
        return self._cdi.wrap(allocation, supply) if self._cdi else supply

    def _forget_the_ended(self, now: float) -> None:
        """A kubelet that has just started lists nothing, so not being listed proves little."""
        for lodger in _holders(self._lodgers):
            lodger.needed_at = now
        stale = {each for each in self._lodgers if now - each.needed_at > _FORGETTING_SECONDS}
        self._forget_all(stale | _succeeded(self._lodgers))

    def _forget_all(self, ended: Iterable[Lodger]) -> None:
        for lodger in ended:
            if not lodger.is_running and not lodger.is_applying:
                self._forget(lodger)

    def _forget(self, lodger: Lodger) -> None:
        self._lodgers.remove(lodger)
        lodger.close()
        self._records.remove(lodger.allocation)
        if self._cdi:
            self._cdi.remove(lodger.allocation)
        self._tidy_kits()

    def _tidy_kits(self) -> None:
        self._kits.keep_only({lodger.allocation.kit for lodger in self._lodgers})


def _number(lodger: Lodger) -> int:
    return lodger.allocation.number


def _units_of(lodgers: Iterable[Lodger]) -> set[str]:
    return {unit for lodger in lodgers for unit in lodger.units}


def _precedence(lodger: Lodger) -> tuple[bool, bool, int]:
    return lodger.is_running and lodger.is_seated, lodger.is_running, _number(lodger)


def _precedes(lodger: Lodger, number: int) -> bool:
    """Whether it may be an init container of the pod that was given one of its units again.

    The kubelet admits one pod at a time, so the numbers of a pod's allocations are in a row.
    """
    return lodger.allocation.container is None and number - _number(lodger) <= _MOST_INIT_CONTAINERS


def _holders(lodgers: Sequence[Lodger]) -> set[Lodger]:
    """Whose units the kubelet holds. An init container has its own for as long as its pod lives."""
    holders: set[Lodger] = set()
    next_holder: dict[str, int] = {}
    for lodger in reversed(lodgers):
        later = (next_holder[unit] for unit in lodger.units if unit in next_holder)
        if lodger.is_running or lodger.is_expected or any(_precedes(lodger, n) for n in later):
            holders.add(lodger)
            next_holder |= dict.fromkeys(lodger.units, _number(lodger))
    return holders


def _succeeded(lodgers: Sequence[Lodger]) -> set[Lodger]:
    """Whose pods have certainly ended, since their units went on to another.

    Whoever had the units before one of those was of the same pod, or of an earlier one.
    """
    ended: set[Lodger] = set()
    last_holder: dict[str, int] = {}
    of_the_ended: set[str] = set()
    for lodger in reversed(lodgers):
        last = max(last_holder.setdefault(unit, _number(lodger)) for unit in lodger.units)
        is_listed = lodger.is_expected and lodger.allocation.container is not None
        is_passed = last > _number(lodger) and not _precedes(lodger, last)
        if not is_listed and (is_passed or lodger.units & of_the_ended):
            ended.add(lodger)
            of_the_ended |= lodger.units
    return ended
