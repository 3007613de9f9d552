"""Turns, for busy tenants whose working sets cannot be resident together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from overspill.policy.quotas.grants import fair_shares
from overspill.policy.weights.cost import Machine

_SWITCHES_IN_A_TURN = 20
_SHORTEST_TURN = 0.5
_SHORTEST_GRACE = 0.2
_GAIN_TO_BEGIN = 1.1


@dataclass(frozen=True, slots=True)
class Speeds:
    """In bytes a second."""

    fast: float
    link: float
    """One way."""

    @classmethod
    def of(cls, machine: Machine) -> "Speeds":
        return cls(machine.fast_bytes_per_second, machine.link_bytes_per_second)

    def switch_seconds(self, nbytes: int) -> float:
        """For so many bytes to leave while as many come. Remapping costs what overlap gains."""
        return 2 * nbytes / self.link

    def grace_seconds(self, loan: int) -> float:
        """How long a pause lasts before it counts as idleness: until it has cost a switch."""
        return max(_SHORTEST_GRACE, self.switch_seconds(loan))


@dataclass(slots=True, eq=False)
class Place:
    """One tenant's, in the queue."""

    queued_at: float
    served: float = 0.0
    """Seconds of its present turn, which others may have interrupted."""
    is_waiting: bool = False
    is_interactive: bool = True
    """It has woken from idleness, and has neither used up a turn since nor been interrupted."""


class Need(NamedTuple):
    working: int
    whole: int
    own: int
    """What its quota holds."""
    movable: int
    """What could spill of its own."""
    is_active: bool
    is_filling: bool

    @property
    def loan(self) -> int:
        return self.working - self.own


class Turns:
    def __init__(self, speeds: Speeds) -> None:
        self._speeds = speeds
        self._are_taken = False
        self._decided_at = 0.0

    def decide(self, needs: Mapping[Place, Need], spare: int, now: float) -> dict[Place, int]:
        """Return the queue, having marked who waits. It is empty if all should run at once.

        With each comes its pledge: how much of its own quota it lends while it waits.
        """
        passed, self._decided_at = now - self._decided_at, now
        for place, need in needs.items():
            if not (place.is_waiting or need.is_filling):
                place.served += min(passed, now - place.queued_at)
        asked = list(needs.values())
        pledged = self._pledges(asked, spare)
        self._are_taken = self._pay(asked, pledged, spare)
        if not self._are_taken:
            for place in needs:
                place.is_waiting = False
            return {}
        # A working set is only an estimate, so each brings all that it has if that can be.
        whole = [need._replace(working=need.whole) for need in asked]
        if _all_fit(whole, more := self._pledges(whole, spare), spare):
            asked, pledged = whole, more
        pledges, room = dict(zip(needs, pledged, strict=True)), spare + sum(pledged)
        loans = {p: need.loan + pledges[p] for p, need in zip(needs, asked, strict=True)}
        switched = min(sum(loans.values()) - room, max(loans.values()), room)
        turn = max(_SHORTEST_TURN, _SWITCHES_IN_A_TURN * self._speeds.switch_seconds(switched))
        starving_since = now - (len(needs) + 1) * turn
        queue = sorted(needs, key=lambda place: _rank(place, needs[place], turn, starving_since))
        for place in queue:
            waits = place is not queue[0] and loans[place] > room
            room -= 0 if waits else loans[place]
            if place.served >= turn:
                place.queued_at, place.served, place.is_interactive = now, 0.0, False
            elif waits and not place.is_waiting and place.served > _SHORTEST_GRACE:
                place.is_interactive = False
            place.is_waiting = waits
        return {place: pledges[place] for place in queue}

    def _pledges(self, needs: Sequence[Need], spare: int) -> list[int]:
        """None are made unless each can then run fully resident, and each who pledges gains."""
        nothing, count = [0] * len(needs), len(needs)
        lacks = sorted((max(0, need.loan - spare) for need in needs), reverse=True)
        if count < 2 or not lacks[0]:
            return nothing
        # Each pledges an equal part of the most that another lacks.
        others_lack = (lacks[1] if need.loan - spare == lacks[0] else lacks[0] for need in needs)
        pledges = [
            min(need.movable, -(-lack // (count - 1)))
            for need, lack in zip(needs, others_lack, strict=True)
        ]
        shares = fair_shares(spare, [need.loan for need in needs])
        for need, pledge, share in zip(needs, pledges, shares, strict=True):
            resident = need.working / self._speeds.fast
            gains = resident + (need.loan - share) / self._speeds.link > 2 * count * resident
            if pledge and not gains:
                return nothing
        return pledges if _all_fit(needs, pledges, spare) else nothing

    def _pay(self, needs: Sequence[Need], pledges: Sequence[int], spare: int) -> bool:
        """Compare the times for every working set to be read once."""
        lacking = sum(need.loan for need in needs) - spare
        if len(needs) < 2 or lacking <= 0:
            return False
        resident, link = sum(need.working for need in needs) / self._speeds.fast, self._speeds.link
        in_turns = resident + sum(_lacks(needs, pledges, spare)) / link
        in_turns *= 1 + 1 / _SWITCHES_IN_A_TURN
        return resident + lacking / link > in_turns * (1 if self._are_taken else _GAIN_TO_BEGIN)


def _lacks(needs: Sequence[Need], pledges: Sequence[int], spare: int) -> list[int]:
    """What each would have spilled in its turn."""
    room = spare + sum(pledges)
    return [max(0, need.loan + each - room) for need, each in zip(needs, pledges, strict=True)]


def _all_fit(needs: Sequence[Need], pledges: Sequence[int], spare: int) -> bool:
    return not any(_lacks(needs, pledges, spare))


def _rank(place: Place, need: Need, turn: float, starving_since: float) -> tuple[int, bool, float]:
    if place.served >= turn:
        rank = 3
    elif place.queued_at < starving_since:
        rank = 0
    else:
        rank = 1 if place.is_interactive and need.is_active else 2
    return rank, place.is_waiting, place.queued_at
