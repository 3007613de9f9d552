"""This module predicts the order in which weights are read. A wrong prediction only costs time."""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

Read = TypeVar("Read", bound=Hashable)

_KINDS_REMEMBERED = 256
_LONGEST_TRACE = 1 << 16
_LONGEST_ROUND = 1 << 12


class OrderPredictor(Generic[Read]):
    """A predictor tells passes apart by their entry, such as an encoder's and a decoder's."""

    def __init__(self, guess: Sequence[Read]) -> None:
        self._guess = list(guess)
        self._latest: dict[Hashable, list[Read]] = {}
        self._predicted: dict[Hashable, list[Read]] = {}
        self._entry: Hashable = None
        self._is_prompt, self._earlier_reads = False, 0
        self.trace: list[Read] = []
        """The current pass has made these reads so far."""

    @property
    def reads(self) -> int:
        """Return how many reads all passes have made."""
        return self._earlier_reads + len(self.trace)

    def begin(self, entry: Hashable, *, is_prompt: bool = False) -> Sequence[Read] | None:
        """Start a pass, and return its predicted order, if its like was seen before."""
        if self.trace:
            self._earlier_reads += len(self.trace)
            self._remember()
        elif self._entry is not None:  # it read only sparsely
            self._predicted.setdefault(self._entry, [])
        self._entry, self.trace, self._is_prompt = entry, [], is_prompt
        return self._predicted.get(entry)

    def record(self, read: Read) -> None:
        if len(self.trace) < _LONGEST_TRACE:
            self.trace.append(read)

    def guess(self, first: Read | None = None) -> Sequence[Read]:
        """Return what a new kind of pass may read, from `first` if that is in the guess."""
        return self._guess[self._guess.index(first) :] if first in self._guess else self._guess

    def after(self, read: Read) -> Sequence[Read]:
        """Return what followed the previous time that the pass made the read that it just made."""
        for index in range(len(self.trace) - 2, -1, -1):
            if self.trace[index] == read:
                return self.trace[index + 1 : -1]
        return []

    def next_round(self, read: Read) -> Sequence[Read]:
        """Record a read of an endless loop, and predict the reads up to and with its next turn.

        This is for read-ahead that knows of no passes, and runs on from each into the next.
        """
        self.trace = [*(self.trace or self._guess)[-_LONGEST_ROUND:], read]
        return [*self.after(read), read] if read in self.trace[:-1] else []

    def _remember(self) -> None:
        previous = self._latest.pop(self._entry, self.trace)
        self._latest[self._entry] = self.trace
        if previous == self.trace or self._is_prompt:  # a prompt chooses most experts again
            if self._predicted.get(self._entry) != self.trace:  # else its schedule is used again
                self._predicted[self._entry] = self.trace
        else:
            # Fetching what only some passes read, such as an expert, would waste the link.
            steady = set(previous)
            self._predicted[self._entry] = [read for read in self.trace if read in steady]
        if len(self._latest) > _KINDS_REMEMBERED:
            oldest = next(iter(self._latest))
            del self._latest[oldest], self._predicted[oldest]
