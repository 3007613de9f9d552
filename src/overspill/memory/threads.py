"""This module keeps other threads from launching on pages that are unmapped for a moment.

A call that unmaps keeps the GIL, so no other thread begins a native call meanwhile. Before it
unmaps, `native/core/cuda/drain.c` waits until all other threads are asleep, Python's or not.
"""

import time
from collections.abc import Callable, Sequence
from ctypes import c_uint64

from overspill.memory.native import ThreadBusyError, Threads

_PATIENCE_MS = 300  # OpenMP's and OpenBLAS's workers spin for up to 200 ms after their last task.
_RETRY_MS = 2
_BACKOFF_SECONDS, _REQUIRED_SECONDS = 2.0, 60.0


class ThreadGate:
    def __init__(self) -> None:
        self.other_contexts: Callable[[], Sequence[int]] = tuple
        """It gives the contexts, besides the primary one, whose work can reach the pages."""
        self._backs_off_until = 0.0

    def call(self, unmap: Callable[[Threads], object], *, is_required: bool) -> None:
        """Make a call of `native.exclusive_core`, or raise `ThreadBusyError`."""
        deadline = time.monotonic() + _REQUIRED_SECONDS * is_required
        while not self._try(unmap):
            if time.monotonic() >= deadline:
                raise ThreadBusyError(
                    "Pages cannot move while another thread is running in a native call, which "
                    "might launch work on them. Let that call return, and try again. If a "
                    "library's idle threads spin, as with OMP_WAIT_POLICY=active, let them sleep."
                )
            time.sleep(_RETRY_MS / 1e3)

    def _try(self, unmap: Callable[[Threads], object]) -> bool:
        """Try once. After a failure, tries are short for a while, since each holds the GIL."""
        is_patient, contexts = time.monotonic() >= self._backs_off_until, self.other_contexts()
        listed = (c_uint64 * len(contexts))(*contexts)
        try:
            unmap(Threads(_PATIENCE_MS if is_patient else _RETRY_MS, listed, len(contexts)))
        except ThreadBusyError:
            if is_patient:
                self._backs_off_until = time.monotonic() + _BACKOFF_SECONDS
            return False
        self._backs_off_until = 0.0
        return True
