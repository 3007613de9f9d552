"""A heap serves many short-lived allocations from one buffer, so a steady state maps no pages."""

from collections import deque

from overspill._base.sizes import ALIGNMENT, GIB, page_size, round_up
from overspill.memory.space import Buffer, OwnedSpace
from overspill.policy.paging.free_ranges import FreeRanges

_MOST_ADDRESSES = 1024 * GIB


class Heap:
    """The start of a heap is resident. A finalizer may call `free`, and all else needs a lock."""

    def __init__(self, space: OwnedSpace) -> None:
        self.buffer: Buffer | None = None
        self._space = space
        self._ranges = FreeRanges()
        self._deferred_frees: deque[tuple[int, int]] = deque()

    @property
    def fast_bytes(self) -> int:
        return self.buffer.fast_bytes if self.buffer else 0

    @property
    def used_bytes(self) -> int:
        """Return the offset at which the last allocation ends."""
        while self._deferred_frees:
            self._ranges.free(*self._deferred_frees.popleft())
        return self._ranges.end

    def allocate(self, size: int, fast_bytes: int = 0) -> int:
        """Return an address. If the heap grows, up to `fast_bytes` of it are resident."""
        budget, size = self._space.budget, round_up(size, ALIGNMENT)
        if self.buffer is None:
            page = page_size(budget.limit // 8)
            capacity = min(_MOST_ADDRESSES, budget.limit + budget.host_limit)
            self.buffer = self._space.reserve(round_up(capacity, page), page)
        before = self.used_bytes
        start = self._ranges.allocate(size)
        try:
            if self._ranges.end > before:
                self.buffer.grow(self._ranges.end, fast_bytes)
        except BaseException:
            self._ranges.free(start, size)
            raise
        return self.buffer.address + start

    def free(self, address: int, size: int) -> None:
        assert self.buffer is not None
        self._deferred_frees.append((address - self.buffer.address, round_up(size, ALIGNMENT)))

    def holds(self, address: int) -> bool:
        return self.buffer is not None and 0 <= address - self.buffer.address < self.buffer.size

    def spills(self, address: int, size: int) -> bool:
        start = self.buffer.address if self.buffer else 0
        return self.holds(address) and address + size > start + self.fast_bytes

    def free_if_empty(self) -> None:
        if self.buffer is not None and not self.used_bytes:
            self.buffer.free()
            self.buffer = None
