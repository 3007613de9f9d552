"""An outcome as JSON's values."""

import dataclasses

from overspill.diagnostics.simulate.replay import Outcome
from overspill.diagnostics.simulate.scenario import Pager, Scenario


def as_object(outcome: Outcome, scenario: Scenario) -> dict[str, object]:
    lru = outcome.global_lru
    return {
        "simulated": True,
        "requests": outcome.tally.requests,
        **_costs(outcome),
        "resident_seconds": outcome.resident_seconds,
        "pages": outcome.pages,
        "frames": scenario.frames,
        "page_bytes": scenario.page_bytes,
        "pager": scenario.pager,
        "policy": None if scenario.pager.is_ats else scenario.policy,
        "faults_in_flight": scenario.faults_in_flight if scenario.pager is Pager.FAULTS else None,
        "platform": {"name": scenario.platform.name, "source": scenario.platform.source},
        "sharing": scenario.sharing if outcome.tenants else None,
        "tenants": [dataclasses.asdict(tenant) for tenant in outcome.tenants],
        "global_lru": lru and _costs(lru),
        "notes": outcome.notes,
    }


def _costs(outcome: Outcome) -> dict[str, float]:
    return {
        "misses": outcome.tally.misses,
        "predicted_seconds": outcome.seconds,
        "migrations": outcome.tally.migrations,
        "evictions": outcome.tally.evictions,
    }
