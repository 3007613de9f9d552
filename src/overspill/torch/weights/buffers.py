"""The buffers of one offloaded model, each of which lives as long as a weight in it does."""

from __future__ import annotations

import contextlib
import os
import threading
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
    def __init__(self, target: Target, lock: threading.Lock, close: Callable[[], None]) -> None:
        """No buffer is freed while another holds `lock`. `close` frees all that is left."""
        self.buffers: dict[int, Buffer] = {}
        """By block."""
        self._target = target
        self._lock = lock
        self._close = close
        self._holds: Counter[int] = Counter()
        self._dead: list[Buffer] = []

    def hold(self, block: int) -> None:
        self._holds[block] += 1

    def let_go(self, block: int) -> None:
        """The garbage collector calls this, in any thread and at any moment."""
        self._holds[block] -= 1
        if not self._holds[block]:
            del self._holds[block]
            if block in self.buffers:
                self._dead.append(self.buffers.pop(block))
            _unsettled.add(self)
            self.collect()

    def collect(self) -> None:
        # Draining would invalidate a capture.
        if self._target.is_capturing() or self._lock.locked():
            return
        with self._lock, contextlib.suppress(BusyError):
            if not self._holds:
                self._close()
            while self._dead:
                self._dead[0].free()
                del self._dead[0]
            _unsettled.discard(self)
