"""Handing memory from one holder to another, so that the two never have it at once.

A lower budget is only a request. The memory is free once its holder says that it has let go.
"""

from collections import deque
from collections.abc import Mapping, Sequence


class Grant:
    def __init__(self, holding: int = 0) -> None:
        self.budget = self.promised = self._holding = holding
        self.serial = 0
        self.is_stuck = False
        """Then nobody is promised what it owes."""
        self._unseen: deque[tuple[int, int]] = deque()  # serials and budgets, which fall

    @property
    def charge(self) -> int:
        """The most that it can have resident, whatever messages are still on their way."""
        return max(self._holding, self.budget, self._unseen[0][1] if self._unseen else 0)

    def hear(self, serial: int, holding: int) -> None:
        self._holding = holding
        while self._unseen and self._unseen[0][0] <= serial:
            self._unseen.popleft()

    def set(self, budget: int) -> None:
        if budget == self.budget:
            return
        self.serial += 1
        self.budget = budget
        while self._unseen and self._unseen[-1][1] <= budget:
            self._unseen.pop()
        self._unseen.append((self.serial, budget))


def fund(capacity: int, targets: Mapping[Grant, int]) -> None:
    """Bring each budget as near to its target as is safe now. The first are served first."""
    free = capacity - sum(grant.charge for grant in targets)
    coming = sum(max(0, g.charge - target) for g, target in targets.items() if not g.is_stuck)
    for grant, target in targets.items():
        charge = grant.charge
        lacking = max(0, target - charge)
        now, soon = min(lacking, max(0, free)), min(lacking, max(0, free + coming))
        free, coming = free - now, coming - (soon - now)
        grant.set(min(target, charge + now))
        grant.promised = min(target, charge + soon)


def fair_shares(room: int, wishes: Sequence[int]) -> list[int]:
    """Equal shares, where what a modest one leaves goes to the others."""
    shares, left = [0] * len(wishes), max(0, room)
    for done, index in enumerate(sorted(range(len(wishes)), key=wishes.__getitem__)):
        shares[index] = min(wishes[index], left // (len(wishes) - done))
        left -= shares[index]
    return shares
