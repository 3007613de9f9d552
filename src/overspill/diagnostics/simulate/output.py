"""This module presents a simulation's result as JSON's values, or as text."""

from collections.abc import Iterator

from msgspec import structs, to_builtins

from overspill._base.sizes import counted, format_size
from overspill.diagnostics.formatting import format_time
from overspill.diagnostics.simulate.replay import SimulationResult
from overspill.diagnostics.simulate.scenario import PagerName, Scenario

_PAGERS = {
    PagerName.OVERSPILL: "Paging on demand with {0.policy}",
    PagerName.FAULTS: "Page faults, {0.faults_in_flight:,} in flight, with {0.policy}",
    PagerName.ATS_CDMM: "ATS under CDMM",
    PagerName.ATS_NUMA: "ATS in NUMA mode",
}


def as_json(result: SimulationResult, scenario: Scenario) -> dict[str, object]:
    def costs(result: SimulationResult) -> dict[str, float]:
        _, misses, migrations, evictions = structs.astuple(result.counts)
        moves = {"migrations": migrations, "evictions": evictions}
        return {"misses": misses, "predicted_seconds": result.seconds, **moves}

    has_faults = scenario.pager is PagerName.FAULTS
    return {
        "simulated": True,
        "requests": result.counts.requests,
        **costs(result),
        "resident_seconds": result.resident_seconds,
        "pages": result.pages,
        "frames": scenario.frames,
        "page_bytes": scenario.page_bytes,
        "pager": scenario.pager,
        "policy": None if scenario.pager.is_ats else scenario.policy,
        "faults_in_flight": scenario.faults_in_flight if has_faults else None,
        "platform": {"name": scenario.platform.name, "source": scenario.platform.source},
        "sharing": scenario.sharing if result.tenants else None,
        "tenants": to_builtins(result.tenants),
        "global_lru": result.global_lru and costs(result.global_lru),
        "notes": result.notes,
    }


def summary(result: SimulationResult, scenario: Scenario) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each line."""
    counts, platform = result.counts, scenario.platform
    pager = _PAGERS[scenario.pager].format(scenario)
    yield "Simulated", f"{pager}, on {platform.description} ({platform.source} speeds)"
    pool = format_size(scenario.frames * scenario.page_bytes)
    yield "Frames", f"{scenario.frames:,} of {format_size(scenario.page_bytes)}, {pool} in all"
    if result.tenants:
        yield "Tenants", f"{len(result.tenants)}, with equal quotas, under {scenario.sharing}"
    yield "Requests", f"{counts.requests:,}, to {counted(result.pages, 'page')}"
    yield "Misses", f"{counts.misses:,} ({counts.misses / counts.requests:.1%})"
    yield "Moves", f"{counted(counts.migrations, 'page')} in, {counts.evictions:,} out"
    predicted, resident = format_time(result.seconds), format_time(result.resident_seconds)
    yield "Time", f"{predicted} predicted, without arithmetic; {resident} if resident"
    if lru := result.global_lru:
        yield "Global LRU", f"{lru.counts.misses:,} misses, {format_time(lru.seconds)} predicted"
    yield from (("Note", note) for note in result.notes)
