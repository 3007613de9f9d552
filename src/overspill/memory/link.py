"""This module measures the link: PCIe or NVLink to a GPU, or the disk for the CPU back end."""

import ctypes
import random
import time

from overspill._base.sizes import GRANULE, MIB
from overspill.memory.address_space import Extent
from overspill.memory.pipeline import Pipeline
from overspill.memory.space import OwnedSpace

_LARGEST_PROBE = 32 * MIB
_ROUNDS = 3
_QUEUED_COPIES = 48  # They hide the host's time to start the first.
_SECONDS_ON_A_GPU = 0.15  # The link is slower for a while after much GPU memory has been freed.


def probe_size(budget: int, host_limit: int) -> int:
    return max(GRANULE, min(_LARGEST_PROBE, budget, host_limit) // GRANULE * GRANULE)


def measure_link(space: OwnedSpace) -> float:
    """Return the bytes a second that staging reaches, using all of an empty space's budget."""
    buffer = space.allocate(space.budget.limit, fast_bytes=0)
    space.resize_ring(space.budget.limit)
    if space.ring_address:  # two slots keep the link busy, as in a forward pass
        extents, seconds = [Extent(buffer, 0, buffer.size // 2)] * _QUEUED_COPIES, _SECONDS_ON_A_GPU
    else:  # a file system does not read holes, and may compress
        extents, seconds = [Extent(buffer, 0, buffer.size)], 0
        noise = random.Random(0).randbytes(GRANULE)
        for offset in range(0, buffer.size, GRANULE):
            ctypes.memmove(buffer.address + offset, noise, GRANULE)
        buffer.trim()
    pipeline, until = Pipeline(space), time.monotonic() + seconds
    times: list[int] = []
    while len(times) < _ROUNDS or time.monotonic() < until:
        before = space.counters().staging_ns
        pipeline.begin_pass(extents, stream=0)
        for extent in extents:
            pipeline.acquire(extent, stream=0)
            pipeline.release()
        space.drain()
        times.append(space.counters().staging_ns - before)
    return sum(extent.size for extent in extents) / max(1, min(times)) * 1e9
