"""Counting ordinary memory against a budget."""


class Tally:
    """It takes no lock, since claims end in finalizers. A race can only spoil a count."""

    __slots__ = ("total",)

    def __init__(self) -> None:
        self.total = 0


class Claim:
    """It counts for as long as it lives."""

    __slots__ = ("_nbytes", "_tallies")

    def __init__(self, nbytes: int, *tallies: Tally) -> None:
        self._nbytes, self._tallies = nbytes, tallies
        for tally in tallies:
            tally.total += nbytes

    def __del__(self) -> None:
        for tally in self._tallies:
            tally.total -= self._nbytes
