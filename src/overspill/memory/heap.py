"""Many short-lived pieces in one growing buffer, so that a steady state maps nothing."""

from __future__ import annotations

from collections import deque

from overspill._base.sizes import ALIGNMENT, GIB, page_size, round_up
from overspill.memory.space import Buffer, OwnedSpace
from overspill.policy.paging.free_ranges import Gaps

_MOST_ADDRESSES = 1024 * GIB


class Heap:
    """What is resident of it is its start. `give_back` suits a finalizer; all else needs a lock."""

    def __init__(self, space: OwnedSpace) -> None:
        self.buffer: Buffer | None = None
        self._space = space
        self._gaps = Gaps()
        self._returned: deque[tuple[int, int]] = deque()

    @property
    def fast_bytes(self) -> int:
        return self.buffer.fast_bytes if self.buffer else 0

    @property
    def used_bytes(self) -> int:
        """Up to the end of its last piece."""
        while self._returned:
            self._gaps.give_back(*self._returned.popleft())
        return self._gaps.end

    def take(self, size: int, fast_bytes: int = 0) -> int:
        """Return an address. If the heap grows, up to `fast_bytes` of it are resident."""
        space, size = self._space, round_up(size, ALIGNMENT)
        if self.buffer is None:
            page = page_size(space.budget.limit // 8)
            capacity = min(_MOST_ADDRESSES, space.budget.limit + space.budget.host_limit)
            self.buffer = space.reserve(round_up(capacity, page), page)
        before = self.used_bytes
        start = self._gaps.take(size)
        try:
            if self._gaps.end > before:
                self.buffer.grow(self._gaps.end, fast_bytes)
        except BaseException:
            self._gaps.give_back(start, size)
            raise
        return self.buffer.address + start

    def give_back(self, address: int, size: int) -> None:
        assert self.buffer is not None
        self._returned.append((address - self.buffer.address, round_up(size, ALIGNMENT)))

    def holds(self, address: int) -> bool:
        return self.buffer is not None and 0 <= address - self.buffer.address < self.buffer.size

    def spills(self, address: int, size: int) -> bool:
        if self.buffer is None or not self.holds(address):
            return False
        return address + size > self.buffer.address + self.buffer.fast_bytes

    def free_if_empty(self) -> None:
        if self.buffer is not None and not self.used_bytes:
            self.buffer.free()
            self.buffer = None
