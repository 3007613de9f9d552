"""The free stretches of an address range that has no end."""

from bisect import bisect


class Gaps:
    def __init__(self) -> None:
        self.end = 0
        """All from here on is free."""
        self._gaps: list[tuple[int, int]] = []  # start and stop, rising, none touching the next

    def take(self, size: int) -> int:
        """The lowest that fits, since the start of a range is what is resident."""
        for index, (start, stop) in enumerate(self._gaps):
            if stop - start >= size:
                self._gaps[index : index + 1] = [(start + size, stop)] * (stop - start > size)
                return start
        self.end += size
        return self.end - size

    def give_back(self, start: int, size: int) -> None:
        gaps, stop = self._gaps, start + size
        index = bisect(gaps, (start, stop))
        if index < len(gaps) and gaps[index][0] == stop:
            stop = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == start:
            index -= 1
            start = gaps.pop(index)[0]
        if stop == self.end:
            self.end = start
        else:
            gaps.insert(index, (start, stop))
