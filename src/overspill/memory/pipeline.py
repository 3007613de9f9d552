"""The pipeline prefetches extents into staging slots, as far ahead as its ring buffer has room.

The copy stream, the events and the slots are in `native/core/pipeline.c`. Each pass fills the ring
from its start, so a pass that repeats its reads gets the same slot addresses again.
"""

from collections import deque
from collections.abc import Iterable
from ctypes import c_uint64, c_void_p

from overspill._base.sizes import GRANULE
from overspill.memory.address_space import AddressSpace, Extent
from overspill.memory.native import check, core


class Pipeline:
    """A pipeline is for one thread at a time. Streams are CUDA handles, which the CPU ignores."""

    def __init__(self, space: AddressSpace) -> None:
        self.on_demand: set[Extent] = set()
        """Prefetching stops at each of these extents, until it is acquired."""
        self._space = space
        self._core = core()
        self._expected: deque[Extent] = deque()
        self._fetched: deque[tuple[Extent, c_void_p]] = deque()
        self._in_use = False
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

    def end_pass(self) -> list[Extent]:
        """Empty every slot, and return the extents that were expected but not acquired."""
        rest = [*(extent for extent, _ in self._fetched), *self._expected]
        self._expected.clear()
        self._in_use = False
        while self._fetched:
            self._drop_first()
        return rest

    def refetch(self, stream: int, *, every_stream: bool = False) -> None:
        """Empty every slot. The next `acquire` fetches again, after the work now on the stream."""
        if self._fetched:
            self._expected.extend(self.end_pass())
        self._space.begin_staging(stream, every_stream)

    def expect(self, extents: Iterable[Extent]) -> None:
        self._expected.extend(filter(self.can_stage, extents))

    def expects_more(self) -> bool:
        return bool(self._fetched or self._expected)

    def acquire(self, extent: Extent, stream: int) -> int:
        """Make the stream wait for the extent, and return where to read it until `release`."""
        if not self._fetched or self._fetched[0][0] != extent:
            self._skip_to(extent)
            if not self._fetched:
                return extent.address
        self._in_use = True
        if status := self._core.ovs_ring_acquire(self._fetched[0][1], stream, self._address):
            check(status)
        return self._address.value

    def release(self, needed: Extent | None = None) -> None:
        """Give up the acquired slot, once its readers are queued, and prefetch into the room.

        `needed` is fetched even if it is `on_demand`.
        """
        fetched, expected = self._fetched, self._expected
        if self._in_use:
            self._in_use = False
            if status := self._core.ovs_ring_release(fetched[0][1]):
                check(status)
            fetched.popleft()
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
        self._in_use = False
        if any(fetched == extent for fetched, _ in self._fetched):
            while self._fetched[0][0] != extent:
                self._drop_first()
        elif self._fetched or not self._expected or self._expected[0] != extent:
            rest = self.end_pass()
            self._expected.extend(rest[rest.index(extent) :] if extent in rest else [extent, *rest])
        self.release(needed=extent)

    def _drop_first(self) -> None:
        check(self._core.ovs_ring_release(self._fetched[0][1]))
        self._fetched.popleft()
