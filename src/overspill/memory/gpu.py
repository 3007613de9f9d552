"""Streams, events and copies on one GPU, for code that cannot count on a framework."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections.abc import Iterator
from ctypes import byref, c_float, c_uint64

from overspill._base.errors import OverspillError
from overspill.memory import tracing
from overspill.memory.driver import Driver
from overspill.memory.native import Event

_NON_BLOCKING, _TIMED, _UNTIMED = 1, 0, 2
_PORTABLE = 1


class Gpu:
    """Its calls are made in the primary context, which PyTorch, CuPy and Numba use too."""

    def __init__(self, driver: Driver, ordinal: int) -> None:
        self.driver = driver
        self.ordinal = ordinal
        self.handle = driver.ask("cuDeviceGet", ordinal)
        self.context = driver.make("cuDevicePrimaryCtxRetain", self.handle)
        self._undo: list[tuple[str, int]] = []
        arguments = (driver, self.handle, self.context, self._undo, os.getpid())
        self.close = weakref.finalize(self, _close, *arguments)
        """It destroys what was made through `own`."""
        self.close.atexit = False

    def call(self, name: str, *arguments: object) -> None:
        _call_in(self.driver, self.context, name, *arguments)

    def own(self, make: str, destroy: str, *arguments: object) -> int:
        made = c_uint64()
        self.call(make, byref(made), *arguments)
        self._undo.append((destroy, made.value))
        return made.value

    def allocate(self, size: int) -> int:
        return self.own("cuMemAlloc_v2", "cuMemFree_v2", size)

    def pinned(self, size: int) -> int:
        """Host memory that every GPU's copies can use."""
        return self.own("cuMemHostAlloc", "cuMemFreeHost", size, _PORTABLE)

    def stream(self) -> int:
        return self.own("cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING)

    def has(self, stream: int) -> bool:
        """Every GPU has the default streams."""
        self.call("cuStreamGetCtx", stream, byref(context := c_uint64()))
        return context.value == self.context

    def event(self, *, timed: bool = False) -> int:
        return self.own("cuEventCreate", "cuEventDestroy_v2", _TIMED if timed else _UNTIMED)

    def record(self, event: int, stream: int) -> None:
        self.call("cuEventRecord", event, stream)

    def wait(self, stream: int, event: int) -> None:
        self.call("cuStreamWaitEvent", stream, event, 0)

    def wait_for_all(self, stream: int, event: int) -> None:
        """Put the stream's later work behind all that is queued in the context now, by means of
        the event. Before CUDA 12.5 it is the host that waits, here and in `all_wait`."""
        if self.driver.has("cuCtxRecordEvent"):
            self.call("cuCtxRecordEvent", self.context, event)
            self.wait(stream, event)
        else:
            self.call("cuCtxSynchronize")

    def all_wait(self, event: int) -> None:
        """Put all later work in the context behind the event."""
        if self.driver.has("cuCtxWaitEvent"):
            self.call("cuCtxWaitEvent", self.context, event)
        else:
            self.call("cuEventSynchronize", event)

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        self.call("cuMemcpyAsync", to, source, size, stream)

    def finish(self, stream: int) -> None:
        self.call("cuStreamSynchronize", stream)

    def free_and_total(self) -> tuple[int, int]:
        free, total = c_uint64(), c_uint64()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value


class Stopwatch:
    """Times stretches of streams for a trace. Without one it does nothing."""

    def __init__(self, gpu: Gpu, idle_stream: int) -> None:
        self._gpu = gpu
        self._stretches: list[tuple[Event, int, int]] = []
        self._epoch = self._mark(idle_stream) if tracing.is_on() else 0
        if self._epoch:
            gpu.finish(idle_stream)
        self._epoch_ns = time.monotonic_ns()

    def around(self, stream: int, *event: int) -> contextlib.AbstractContextManager[None]:
        return self._around(stream, Event(*event)) if self._epoch else contextlib.nullcontext()

    def report(self) -> None:
        for event, start, end in self._stretches:
            self._gpu.call("cuEventSynchronize", end)
            event.start_ns = self._epoch_ns + self._between(self._epoch, start)
            event.duration_ns = self._between(start, end)
            tracing.record(event)
        self._stretches.clear()

    @contextlib.contextmanager
    def _around(self, stream: int, event: Event) -> Iterator[None]:
        start = self._mark(stream)
        yield
        self._stretches.append((event, start, self._mark(stream)))

    def _mark(self, stream: int) -> int:
        self._gpu.record(event := self._gpu.event(timed=True), stream)
        return event

    def _between(self, start: int, end: int) -> int:
        self._gpu.call("cuEventElapsedTime", byref(milliseconds := c_float()), start, end)
        return max(0, round(milliseconds.value * 1e6))


def _call_in(driver: Driver, context: int, name: str, *arguments: object) -> None:
    if driver.current_context() == context:
        driver.call(name, *arguments)
        return
    driver.call("cuCtxPushCurrent_v2", context)
    try:
        driver.call(name, *arguments)
    finally:
        driver.make("cuCtxPopCurrent_v2")


def _close(
    driver: Driver, handle: int, context: int, undo: list[tuple[str, int]], pid: int
) -> None:
    if os.getpid() != pid:
        return
    with contextlib.suppress(OverspillError):  # a kernel that faulted has spoilt the context
        for name, made in reversed(undo):
            _call_in(driver, context, name, made)
        driver.call("cuDevicePrimaryCtxRelease_v2", handle)
