"""An outcome in words."""

from collections.abc import Iterator

from overspill._base.sizes import counted, format_size
from overspill.diagnostics.simulate.replay import Outcome
from overspill.diagnostics.simulate.scenario import Pager, Scenario


def summary(outcome: Outcome, scenario: Scenario) -> Iterator[tuple[str, str]]:
    """Labels, each with its text."""
    tally, platform = outcome.tally, scenario.platform
    yield "Simulated", f"{_pager(scenario)}, on {platform.description} ({platform.source} speeds)"
    pool = format_size(scenario.frames * scenario.page_bytes)
    yield "Frames", f"{scenario.frames:,} of {format_size(scenario.page_bytes)}, {pool} in all"
    if outcome.tenants:
        yield "Tenants", f"{len(outcome.tenants)}, with equal quotas, under {scenario.sharing}"
    yield "Requests", f"{tally.requests:,}, to {counted(outcome.pages, 'page')}"
    yield "Misses", f"{tally.misses:,} ({tally.misses / tally.requests:.1%})"
    yield "Moves", f"{counted(tally.migrations, 'page')} in, {tally.evictions:,} out"
    resident = _time(outcome.resident_seconds)
    yield "Time", f"{_time(outcome.seconds)} predicted, without arithmetic; {resident} if resident"
    if lru := outcome.global_lru:
        yield "Global LRU", f"{lru.tally.misses:,} misses, {_time(lru.seconds)} predicted"
    for note in outcome.notes:
        yield "Note", note


def tenant_table(outcome: Outcome) -> list[list[str]]:
    """The first row has the headings, and the last column the names."""
    rows = [["Quota", "Pages", "Requests", "Misses", "Global LRU", "Trace"]]
    for each in outcome.tenants:
        counts = each.quota_frames, each.pages, each.requests, each.misses, each.global_lru_misses
        rows.append([*(f"{count:,}" for count in counts), each.trace])
    return rows


def _pager(scenario: Scenario) -> str:
    policy, faults = scenario.policy, scenario.faults_in_flight
    return {
        Pager.OVERSPILL: f"Paging on demand with {policy}",
        Pager.FAULTS: f"Page faults, {faults:,} in flight, with {policy}",
        Pager.ATS_CDMM: "ATS under CDMM",
        Pager.ATS_NUMA: "ATS in NUMA mode",
    }[scenario.pager]


def _time(seconds: float) -> str:
    for unit, label in ((1.0, "s"), (1e-3, "ms"), (1e-6, "us")):
        if seconds >= unit:
            return f"{float(f'{seconds / unit:.3g}'):,g} {label}"
    return f"{seconds * 1e9:.3g} ns"
