"""This module simulates each pager and times its misses. docs/simulate.md sources each constant."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from overspill._base.sizes import MIB
from overspill.diagnostics.simulate.scenario import EvictionName, PagerName, Scenario
from overspill.diagnostics.simulate.workload import Workload
from overspill.policy.paging.eviction import Belady, Clock, EvictionPolicy, Fifo, Lru, Reuse

# These are the times to map a page, give access to it and unmap it, measured on an H100.
_GPU_REMAP_SECONDS = 52e-6
_HOST_REMAP_SECONDS = ((2 * MIB, 107e-6), (32 * MIB, 587e-6), (128 * MIB, 1677e-6))
_BATCH_SECONDS = 45e-6  # It is UVMSmart's for a batch of faults, and assumed for notifications.
_ACCESS_BYTES = 128  # It is an assumption.
# These are the defaults in the driver's uvm_gpu_access_counters.c.
_REGION_BYTES, _ACCESSES_TO_MIGRATE, _NOTIFICATIONS_IN_A_BATCH = 2 * MIB, 256, 256
_ONLINE: dict[str, type[EvictionPolicy[int]]] = {
    "reuse": Reuse,
    "lru": Lru,
    "clock": Clock,
    "fifo": Fifo,
}


class PagingCounts(Struct):
    requests: int = 0
    misses: int = 0
    migrations: int = 0  # These are the pages that were brought in.
    evictions: int = 0


class FramePool:
    """A FramePool is fast memory under paging on demand, where every miss brings its page in.

    It starts empty. Only Belady's policy looks at `future`, the requests to come.
    """

    def __init__(self, frames: int, policy: EvictionName, future: Sequence[int] = ()) -> None:
        self.frames, self.counts = frames, PagingCounts()
        self.resident: set[int] = set()
        self._eviction = Belady(future) if policy is EvictionName.BELADY else _ONLINE[policy]()

    def resize(self, frames: int) -> None:
        self.frames = frames
        while len(self.resident) > frames:
            self._evict()

    def serve(self, steps: Iterable[int]) -> list[int]:
        """Take the next steps of a workload, and return the requests that missed."""
        resident, eviction = self.resident, self._eviction
        hits, missed = 0, []
        for page in steps:
            if page in resident:
                hits += 1
            elif page < 0:
                if ~page in resident:
                    resident.remove(~page)
                    eviction.remove(~page)
                continue
            else:
                missed.append(page)
                if is_full := len(resident) >= self.frames:
                    self._evict()
                resident.add(page)
                eviction.admit(page, is_full)
            eviction.use(page)
        self.counts.requests += hits + len(missed)
        self.counts.misses += len(missed)
        self.counts.migrations += len(missed)
        return missed

    def _evict(self) -> None:
        victim = next(self._eviction.victims())
        self.resident.remove(victim)
        self._eviction.remove(victim)
        self.counts.evictions += 1


def run_alone(workload: Workload, scenario: Scenario) -> PagingCounts:
    """Count one tenant's misses under the scenario's pager.

    Under ATS the GPU reads the host's pages zero-copy. In NUMA mode a page then follows its request
    to the GPU once its region is hot, while there is room. Under CDMM nothing migrates.
    """
    if not scenario.pager.is_ats:
        pool = FramePool(scenario.frames, scenario.policy, workload.requests)
        pool.serve(workload.steps)
        return pool.counts
    if scenario.pager is PagerName.ATS_CDMM:
        return PagingCounts(len(workload.requests), misses=len(workload.requests))
    counts, resident = PagingCounts(len(workload.requests)), set[int]()
    remote_requests: defaultdict[int, int] = defaultdict(int)
    hot = _ACCESSES_TO_MIGRATE * _ACCESS_BYTES / workload.request_bytes
    for page in workload.steps:
        if page < 0:
            resident.discard(~page)
        elif page not in resident:
            counts.misses += 1
            region = page * scenario.page_bytes // _REGION_BYTES
            remote_requests[region] += 1
            if remote_requests[region] >= hot and len(resident) < scenario.frames:
                resident.add(page)
                counts.migrations += 1
    return counts


def predicted_seconds(counts: PagingCounts, request_bytes: float, scenario: Scenario) -> float:
    """Return the time of the memory traffic alone, since a trace says nothing of arithmetic."""
    link, fast = scenario.platform.link_bytes_per_second, scenario.platform.fast_bytes_per_second
    zero_copy = counts.misses if scenario.pager.is_ats else 0
    reading = request_bytes * ((counts.requests - zero_copy) / fast + zero_copy / link)
    moves, copy = counts.migrations + counts.evictions, scenario.page_bytes / link
    if scenario.pager is PagerName.OVERSPILL:
        return reading + moves * max(copy, _remap_seconds(scenario.page_bytes))
    batch = _NOTIFICATIONS_IN_A_BATCH if scenario.pager.is_ats else scenario.faults_in_flight
    batches = math.ceil(counts.migrations / min(batch, scenario.frames))
    return reading + moves * copy + batches * _BATCH_SECONDS


def _remap_seconds(page_bytes: int) -> float:
    """Return the time of one move. A trip in and out maps and unmaps one page of each tier."""
    first, middle, last = _HOST_REMAP_SECONDS
    (small, quick), (large, slow) = (first, middle) if page_bytes <= middle[0] else (middle, last)
    host = quick + (slow - quick) * (page_bytes - small) / (large - small)
    return (_GPU_REMAP_SECONDS + host) / 2
