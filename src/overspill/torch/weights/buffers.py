"""This module frees each backing buffer of an offloaded model when its last weight dies."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Callable

from overspill.memory.native import BusyError
from overspill.memory.space import Buffer
from overspill.torch.backends import Backend

DEFERRED: set[BackingBuffers] = set()
"""These have buffers that could not be freed at the moment when their last weight died."""
os.register_at_fork(after_in_child=DEFERRED.clear)


def free_deferred() -> None:
    for buffers in list(DEFERRED):
        buffers.free_dead()


class BackingBuffers:
    def __init__(self, backend: Backend, lock: threading.Lock, close: Callable[[], None]) -> None:
        """No buffer is freed while another thread holds `lock`. `close` frees all that is left."""
        self.by_block: dict[int, Buffer] = {}
        self._backend, self._lock, self._close = backend, lock, close
        self._holds: Counter[int] = Counter()
        self._dead: list[Buffer] = []

    def hold(self, block: int) -> None:
        self._holds[block] += 1

    def let_go(self, block: int) -> None:
        """The garbage collector calls this, in any thread and at any moment."""
        self._holds[block] -= 1
        if not self._holds[block]:
            del self._holds[block]
            if block in self.by_block:
                self._dead.append(self.by_block.pop(block))
            DEFERRED.add(self)
            self.free_dead()

    def free_dead(self) -> None:
        if self._backend.is_capturing() or self._lock.locked():  # draining would spoil a capture
            return
        with self._lock, contextlib.suppress(BusyError):
            if not self._holds:
                self._close()
            while self._dead:
                self._dead[0].free()
                del self._dead[0]
            DEFERRED.discard(self)
