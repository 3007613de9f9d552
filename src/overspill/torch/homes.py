"""The buffers of one offloaded model, each of which lives as long as a weight in it does."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable

from overspill.memory.native import BusyError
from overspill.memory.space import Buffer
from overspill.torch.targets import Target

_unsettled: set[Homes] = set()
os.register_at_fork(after_in_child=_unsettled.clear)


def collect_all() -> None:
    """Free what could not be freed at the moment its last weight died."""
    for homes in list(_unsettled):
        homes.collect()


class Homes:
    def __init__(self, target: Target, on_empty: Callable[[], None]) -> None:
        self.buffers: dict[int, Buffer] = {}
        """By block."""
        self._target = target
        self._on_empty: Callable[[], None] | None = on_empty
        self._holds: Counter[int] = Counter()
        self._dead: list[Buffer] = []

    def hold(self, block: int) -> None:
        self._holds[block] += 1

    def let_go(self, block: int) -> None:
        self._holds[block] -= 1
        if not self._holds[block]:
            del self._holds[block]
            if block in self.buffers:
                self._dead.append(self.buffers.pop(block))
            self.collect()

    def collect(self) -> None:
        """The garbage collector may call this at any moment, so it gives up where it must."""
        _unsettled.add(self)
        if self._target.is_capturing():  # draining would invalidate the capture
            return
        dead, self._dead = self._dead, []
        for buffer in dead:
            try:
                buffer.free()
            except BusyError:
                self._dead.append(buffer)
        if not self._holds and self._on_empty is not None:
            on_empty, self._on_empty = self._on_empty, None
            self._dead.clear()
            on_empty()
        if not self._dead:
            _unsettled.discard(self)
