"""These tests check that a suggestion is no slower, and keeps to the budget or says otherwise."""

from overspill.cli.plan import summary
from overspill.diagnostics.plan.forecast import Infeasible, PlanReport, forecast, with_more_memory
from overspill.diagnostics.plan.job import JobKind, PlanJob
from overspill.policy.platforms import PLATFORMS
from tests.support.plan_models import MIB, SMALL, shape

CARD = PLATFORMS["pcie5"]
JOB = PlanJob(100 * MIB, 2048, 20 * MIB, kind=JobKind.FINE_TUNE)


def test_remedies_keep_to_the_budget():
    remedies = forecast(model := shape(SMALL), JOB, CARD).remedies
    assert [forecast(model, job, CARD).overflow_bytes for job in remedies] == [0, 0]


def test_a_remedy_that_overflows_says_so():
    refusal = Infeasible("", [JOB._replace(host_limit=500 * MIB)])
    verdict = dict(summary(PlanReport(shape(SMALL), CARD, JOB, refusal, [], [])))["Can run"]
    assert "--host-limit 500MiB if the GPU has" in verdict


def test_more_memory_is_slower_only_where_it_ends_an_overflow():
    now = forecast(model := shape(SMALL), JOB._replace(budget=316 * MIB), CARD)
    rows = with_more_memory(model, now, CARD)
    assert now.overflow_bytes
    assert rows
    assert all(row.speed.seconds < 1.01 * now.speed.seconds for row in rows if row.overflow_bytes)
