"""This module measures the link: PCIe or NVLink to a GPU, or the disk for the CPU back end."""

import ctypes
import random

from overspill._base.sizes import GRANULE, MIB
from overspill.memory.address_space import Extent
from overspill.memory.pipeline import Pipeline
from overspill.memory.space import OwnedSpace

_LARGEST_PROBE = 32 * MIB
_ROUNDS = 3


def probe_size(budget: int, host_limit: int) -> int:
    return max(GRANULE, min(_LARGEST_PROBE, budget, host_limit) // GRANULE * GRANULE)


def measure_link(space: OwnedSpace) -> float:
    """Return the bytes a second that staging reaches, using all of an empty space's budget."""
    buffer = space.allocate(space.budget.limit, fast_bytes=0)
    space.resize_ring(space.budget.limit)
    if not space.ring_address:  # a file system does not read holes, and may compress
        noise = random.Random(0).randbytes(GRANULE)
        for offset in range(0, buffer.size, GRANULE):
            ctypes.memmove(buffer.address + offset, noise, GRANULE)
        buffer.trim()
    pipeline, extent = Pipeline(space), Extent(buffer, 0, buffer.size)
    times = []
    for _ in range(_ROUNDS):
        before = space.counters().staging_ns
        pipeline.begin_pass([extent], stream=0)
        pipeline.acquire(extent, stream=0)
        pipeline.release()
        space.drain()
        times.append(space.counters().staging_ns - before)
    return buffer.size / max(1, min(times)) * 1e9
