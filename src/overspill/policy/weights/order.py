"""Learning the order in which a call reads its operands. A wrong forecast only costs time."""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)

_KINDS_REMEMBERED = 256
_LONGEST_TRACE = 1 << 16


class OrderPredictor(Generic[Item]):
    """Calls are told apart by their entry: an encoder's first read is not its decoder's."""

    def __init__(self, guess: Sequence[Item]) -> None:
        self._guess = list(guess)
        self._latest: dict[Hashable, list[Item]] = {}
        self._forecasts: dict[Hashable, list[Item]] = {}
        self._entry: Hashable = None
        self.trace: list[Item] = []
        """What the current call has read so far."""

    def begin(self, entry: Hashable) -> Sequence[Item] | None:
        """Start a call, and return what it is expected to read, if its like was seen before."""
        if self.trace:
            self._remember()
        self._entry, self.trace = entry, []
        return self._forecasts.get(entry)

    def record(self, item: Item) -> None:
        if len(self.trace) < _LONGEST_TRACE:
            self.trace.append(item)

    def guess(self, first: Item | None = None) -> Sequence[Item]:
        """What a call never seen before may read, from `first` if that is in the guess."""
        return self._guess[self._guess.index(first) :] if first in self._guess else self._guess

    def after(self, item: Item) -> Sequence[Item]:
        """If the call, which has just read `item`, is in a loop: the rest of this round."""
        for index in range(len(self.trace) - 2, -1, -1):
            if self.trace[index] == item:
                return self.trace[index + 1 : -1]
        return []

    def _remember(self) -> None:
        previous = self._latest.pop(self._entry, self.trace)
        self._latest[self._entry] = self.trace
        if previous == self.trace:
            if self._forecasts.get(self._entry) != self.trace:  # else its schedule is used again
                self._forecasts[self._entry] = self.trace
        else:
            # Fetching what only some calls read, such as an expert, would waste the link.
            steady = set(previous)
            self._forecasts[self._entry] = [item for item in self.trace if item in steady]
        if len(self._latest) > _KINDS_REMEMBERED:
            oldest = next(iter(self._latest))
            del self._latest[oldest], self._forecasts[oldest]
