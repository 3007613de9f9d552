"""Keeping other threads' launches off pages that are unmapped for a moment.

A call that unmaps keeps the GIL, so no other thread begins a native call meanwhile. Before it
unmaps, `native/cuda_threads.c` waits for those that are inside one.
"""

import contextlib
import itertools
import operator
import sys
import time
from collections.abc import Callable, Sequence
from ctypes import c_uint64
from pathlib import Path

from overspill.memory.native import ThreadBusyError, Threads

_ALL_THREADS_MS, _PYTHON_THREADS_MS, _RETRY_MS = 20, 200, 2
_BACKOFF_SECONDS, _REQUIRED_SECONDS = 2.0, 60.0
_AUTOGRAD = b"pt_autograd"


class Gate:
    def __init__(self) -> None:
        self.other_contexts: Callable[[], Sequence[int]] = tuple
        """Those whose work can reach the pages too."""
        self._backs_off_until = 0.0

    def call(self, unmap: Callable[[Threads | None], object], *, is_required: bool) -> None:
        """Make a call of `native.exclusive_core`, or raise `ThreadBusyError`."""
        if len(sys._current_frames()) == 1:
            unmap(None)
            return
        deadline = time.monotonic() + _REQUIRED_SECONDS * is_required
        while not self._try(unmap):
            if time.monotonic() >= deadline:
                raise ThreadBusyError(
                    "Pages cannot move while another thread is running in a native call, which "
                    "might launch work on them. Let that call return, and try again."
                )
            time.sleep(_RETRY_MS / 1e3)

    def _try(self, unmap: Callable[[Threads | None], object]) -> bool:
        """A library's own threads may spin for ever, so only the first attempt waits for them.

        After a failure, attempts are short for a while, since each stops all Python threads.
        """
        is_patient, contexts = time.monotonic() >= self._backs_off_until, self.other_contexts()
        for patience, ignored in ((_ALL_THREADS_MS, list), (_PYTHON_THREADS_MS, _library_threads)):
            with contextlib.suppress(ThreadBusyError):
                lists = (*_counted(ignored()), *_counted(contexts))
                unmap(Threads(patience if is_patient else _RETRY_MS, *lists))
                self._backs_off_until = 0.0
                return True
        if is_patient:
            self._backs_off_until = time.monotonic() + _BACKOFF_SECONDS
        return False


def _library_threads() -> list[int]:
    """Return the ids of the threads that are known to be neither Python's nor autograd's."""
    ids = set()
    with contextlib.suppress(OSError):  # a thread has exited, and the next attempt will do better
        tasks = Path("/proc/self/task").iterdir()
        ids = {int(t.name) for t in tasks if not (t / "comm").read_bytes().startswith(_AUTOGRAD)}
    return list(ids - _python_threads())


def _python_threads() -> set[int]:
    """`threading` does not know them all. The number of a thread's CPU clock holds its id."""
    # No bytecode runs between listing the threads and asking about them, so none can end.
    threads = itertools.chain.from_iterable(map(operator.call, [sys._current_frames]))
    return {~(clock >> 3) for clock in list(map(time.pthread_getcpuclockid, threads))}


def _counted(values: Sequence[int]) -> tuple[object, int]:
    return (c_uint64 * len(values))(*values), len(values)
