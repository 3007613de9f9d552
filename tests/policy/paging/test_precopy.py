from hypothesis import given
from hypothesis import strategies as st

from overspill.policy.paging.precopy import PrecopyDecision, PrecopyPolicy


def converge(size, rate, writes, per_step, max_pause, fixed=0.0):
    """The job dirties so many bytes a second, and at least one step's."""
    policy, decision = PrecopyPolicy(max_pause, [size]), PrecopyDecision.CONTINUE
    while decision is PrecopyDecision.CONTINUE:
        dirty = min(size, max(per_step, int(writes * policy.rounds[-1] / rate)))
        decision = policy.judge_round(dirty, rate, fixed)
    return decision, policy


@given(st.integers(1, 10**12), st.floats(0, 3), st.floats(0, 1), st.floats(1e-3, 10))
def test_it_ends_and_stops_only_within_the_pause(size, pace, share, max_pause):
    decision, policy = converge(size, 1e9, pace * 1e9, int(share * size), max_pause, 0.005)
    assert (decision is PrecopyDecision.STOP) == (policy.needed <= max_pause)
    assert policy.needed == 0.005 + policy.rounds[-1] / 1e9
    assert len(policy.rounds) <= 31


def test_a_dirty_set_that_shrinks_is_followed_down():
    decision, policy = converge(1600, 100, 50, 1, max_pause=1)
    assert (decision, policy.rounds) == (PrecopyDecision.STOP, [1600, 800, 400, 200, 100, 50])


def test_one_that_does_not_is_refused_after_three_rounds():
    decision, policy = converge(1600, 100, 200, 1, max_pause=1)
    assert (decision, policy.needed, len(policy.rounds)) == (PrecopyDecision.REFUSE, 16, 4)


def test_one_heavy_step_among_light_ones_is_no_reason_to_refuse():
    assert PrecopyPolicy(1, steps=[900, 10, 900]).judge_steps(100) is PrecopyDecision.CONTINUE
    assert PrecopyPolicy(1, steps=[900, 200, 900]).judge_steps(100) is PrecopyDecision.REFUSE


def test_stops_that_keep_overrunning_are_refused_with_what_they_took():
    policy = PrecopyPolicy(1, [10])
    for seconds in (3, 2, 4):
        assert policy.judge_round(1, 100, 0) is PrecopyDecision.STOP
        policy.overruns.append(seconds)
    assert (policy.judge_round(1, 100, 0), policy.needed) == (PrecopyDecision.REFUSE, 2)


def test_slow_scans_are_refused_after_three_rounds_even_if_nothing_changes():
    decision, policy = converge(0, 100, 0, 0, max_pause=1, fixed=2)
    assert (decision, policy.needed, len(policy.rounds)) == (PrecopyDecision.REFUSE, 2, 4)


def test_a_rate_measured_on_a_few_bytes_refuses_nothing_larger():
    policy = PrecopyPolicy(1, [8], steps=[1 << 30] * 3)
    assert policy.judge_steps(1000, sent=8) is PrecopyDecision.CONTINUE
    assert policy.judge_steps(1000, sent=16 << 20) is PrecopyDecision.REFUSE
    for dirty, sent in [(8, 8), (8, 16), (1 << 20, 24)]:
        assert policy.judge_round(dirty, 1, 0, sent) is PrecopyDecision.CONTINUE
    assert policy.judge_round(1 << 20, 1, 0, 24 + (1 << 20)) is PrecopyDecision.REFUSE
