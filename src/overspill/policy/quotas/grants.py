"""This module moves budget between holders so that no two ever have the same memory.

A lower budget is only a request. The memory is free once its holder reports having released it.
"""

from collections import deque
from collections.abc import Mapping, Sequence


class GrantLedger:
    """A GrantLedger tracks the budgets sent to one holder, and which it has acknowledged."""

    def __init__(self, holding: int = 0) -> None:
        self.budget = self.promised = self._holding = holding
        self.serial = 0
        self.is_stuck = False  # Nobody is promised memory that a stuck holder owes.
        self._in_flight: deque[tuple[int, int]] = deque()  # These are (serial, falling budget).

    @property
    def charge(self) -> int:
        """Return the most that the holder can have resident, whatever messages are in flight."""
        return max(self._holding, self.budget, self._in_flight[0][1] if self._in_flight else 0)

    def acknowledge(self, serial: int, holding: int) -> None:
        self._holding = holding
        while self._in_flight and self._in_flight[0][0] <= serial:
            self._in_flight.popleft()

    def set_budget(self, budget: int) -> None:
        if budget == self.budget:
            return
        self.serial += 1
        self.budget = budget
        while self._in_flight and self._in_flight[-1][1] <= budget:
            self._in_flight.pop()
        self._in_flight.append((self.serial, budget))


def fund(capacity: int, targets: Mapping[GrantLedger, int]) -> None:
    """Move each budget as near to its target as is safe now, in the order of `targets`."""
    free = capacity - sum(ledger.charge for ledger in targets)
    owed = sum(max(0, each.charge - goal) for each, goal in targets.items() if not each.is_stuck)
    for ledger, target in targets.items():
        charge = ledger.charge
        lacking = max(0, target - charge)
        now, soon = min(lacking, max(0, free)), min(lacking, max(0, free + owed))
        free, owed = free - now, owed - (soon - now)
        ledger.set_budget(min(target, charge + now))
        ledger.promised = min(target, charge + soon)


def fair_shares(room: int, demands: Sequence[int]) -> list[int]:
    """Return max-min fair shares: equal ones, where what a small demand leaves goes to the rest."""
    shares, left = [0] * len(demands), max(0, room)
    for done, index in enumerate(sorted(range(len(demands)), key=demands.__getitem__)):
        shares[index] = min(demands[index], left // (len(demands) - done))
        left -= shares[index]
    return shares


def raise_fairly(shares: Sequence[int], goals: Sequence[int], room: int) -> list[int]:
    """Return `shares`, raised toward `goals` by max-min fair parts of `room`."""
    demands = [max(0, goal - share) for goal, share in zip(goals, shares, strict=True)]
    return [share + more for share, more in zip(shares, fair_shares(room, demands), strict=True)]
