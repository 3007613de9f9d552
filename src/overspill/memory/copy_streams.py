"""This is the two-way half of the pipeline, for slots that are written back.

Array sweeps and copies between GPUs use it. The caller owns the slots' memory, which may be on a
GPU or pinned. Slots that are only read come from the core's ring, through `Pipeline`.
"""

import contextlib
import time
from collections.abc import Collection, Iterator, Sequence
from ctypes import byref, c_float

from overspill.memory import tracing
from overspill.memory.budget import ClientCounters
from overspill.memory.gpu import Gpu, Run
from overspill.memory.native import Event
from overspill.memory.tracing import RecordType


class TwoWayPipeline:
    """It has a copy stream for each direction, and two events for each slot. No call blocks.

    A slot goes through `fetch`, `acquire`, `release`, `write_back` and `recycle`. The slots are
    filled by `fetcher`, and used and written back by `gpu`, which may be the same.
    """

    def __init__(self, fetcher: Gpu, gpu: Gpu, slots: int, counters: ClientCounters) -> None:
        self._fetcher, self._gpu, self._counters = fetcher, gpu, counters
        self.fetch_stream, self.write_stream = fetcher.stream(), gpu.stream()
        self.filled = [fetcher.event() for _ in range(slots)]
        self.emptied = [gpu.event() for _ in range(slots)]
        self.timer: StreamTimer | None = None

    def fetch(self, slot: int, to: int, source: int, runs: Sequence[Run]) -> None:
        """Queue the copies of those runs into a slot."""
        with self._timed(self.fetch_stream, RecordType.FETCHED, source, runs):
            self._fetcher.copy_runs(to, source, runs, self.fetch_stream)
        self._fetcher.record(self.filled[slot], self.fetch_stream)
        self._counters.chunk_bytes += _link_bytes(runs)

    def acquire(self, slot: int, stream: int, address: int = 0, size: int = 0) -> None:
        """Make a stream wait until the slot is filled. A trace shows the stall at that address."""
        with self._timed(stream, RecordType.STALLED, address, [(0, size, True)]):
            self._gpu.wait(stream, self.filled[slot])

    def release(self, slot: int, users: Collection[int | None]) -> None:
        """Order the slot's write-back after the work that is now on those streams."""
        self._gpu.wait_for_streams(self.write_stream, users, self.emptied[slot])

    def write_back(self, slot: int, to: int, source: int, runs: Sequence[Run]) -> None:
        """Queue the copies of those runs, if any, out of a slot."""
        with self._timed(self.write_stream, RecordType.SENT, to, runs):
            self._gpu.copy_runs(to, source, runs, self.write_stream)
        self._gpu.record(self.emptied[slot], self.write_stream)
        self._counters.sent_bytes += _link_bytes(runs)

    def recycle(self, slot: int) -> None:
        """Order later fetches after the slot's write-back."""
        self._fetcher.wait(self.fetch_stream, self.emptied[slot])

    def _timed(
        self, stream: int, kind: RecordType, start: int, runs: Sequence[Run]
    ) -> contextlib.AbstractContextManager[None]:
        if not (self.timer and runs):
            return contextlib.nullcontext()
        size = sum(size for _, size, _ in runs)
        return self.timer.around(stream, Event(kind, start + runs[0][0], size, _link_bytes(runs)))


class StreamTimer:
    """A stream timer adds events to the trace, with the times at which the GPU ran them."""

    def __init__(self, gpu: Gpu, idle_stream: int) -> None:
        self._gpu = gpu
        self._pending: list[tuple[Event, int, int]] = []
        self._epoch = self._timestamp(idle_stream)
        gpu.finish(idle_stream)
        self._epoch_ns = time.monotonic_ns()

    @contextlib.contextmanager
    def around(self, stream: int, event: Event) -> Iterator[None]:
        start = self._timestamp(stream)
        yield
        self._pending.append((event, start, self._timestamp(stream)))

    def report(self) -> None:
        for event, start, end in self._pending:
            self._gpu.call("cuEventSynchronize", end)
            event.start_ns = self._epoch_ns + self._elapsed_ns(self._epoch, start)
            event.duration_ns = self._elapsed_ns(start, end)
            tracing.record(event)
        self._pending.clear()

    def _timestamp(self, stream: int) -> int:
        self._gpu.record(event := self._gpu.event(timed=True), stream)
        return event

    def _elapsed_ns(self, start: int, end: int) -> int:
        self._gpu.call("cuEventElapsedTime", byref(milliseconds := c_float()), start, end)
        return max(0, round(milliseconds.value * 1e6))


def _link_bytes(runs: Sequence[Run]) -> int:
    return sum(size for _, size, is_resident in runs if not is_resident)
