"""This is a first-fit allocator of offsets, in an address range that has no end."""

from bisect import bisect


class FreeRanges:
    def __init__(self) -> None:
        self.end = 0
        """Everything from here on is free."""
        self._gaps: list[tuple[int, int]] = []  # start and stop, rising, none touching the next

    def allocate(self, size: int) -> int:
        """Return the lowest offset that fits, since the start of a range is what is resident."""
        for index, (start, stop) in enumerate(self._gaps):
            if stop - start >= size:
                self._gaps[index : index + 1] = [(start + size, stop)] * (stop - start > size)
                return start
        self.end += size
        return self.end - size

    def free(self, start: int, size: int) -> None:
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
