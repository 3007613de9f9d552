"""Driving the ring: fetch what is expected as far ahead as there is room."""

from collections import deque
from collections.abc import Container, Iterable
from ctypes import c_uint64, c_void_p
from typing import NamedTuple, Protocol

from overspill._base.sizes import GRANULE
from overspill.memory.native import core


class Home(Protocol):
    """What can be staged from."""

    address: int

    def __hash__(self) -> int: ...

    @property
    def slow_bytes(self) -> int: ...

    def fetch(self, offset: int, size: int, slot: c_void_p) -> None: ...


class Ring(Protocol):
    ring_bytes: int
    arena: int

    def begin_staging(self, stream: int, every_stream: bool) -> None: ...


class Extent(NamedTuple):
    buffer: Home
    offset: int
    size: int


class Stager:
    """For one thread at a time. Streams are raw CUDA handles, which the CPU back end ignores."""

    def __init__(self, space: Ring, not_prefetched: Container[Extent] = ()) -> None:
        """Fetching ahead stops at an extent in `not_prefetched`, until that is acquired."""
        self._space = space
        self._not_prefetched = not_prefetched
        self._core = core()
        self._expected: deque[Extent] = deque()
        self._fetched: deque[tuple[Extent, c_void_p]] = deque()
        self._in_use = False
        self._address = c_uint64()

    def wants(self, extent: Extent) -> bool:
        """Whether some of the extent's buffer is spilled, and the ring can hold the extent."""
        buffer, offset, size = extent
        if not self._space.arena:  # such a ring holds whole granules
            size += offset % GRANULE
        return buffer.slow_bytes > 0 and size <= self._space.ring_bytes

    def begin(self, expected: Iterable[Extent], stream: int, *, every_stream: bool = False) -> None:
        """Drop every copy, and fetch `expected` anew, after what is queued on the stream."""
        self.cancel()
        self._space.begin_staging(stream, every_stream)
        self.expect(expected)
        self._fetch_ahead()

    def refetch(self, stream: int, *, every_stream: bool = False) -> None:
        """Drop every copy. The next `acquire` fetches again, after what is now on the stream."""
        if self._fetched:
            self._expected.extend(self.cancel())
        self._space.begin_staging(stream, every_stream)

    def expect(self, extents: Iterable[Extent]) -> None:
        if self._space.ring_bytes:
            self._expected.extend(filter(self.wants, extents))

    def expects_more(self) -> bool:
        return bool(self._fetched or self._expected)

    def cancel(self) -> list[Extent]:
        """Drop every copy, and return what was still expected."""
        rest = [*(extent for extent, _ in self._fetched), *self._expected]
        self._expected.clear()
        self._in_use = False
        while self._fetched:
            self._release_first()
        return rest

    def acquire(self, extent: Extent, stream: int) -> int:
        """Return where work on `stream` can read the extent, until `release`."""
        if not self._fetched or self._fetched[0][0] != extent:
            self._skip_to(extent)
        if not self._fetched:
            return extent.buffer.address + extent.offset
        self._in_use = True
        self._core.ovs_ring_acquire(self._fetched[0][1], stream, self._address)
        return self._address.value

    def release(self) -> None:
        """Call this once the work that reads the acquired extent is queued."""
        if self._in_use:
            self._in_use = False
            self._release_first()
            self._fetch_ahead()

    def _skip_to(self, extent: Extent) -> None:
        if any(fetched == extent for fetched, _ in self._fetched):
            while self._fetched[0][0] != extent:
                self._release_first()
        elif self._fetched or not self._expected or self._expected[0] != extent:
            rest = self.cancel()
            self._expected.extend(rest[rest.index(extent) :] if extent in rest else [extent, *rest])
        self._fetch_ahead(needed=extent)

    def _fetch_ahead(self, needed: Extent | None = None) -> None:
        while self._expected:
            buffer, offset, size = extent = self._expected[0]
            if extent in self._not_prefetched and (self._fetched or extent != needed):
                return
            if buffer.slow_bytes:  # else it was freed since
                # Listed before it exists, so that Ctrl-C cannot lose a slot.
                self._fetched.append((extent, slot := c_void_p()))
                try:
                    buffer.fetch(offset, size, slot)
                finally:
                    if not slot:
                        self._fetched.pop()
                if not slot:
                    return
            self._expected.popleft()

    def _release_first(self) -> None:
        self._core.ovs_ring_release(self._fetched[0][1])
        self._fetched.popleft()
