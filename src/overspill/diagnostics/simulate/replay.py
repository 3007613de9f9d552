"""This module runs a simulation: one tenant alone, or several that share a pool of frames."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

from msgspec import Struct, structs

from overspill.diagnostics.simulate import pagers
from overspill.diagnostics.simulate.pagers import FramePool, PagingCounts
from overspill.diagnostics.simulate.scenario import EvictionName, Scenario
from overspill.diagnostics.simulate.workload import Workload
from overspill.policy.quotas.division import POLICIES
from overspill.policy.quotas.grants import fair_shares
from overspill.policy.quotas.lease import QuotaUsage
from overspill.policy.quotas.tenant import Tenant
from overspill.policy.quotas.time_slices import Bandwidths

_DIVISIONS = 100  # The pool is divided anew about this often.


class TenantResult(Struct):
    trace: str
    quota_frames: int
    pages: int
    requests: int
    misses: int
    global_lru_misses: int


class SimulationResult(Struct):
    counts: PagingCounts
    seconds: float
    resident_seconds: float  # It would take this long if every page were resident from the start.
    pages: int
    notes: list[str]
    tenants: Sequence[TenantResult] = ()
    global_lru: "SimulationResult | None" = None


def replay(workloads: Sequence[Workload], scenario: Scenario) -> SimulationResult:
    """Simulate the workloads, each as a tenant with pages of its own."""

    def result_of(counts: PagingCounts) -> SimulationResult:
        touched = sum(len(each.requests) * each.request_bytes for each in workloads)
        seconds = pagers.predicted_seconds(counts, touched / counts.requests, scenario)
        resident_seconds = touched / scenario.platform.fast_bytes_per_second
        pages = sum(len(each.pages) for each in workloads)
        notes = list(dict.fromkeys(note for each in workloads for note in each.notes))
        return SimulationResult(counts, seconds, resident_seconds, pages, notes)

    if len(workloads) == 1:
        return result_of(pagers.run_alone(workloads[0], scenario))
    quotas = fair_shares(scenario.frames, [scenario.frames] * len(workloads))
    divided = _under_quotas(workloads, quotas, scenario)
    lru_counts, lru_misses = _under_global_lru(workloads, scenario)
    tenants = [
        TenantResult(load.name, quota, len(load.pages), counts.requests, counts.misses, misses)
        for load, quota, counts, misses in zip(workloads, quotas, divided, lru_misses, strict=True)
    ]
    total = PagingCounts(*map(sum, zip(*map(structs.astuple, divided), strict=True)))
    return structs.replace(result_of(total), tenants=tenants, global_lru=result_of(lru_counts))


class _SimulatedTenant:
    """A _SimulatedTenant is busy until its trace ends, and has host room for all of its pages."""

    def __init__(self, workload: Workload, quota: int, policy: EvictionName) -> None:
        self.workload, self.position, size = workload, 0, len(workload.pages)
        self.pool = FramePool(0, policy, workload.requests)
        self.tenant = Tenant(workload.name, user=0, quota=quota, has_gate=True, heard_at=0.0)
        self.tenant.usage = QuotaUsage(
            active=1, demand=size, working=size, repayable=size, spillable=size
        )

    def advance(self, steps: int) -> None:
        self.pool.serve(self.workload.steps[self.position : self.position + steps])
        self.position += steps
        self.tenant.usage = self.tenant.usage._replace(resident=len(self.pool.resident))


def _under_quotas(
    workloads: Sequence[Workload], quotas: Sequence[int], scenario: Scenario
) -> list[PagingCounts]:
    """Let each tenant evict its own pages, within the frames that the daemon's policy grants."""
    speeds = scenario.platform.fast_bytes_per_second, scenario.platform.link_bytes_per_second
    policy = POLICIES[scenario.sharing](
        Bandwidths(*(speed / scenario.page_bytes for speed in speeds))
    )
    shares = zip(workloads, quotas, strict=True)
    jobs = [_SimulatedTenant(workload, quota, scenario.policy) for workload, quota in shares]
    steps_per_division = sum(len(workload.steps) for workload in workloads) // _DIVISIONS
    while live := [job for job in jobs if job.position < len(job.workload.steps)]:
        traffic = ((job.pool.counts, job.workload.request_bytes) for job in jobs)
        now = sum(pagers.predicted_seconds(*each, scenario) for each in traffic)
        grants = policy.divide([job.tenant for job in live], scenario.frames, now)
        for job in live:
            job.pool.resize(grants[job.tenant])
        running = [job for job in live if job.pool.frames and not job.tenant.place.is_waiting]
        for job in running:
            job.advance(max(1, steps_per_division // len(running)))
    return [job.pool.counts for job in jobs]


def _under_global_lru(
    workloads: Sequence[Workload], scenario: Scenario
) -> tuple[PagingCounts, list[int]]:
    """Serve the tenants round-robin from one LRU. Return the total, and each one's misses."""
    count = len(workloads)
    steps = [
        [step * count + index if step >= 0 else ~(~step * count + index) for step in each.steps]
        for index, each in enumerate(workloads)
    ]
    pool, misses, start = FramePool(scenario.frames, EvictionName.LRU), Counter[int](), 0
    for end in sorted(set(map(len, steps))):
        for ended in (index for index in range(count) if len(steps[index]) == start):
            pool.serve(~(page * count + ended) for page in workloads[ended].pages)
        rounds = zip(*(each[start:end] for each in steps if len(each) >= end), strict=True)
        misses.update(page % count for page in pool.serve(chain.from_iterable(rounds)))
        start = end
    return pool.counts, [misses[index] for index in range(count)]
