"""The growing buffers of one model's caches, and which of their pages are resident."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Protocol

from overspill._base.sizes import GRANULE
from overspill.memory.budget import Charge, Tally
from overspill.memory.space import Buffer
from overspill.policy.budget import even_shares
from overspill.torch.runtime import Annex, Lease

_PASSES_TO_TAKE_OVER = 8
_PASSES_BETWEEN_REVIEWS = 64
_LEAST_GAIN = 1 / 16


class User(Protocol):
    def give_way(self) -> None: ...


class Tapes:
    """They get what the weights leave of the budget: a byte of either is read once for a token.

    Each has its start resident, so that the link has work in every layer. One that is no longer
    used is kept for the next cache, since host pages are slow to make.
    """

    def __init__(self, annex: Annex, layers_read_directly: set[int]) -> None:
        self.annex = annex
        self.layers_read_directly = layers_read_directly
        self.users: weakref.WeakSet[User] = weakref.WeakSet()
        self._ordinary = Tally()
        self._room = max(0, annex.space.budget.limit - annex.pager.weight_bytes()[0])
        self._buffers: list[Buffer] = []
        self._spare: deque[Buffer] = deque()
        self._last_user = self._passes = 0

    def lease(self, capacity: int) -> tuple[Buffer, Lease]:
        with self.annex.lock:
            while self._spare and self._spare[0].capacity < capacity:
                self._free_one()
            if not self._spare:
                self._buffers.append(self.annex.space.reserve(capacity, GRANULE))
                self._spare.append(self._buffers[-1])
            buffer, lease = self._spare.popleft(), Lease(self.annex)
            weakref.finalize(lease, self._spare.append, buffer).atexit = False
            self.annex.fence.enter()
        return buffer, lease

    def claim(self, nbytes: int, layers: int) -> Charge | None:
        """Ordinary memory for one of so many layers, if there is room."""
        with self.annex.lock:
            if nbytes > self._room // layers:
                return None
            if nbytes > self._left() and any(buffer.fast_bytes for buffer in self._spare):
                self.free_spare()
            if nbytes > self._left():
                return None
            claim = Charge(nbytes, self._ordinary, self.annex.space.budget.unpaged)
            self.annex.space.budget.note_peak()
            return claim

    def grow(self, buffer: Buffer, size: int, layers: int) -> None:
        """It may have resident an even share among `layers`. With 0, no new page is."""
        with self.annex.lock:
            share = min(self._room // layers, buffer.fast_bytes + self._left()) if layers else 0
            try:
                buffer.grow(size, share)
            finally:
                self._count()

    def note_pass(self, user: User, buffers: Sequence[Buffer]) -> None:
        """A cache that has been read several times in a row takes the room from the others."""
        self._passes = self._passes + 1 if id(user) == self._last_user else 1
        self._last_user = id(user)
        if self._passes % _PASSES_BETWEEN_REVIEWS != _PASSES_TO_TAKE_OVER or not self._room:
            return
        with self.annex.lock:
            gain = sum(_shares(self._room, buffers).values()) - sum(b.fast_bytes for b in buffers)
            if gain <= sum(buffer.slow_bytes for buffer in buffers) * _LEAST_GAIN:
                return
            self.free_spare()
            self._make_way(but_for=user)
            room = self._room - self._ordinary.total
            shares = _shares(room, buffers)
            others = [buffer for buffer in self._buffers if buffer not in shares]
            self._shrink(others, room - sum(shares.values()))
            self.annex.move(shares)

    def set_room(self, room: int) -> None:
        self._room = room
        if self._fast_bytes() + self._ordinary.total > room:
            self.free_spare()
            self._make_way()
            self._shrink(self._buffers, room - self._ordinary.total)

    def free_spare(self) -> None:
        with self.annex.lock:
            while self._spare:
                self._free_one()

    def _left(self) -> int:
        taken = self._fast_bytes() + self._ordinary.total
        return min(self._room - taken, self.annex.space.budget.room())

    def _make_way(self, but_for: User | None = None) -> None:
        for user in list(self.users):
            if user is not but_for:
                user.give_way()

    def _shrink(self, buffers: Sequence[Buffer], room: int) -> None:
        shares = even_shares(room, [buffer.fast_bytes for buffer in buffers])
        self.annex.move(dict(zip(buffers, shares, strict=True)))

    def _free_one(self) -> None:
        self._spare[0].free()
        self._buffers.remove(self._spare.popleft())
        self._count()

    def _fast_bytes(self) -> int:
        return sum(buffer.fast_bytes for buffer in self._buffers)

    def _count(self) -> None:
        self.annex.space.budget.counters.cache_bytes = sum(buffer.size for buffer in self._buffers)


def _shares(room: int, buffers: Sequence[Buffer]) -> dict[Buffer, int]:
    return dict(zip(buffers, even_shares(room, [buffer.size for buffer in buffers]), strict=True))
