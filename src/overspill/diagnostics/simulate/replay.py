"""One simulation, from workloads to its outcome."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

from overspill.diagnostics.simulate import ats, tenants, timing
from overspill.diagnostics.simulate.frames import Frames, Tally
from overspill.diagnostics.simulate.scenario import Pager, Scenario
from overspill.diagnostics.simulate.workload import Workload


@dataclass(frozen=True, slots=True)
class TenantOutcome:
    trace: str
    quota_frames: int
    pages: int
    requests: int
    misses: int
    global_lru_misses: int


@dataclass(frozen=True, slots=True)
class Outcome:
    pages: int
    tally: Tally
    seconds: float
    resident_seconds: float
    """If every page were resident from the start."""
    notes: Sequence[str]
    tenants: Sequence[TenantOutcome] = ()
    global_lru: "Outcome | None" = None


def replay(workloads: Sequence[Workload], scenario: Scenario) -> Outcome:
    """Each workload is a tenant, with pages of its own."""
    if len(workloads) == 1:
        return _outcome(workloads, _alone(workloads[0], scenario), scenario)
    tallies = tenants.divided(workloads, scenario)
    lru_tally, lru_misses = tenants.under_one_lru(workloads, scenario)
    quotas = tenants.quotas(scenario.frames, len(workloads))
    each = [
        TenantOutcome(load.name, quota, len(load.pages), tally.requests, tally.misses, misses)
        for load, quota, tally, misses in zip(workloads, quotas, tallies, lru_misses, strict=True)
    ]
    total = Tally(*map(sum, zip(*map(astuple, tallies), strict=True)))
    lru = _outcome(workloads, lru_tally, scenario)
    return replace(_outcome(workloads, total, scenario), tenants=each, global_lru=lru)


def _alone(workload: Workload, scenario: Scenario) -> Tally:
    if scenario.pager is Pager.ATS_CDMM:
        return ats.under_cdmm(workload)
    if scenario.pager is Pager.ATS_NUMA:
        return ats.under_numa(workload, scenario)
    frames = Frames(scenario.frames, scenario.policy, workload.requests)
    frames.serve(workload.steps)
    return frames.tally


def _outcome(workloads: Sequence[Workload], tally: Tally, scenario: Scenario) -> Outcome:
    touched = sum(len(workload.requests) * workload.request_bytes for workload in workloads)
    return Outcome(
        sum(len(workload.pages) for workload in workloads),
        tally,
        timing.seconds(tally, touched / tally.requests, scenario),
        timing.resident_seconds(tally.requests, touched / tally.requests, scenario),
        list(dict.fromkeys(note for workload in workloads for note in workload.notes)),
    )
