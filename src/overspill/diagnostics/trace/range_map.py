"""This module maps ranges of addresses to values."""

from bisect import bisect_left, bisect_right
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class RangeMap(Generic[_Value]):
    """A RangeMap holds disjoint half-open ranges. A new range replaces whatever it covers."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._entries: list[tuple[int, int, _Value]] = []

    def set(self, start: int, end: int, value: _Value | None) -> None:
        """Give a range a value, or clear it if `value` is None."""
        if start >= end:
            return
        where = self._touching(start, end)
        old = self._entries[where]
        new = [] if value is None else [(start, end, value)]
        if old and old[0][0] < start:
            new.insert(0, (old[0][0], start, old[0][2]))
        if old and old[-1][1] > end:
            new.append((end, old[-1][1], old[-1][2]))
        self._entries[where] = new
        self._starts[where] = [entry[0] for entry in new]

    def within(self, start: int, end: int) -> list[tuple[int, int, _Value]]:
        """Return the entries that overlap a range, in order and clipped to it."""
        entries = self._entries[self._touching(start, end)] if start < end else []
        return [(max(start, first), min(end, last), value) for first, last, value in entries]

    def _touching(self, start: int, end: int) -> slice:
        first = bisect_right(self._starts, start)
        if first and self._entries[first - 1][1] > start:
            first -= 1
        return slice(first, bisect_left(self._starts, end))
