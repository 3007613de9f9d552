"""This module gives streams, events and copies on one GPU to code that has no framework."""

import contextlib
import os
import weakref
from collections.abc import Collection, Iterable
from ctypes import byref, c_uint64

from overspill._base.errors import OverspillError
from overspill.memory.driver import Driver

Run = tuple[int, int, bool]
"""A run is an offset and a size that lie in one tier, and whether they are resident. The driver
judges the tier of a whole copy by its first byte, so each run needs a call of its own."""

_NON_BLOCKING, _TIMED, _UNTIMED = 1, 0, 2
_PORTABLE = 1


class Gpu:
    """A Gpu calls the driver in the primary context, which PyTorch, CuPy and Numba use too.

    What it makes is destroyed when it is closed or collected.
    """

    def __init__(self, driver: Driver, ordinal: int) -> None:
        self.driver, self.ordinal = driver, ordinal
        self.handle = driver.ask("cuDeviceGet", ordinal)
        self.context = driver.make("cuDevicePrimaryCtxRetain", self.handle)
        self._owned: list[tuple[str, int]] = []
        arguments = (driver, self.handle, self.context, self._owned, os.getpid())
        self.close = weakref.finalize(self, _close, *arguments)
        self.close.atexit = False

    def call(self, name: str, *arguments: object) -> None:
        if self.driver.current_context() == self.context:
            return self.driver.call(name, *arguments)
        with self.driver.pushed(self.context):
            return self.driver.call(name, *arguments)

    def own(self, make: str, destroy: str, *arguments: object) -> int:
        self.call(make, byref(made := c_uint64()), *arguments)
        self._owned.append((destroy, made.value))
        return made.value

    def allocate(self, size: int) -> int:
        return self.own("cuMemAlloc_v2", "cuMemFree_v2", size)

    def pinned(self, size: int) -> int:
        """Allocate host memory that every GPU's copies can use."""
        return self.own("cuMemHostAlloc", "cuMemFreeHost", size, _PORTABLE)

    def stream(self) -> int:
        return self.own("cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING)

    def event(self, *, timed: bool = False) -> int:
        return self.own("cuEventCreate", "cuEventDestroy_v2", _TIMED if timed else _UNTIMED)

    def record(self, event: int, stream: int) -> None:
        self.call("cuEventRecord", event, stream)

    def wait(self, stream: int | None, event: int) -> None:
        """Make a stream wait for an event. None is every stream, or before CUDA 12.5 the host."""
        if stream is not None:
            self.call("cuStreamWaitEvent", stream, event, 0)
        elif self.driver.has("cuCtxWaitEvent"):
            self.call("cuCtxWaitEvent", self.context, event)
        else:
            self.call("cuEventSynchronize", event)

    def wait_for_streams(self, stream: int, others: Collection[int | None], event: int) -> None:
        """Make a stream wait for the work now on others, through an event. None is every stream."""
        if None not in others:
            for other in others:
                self.call("cuEventRecord", event, other)
                self.wait(stream, event)
        elif self.driver.has("cuCtxRecordEvent"):
            self.call("cuCtxRecordEvent", self.context, event)
            self.wait(stream, event)
        else:
            self.call("cuCtxSynchronize")

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        self.call("cuMemcpyAsync", to, source, size, stream)

    def copy_runs(self, to: int, source: int, runs: Iterable[Run], stream: int) -> None:
        for offset, size, _ in runs:
            self.copy(to + offset, source + offset, size, stream)

    def zero_runs(self, start: int, runs: Iterable[Run], stream: int) -> None:
        for offset, size, _ in runs:
            self.call("cuMemsetD8Async", start + offset, 0, size, stream)

    def finish(self, stream: int) -> None:
        self.call("cuStreamSynchronize", stream)


def _close(driver: Driver, gpu: int, context: int, owned: list[tuple[str, int]], pid: int) -> None:
    if os.getpid() == pid:
        with contextlib.suppress(OverspillError):  # A kernel that faulted has spoilt the context.
            with driver.pushed(context):
                for destroy, made in reversed(owned):
                    driver.call(destroy, made)
            driver.call("cuDevicePrimaryCtxRelease_v2", gpu)
