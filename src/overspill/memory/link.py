"""Measuring the link: the host link of a GPU, or the disk under the CPU back end."""

import ctypes
import random

from overspill._base.sizes import GRANULE, MIB
from overspill.memory.space import Space
from overspill.memory.staging import Extent, Stager

_LARGEST_PROBE = 32 * MIB
_ROUNDS = 3


def probe_size(budget: int, host_limit: int) -> int:
    return max(GRANULE, min(_LARGEST_PROBE, budget, host_limit) // GRANULE * GRANULE)


def measure_link(space: Space) -> float:
    """Return the bytes a second that staging reaches, using all of an empty space's budget."""
    buffer = space.allocate(space.budget, fast_bytes=0)
    space.resize_ring(space.budget)
    if not space.arena:  # a file system does not read holes, and may compress
        noise = random.Random(0).randbytes(GRANULE)
        for offset in range(0, buffer.size, GRANULE):
            ctypes.memmove(buffer.address + offset, noise, GRANULE)
        buffer.trim()
    stager, extent = Stager(space), Extent(buffer, 0, buffer.size)
    times = []
    for _ in range(_ROUNDS):
        before = space.counters().staging_ns
        stager.begin([extent], stream=0)
        stager.acquire(extent, stream=0)
        stager.release()
        space.drain()
        times.append(space.counters().staging_ns - before)
    return buffer.size / max(1, min(times)) * 1e9
