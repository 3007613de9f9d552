"""This module time-slices a GPU among busy tenants whose working sets do not fit together."""

from dataclasses import dataclass
from typing import NamedTuple

from overspill.policy.quotas.grants import fair_shares

_SWITCHES_PER_SLICE = 20
_SHORTEST_SLICE_SECONDS = 0.5
_SHORTEST_GRACE_SECONDS = 0.2
_GAIN_TO_BEGIN = 1.1


class Bandwidths(NamedTuple):
    """These are the bandwidths of fast memory and of the link one way, in bytes a second."""

    fast: float
    link: float

    def switch_seconds(self, nbytes: int) -> float:
        """Return the time to swap `nbytes` out and in. Remapping costs what overlap gains."""
        return 2 * nbytes / self.link

    def grace_seconds(self, loan: int) -> float:
        """Return how long a pause lasts before it counts as idleness: as long as a switch."""
        return max(_SHORTEST_GRACE_SECONDS, self.switch_seconds(loan))


@dataclass(slots=True, eq=False)
class QueuePlace:
    """A QueuePlace is one tenant's entry in the run queue."""

    queued_at: float = 0.0
    served: float = 0.0  # It has run for this many seconds of its present time slice.
    is_waiting: bool = False
    is_interactive: bool = True  # Since it woke, it has neither used up a slice nor been preempted.


class SliceDemand(NamedTuple):
    place: QueuePlace
    working: int
    whole: int
    own: int  # Its quota holds this much.
    yieldable: int  # This much of `own` could spill.
    is_active: bool
    is_filling: bool

    @property
    def loan(self) -> int:
        return self.working - self.own


class TimeSlicer:
    def __init__(self, speeds: Bandwidths) -> None:
        self._speeds = speeds
        self._is_slicing = False
        self._decided_at = 0.0

    def decide(self, asked: list[SliceDemand], spare: int, now: float) -> dict[QueuePlace, int]:
        """Mark who waits, and return the run queue with how much of its quota each one yields.

        The queue is empty if all should run at once.
        """
        passed, self._decided_at = now - self._decided_at, now
        demands = {demand.place: demand for demand in asked}
        for place, demand in demands.items():
            if not (place.is_waiting or demand.is_filling):
                place.served += min(passed, now - place.queued_at)
        yields = self._yields(asked, spare)
        self._is_slicing = self._is_faster_sliced(asked, yields, spare)
        if not self._is_slicing:
            for place in demands:
                place.is_waiting = False
            return {}
        # A working set is only an estimate, so each tenant gets all its memory if that fits.
        whole = [demand._replace(working=demand.whole) for demand in asked]
        if not _spilled(whole, more := self._yields(whole, spare), spare):
            asked, yields = whole, more
        yielded, room = dict(zip(demands, yields, strict=True)), spare + sum(yields)
        loans = {p: demand.loan + yielded[p] for p, demand in zip(demands, asked, strict=True)}
        swapped = min(sum(loans.values()) - room, max(loans.values()), room)
        switch = self._speeds.switch_seconds(swapped)
        quantum = max(_SHORTEST_SLICE_SECONDS, _SWITCHES_PER_SLICE * switch)

        def priority(place: QueuePlace) -> tuple[int, bool, float]:
            if place.served >= quantum:
                rank = 3
            elif place.queued_at < now - (len(demands) + 1) * quantum:  # It is starving.
                rank = 0
            else:
                rank = 1 if place.is_interactive and demands[place].is_active else 2
            return rank, place.is_waiting, place.queued_at

        queue = sorted(demands, key=priority)
        for place in queue:
            waits = place is not queue[0] and loans[place] > room
            room -= 0 if waits else loans[place]
            if place.served >= quantum:
                place.queued_at, place.served, place.is_interactive = now, 0.0, False
            elif waits and not place.is_waiting and place.served > _SHORTEST_GRACE_SECONDS:
                place.is_interactive = False
            place.is_waiting = waits
        return {place: yielded[place] for place in queue}

    def _yields(self, demands: list[SliceDemand], spare: int) -> list[int]:
        """Return what each yields: nothing, unless all then run resident and all yielders gain."""
        nothing, count = [0] * len(demands), len(demands)
        lacks = sorted((max(0, demand.loan - spare) for demand in demands), reverse=True)
        if count < 2 or not lacks[0]:
            return nothing
        yields, shares = [], fair_shares(spare, [demand.loan for demand in demands])
        for demand, share in zip(demands, shares, strict=True):
            # Each tenant yields an equal part of the most that another one lacks.
            others_lack = lacks[1] if demand.loan - spare == lacks[0] else lacks[0]
            yields.append(min(demand.yieldable, -(-others_lack // (count - 1))))
            resident = demand.working / self._speeds.fast
            unsliced = resident + (demand.loan - share) / self._speeds.link
            if yields[-1] and unsliced <= 2 * count * resident:
                return nothing
        return nothing if _spilled(demands, yields, spare) else yields

    def _is_faster_sliced(self, demands: list[SliceDemand], yields: list[int], spare: int) -> bool:
        """Compare the times to read every working set once, with and without time slices."""
        lacking = sum(demand.loan for demand in demands) - spare
        if len(demands) < 2 or lacking <= 0:
            return False
        fast, link = self._speeds
        resident = sum(demand.working for demand in demands) / fast
        sliced = resident + _spilled(demands, yields, spare) / link
        sliced *= 1 + 1 / _SWITCHES_PER_SLICE
        return resident + lacking / link > sliced * (1 if self._is_slicing else _GAIN_TO_BEGIN)


def _spilled(demands: list[SliceDemand], yields: list[int], spare: int) -> int:
    """Return the sum of what the tenants would have spilled during their own time slices."""
    room = spare + sum(yields)
    return sum(max(0, each.loan + part - room) for each, part in zip(demands, yields, strict=True))
