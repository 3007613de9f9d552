"""These pipelines prefetch into staging slots on a copy stream, while other slots are in use.

`Pipeline` is for what is only read. Its stream, events and ring buffer are in
`native/core/pipeline.c`. Each pass fills the ring from its start, so a pass that repeats its reads
gets the same slot addresses again. `TwoWayPipeline` also writes slots back, for array sweeps and
copies between GPUs. Its caller owns the slots' memory, which may be on a GPU or pinned.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from ctypes import byref, c_float, c_uint64, c_void_p

from overspill._base.sizes import GRANULE
from overspill.memory import tracing
from overspill.memory.address_space import AddressSpace, Extent
from overspill.memory.budget import ClientCounters
from overspill.memory.gpu import Gpu, Run
from overspill.memory.native import Event, check, core
from overspill.memory.tracing import RecordType


class Pipeline:
    """A pipeline is for one thread at a time. Streams are CUDA handles, which the CPU ignores."""

    def __init__(self, space: AddressSpace) -> None:
        self.on_demand: set[Extent] = set()
        """Prefetching stops at each of these extents, until it is acquired."""
        self._space = space
        self._core = core()
        self._expected: deque[Extent] = deque()
        self._fetched: deque[tuple[Extent, c_void_p]] = deque()
        self._acquired: list[c_void_p] = []
        self._address = c_uint64()

    def can_stage(self, extent: Extent) -> bool:
        """Return whether part of the extent's buffer is spilled, and the ring can hold it."""
        buffer, offset, size = extent
        if not self._space.ring_address:  # the CPU's ring holds whole granules
            size += offset % GRANULE
        return buffer.slow_bytes > 0 and size <= self._space.ring_bytes

    def begin_pass(
        self, expected: Iterable[Extent], stream: int, *, every_stream: bool = False
    ) -> None:
        """Start to prefetch extents that can be staged, after the work queued on the stream."""
        self.end_pass()
        self._space.begin_staging(stream, every_stream)
        self._expected.extend(expected)
        self.release()

    def end_pass(self) -> None:
        """Empty every slot, and expect nothing more."""
        while self._acquired:
            check(self._core.ovs_ring_release(self._acquired[-1]))
            self._acquired.pop()
        self.cancel()

    def cancel(self) -> list[Extent]:
        """Drop the prefetches, and return the extents that were expected but not acquired."""
        rest = [*(extent for extent, _ in self._fetched), *self._expected]
        self._expected.clear()
        while self._fetched:
            self._drop_first()
        return rest

    def refetch(self, stream: int, *, every_stream: bool = False) -> None:
        """Drop the prefetches. The next `acquire` starts again, after the stream's work so far."""
        if self._fetched:
            self._expected.extend(self.cancel())
        self._space.begin_staging(stream, every_stream)

    def expect(self, extents: Iterable[Extent]) -> None:
        self._expected.extend(filter(self.can_stage, extents))

    def expects_more(self) -> bool:
        return bool(self._fetched or self._expected)

    def expects(self, extent: Extent) -> bool:
        return any(fetched == extent for fetched, _ in self._fetched) or extent in self._expected

    def begin_capture(self) -> None:
        """Let the next passes fork the copy stream into a CUDA graph's capture."""
        self.end_pass()
        self._core.ovs_ring_begin_capture(self._space.handle)

    def end_capture(self, stream: int) -> int:
        """Join the copy stream back, and return how many bytes each replay fetches."""
        self.end_pass()
        self._core.ovs_ring_end_capture(self._space.handle, stream, staged := c_uint64())
        return staged.value

    def replay(self, launch: Callable[[], None], stream: int) -> None:
        """Launch a graph that uses the slots, after their other users and before later fetches."""
        self.end_pass()
        self._core.ovs_ring_join(self._space.handle, stream)
        try:
            launch()
        finally:
            self._space.begin_staging(stream, False)

    def acquire(self, extent: Extent, stream: int) -> int:
        """Make the stream wait for the extent, and return where to read it until `release`.

        An operator with several operands acquires each. It gets the extent's own address for one
        that the others leave no room for.
        """
        fetched = self._fetched
        if not fetched or fetched[0][0] != extent:
            self._skip_to(extent)
            if not fetched:
                if self._expected and self._expected[0] == extent:
                    self._expected.popleft()
                self._acquired.append(c_void_p())
                return extent.address
        self._acquired.append(slot := fetched[0][1])
        fetched.popleft()
        if status := self._core.ovs_ring_acquire(slot, stream, self._address):
            check(status)
        return self._address.value

    def release(self, needed: Extent | None = None) -> None:
        """Give up the slot that was acquired last, once its readers are queued, and prefetch.

        With `needed`, this gives up nothing, and fetches that extent even if it is `on_demand`.
        """
        fetched, expected, acquired = self._fetched, self._expected, self._acquired
        if acquired and needed is None:
            if status := self._core.ovs_ring_release(acquired[-1]):
                check(status)
            acquired.pop()
        while expected:
            buffer, offset, size = extent = expected[0]
            if self.on_demand and extent in self.on_demand and (fetched or extent != needed):
                return
            if buffer.slow_bytes:  # else it has been freed or promoted
                # The slot is listed before it exists, so that Ctrl-C cannot leak it.
                fetched.append((extent, slot := c_void_p()))
                try:
                    if status := buffer.fetch(offset, size, slot):
                        check(status)
                finally:
                    if not slot:
                        fetched.pop()
                if not slot:
                    return
            expected.popleft()

    def _skip_to(self, extent: Extent) -> None:
        """Recover from a wrong prediction, so that `extent` is the next."""
        if any(fetched == extent for fetched, _ in self._fetched):
            while self._fetched[0][0] != extent:
                self._drop_first()
        elif self._fetched or not self._expected or self._expected[0] != extent:
            rest = self.cancel()
            self._expected.extend(rest[rest.index(extent) :] if extent in rest else [extent, *rest])
        self.release(needed=extent)

    def _drop_first(self) -> None:
        check(self._core.ovs_ring_release(self._fetched[0][1]))
        self._fetched.popleft()


class TwoWayPipeline:
    """This has a copy stream for each direction, and two events for each slot. No call blocks.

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
