"""The node's allocations: which are tenants now, and what is left to offer.

The kubelet never says that it has taken units back, and it gives an init container's to the
pod's next container before either runs. So allocations can overlap, and of those that do, one at a
time is a tenant.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Collection, Iterable, Mapping

from overspill._errors import ArgumentError, NoRoomError, OverspillError
from overspill.sharing.daemon.service import Service
from overspill.sharing.kubernetes import units
from overspill.sharing.kubernetes.kit import Kits
from overspill.sharing.kubernetes.lodger import Lodger
from overspill.sharing.kubernetes.records import Allocation, Records
from overspill.sharing.kubernetes.supply import CdiSpecs, Supply, leave_settings, supply_for
from overspill.sharing.protocol import CPU, LONGEST_NAME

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
        self._refused, self._refused_at = 0, 0.0
        self._lodgers: list[Lodger] = []
        for allocation in records.load(note):
            self._lodge(allocation).is_expected = allocation.container is not None
            self._supply(allocation)  # a reboot takes the CDI specs
        self._tidy_kits()

    def health(self) -> dict[str, bool]:
        """Of each unit. A free one is unhealthy while something else has its memory."""
        held = {unit for lodger in self._lodgers if lodger.is_seated for unit in lodger.units}
        free = {}
        for gpu, device in self._gpus.items():
            spare = 0 if gpu in self._sick else self._service.desk.room_on(device) // units.UNIT
            free[gpu] = [unit for unit in self._units[gpu] if unit not in held][:spare]
        is_recent = time.monotonic() - self._refused_at < _REFUSAL_SECONDS
        usable = held | units.on_offer(free, self._refused if is_recent else 0)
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
        number = max((lodger.allocation.number for lodger in self._lodgers), default=0) + 1
        name = secrets.token_hex(ID_DIGITS // 2)
        lodger = self._lodge(Allocation(name, number, sorted(asked), self._kits.current))
        try:
            self._records.save(lodger.allocation)
            if lodger in self._clear_seats():  # else it follows one that has yet to end
                await lodger.apply()
            return self._supply(lodger.allocation)
        except BaseException:
            self._forget(lodger)
            raise

    def hear(self, containers: Mapping[frozenset[str], str], asked_at: float) -> None:
        """Who held which units, when the kubelet was asked."""
        older = [lodger for lodger in self._lodgers if lodger.made_at < asked_at]
        latest = {lodger.units: lodger for lodger in sorted(older, key=_number)}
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
        for lodger in self._clear_seats():
            if not lodger.is_seated:
                lodger.seat()
            lodger.exchange()

    def _clear_seats(self) -> list[Lodger]:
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
        return chosen

    def _check(self, asked: Collection[str]) -> None:
        groups = units.by_gpu(asked)
        if not asked or len(set(asked)) < len(asked) or set(asked) - self.health().keys():
            raise ArgumentError(
                "The kubelet asked for units that this daemon does not have. Its pool may have "
                "changed. Create the pod again."
            )
        if len(groups) > 1:
            self._refused, self._refused_at = len(asked), time.monotonic()
            most = max(map(len, self._units.values()))
            raise NoRoomError(
                f"No one GPU of this node has {len(asked)} GiB free, and a request never spans "
                f"two. The most that one can have here is {most}. Ask for less, since the rest is "
                "borrowed or spills, or create the pod again to have it wait or go elsewhere."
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
        for lodger in list(self._lodgers):
            if lodger.is_running or lodger.is_expected or _precedes(lodger, self._lodgers):
                lodger.needed_at = now
            elif _is_succeeded(lodger, self._lodgers) or (
                now - lodger.needed_at > _FORGETTING_SECONDS
            ):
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


def _precedence(lodger: Lodger) -> tuple[bool, bool, int]:
    return lodger.is_running and lodger.is_seated, lodger.is_running, _number(lodger)


def _precedes(lodger: Lodger, all_lodgers: Iterable[Lodger]) -> bool:
    """Whether it may be an init container of a pod that lives, which could run again."""
    return lodger.allocation.container is None and any(
        other.is_expected and 0 < _number(other) - _number(lodger) <= _MOST_INIT_CONTAINERS
        for other in all_lodgers
        if other.units & lodger.units
    )


def _is_succeeded(lodger: Lodger, all_lodgers: Iterable[Lodger]) -> bool:
    """Whether its pod has certainly ended: it was no init container, and its units went on."""
    return lodger.allocation.container is not None and any(
        _number(other) > _number(lodger) and other.units & lodger.units for other in all_lodgers
    )
