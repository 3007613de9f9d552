"""A forward pass has a start and an end, and a repeated pass follows its schedule."""

import logging

import pytest
import torch

import overspill
from overspill.memory.pipeline import Pipeline
from overspill.torch.weights import passes, prefetcher
from overspill.torch.weights.pager import pagers_of
from overspill.torch.weights.planner import Planner
from tests.support.packed_models import packed_pair
from tests.support.packing_doubles import assert_few_calls_per_staged_gemm
from tests.support.zoo import assert_same, assert_same_calls


@pytest.fixture(params=[True, False], ids=["packed", "raw"])
def settled(request, packing_device):
    """A model that stages weights, and has replanned twice."""
    share = 0.54 if packing_device == "cuda" else 0.51  # the test double packs to half
    plain, paged, inputs = packed_pair(packing_device, share, pack=request.param)
    assert_same_calls(plain, paged, inputs, calls=3)
    assert bool(overspill.stats(paged).packed_bytes) == request.param
    yield paged, inputs
    overspill.release(paged)


def spy(monkeypatch, owner, name):
    results, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: (results.append(original(*a)), results[-1])[1])
    return results


@torch.no_grad()
def test_a_repeated_pass_has_the_same_slots_and_reads_the_stack_twice(settled, monkeypatch):
    paged, inputs = settled
    addresses, walks = (
        spy(monkeypatch, Pipeline, "acquire"),
        spy(monkeypatch, passes, "current_pass"),
    )
    monkeypatch.setattr(Planner, "improve", lambda *_: False)
    paged(**inputs)
    first = list(addresses)
    assert len(set(first)) > 1
    assert len(walks) == 2  # at its start, and at its first read
    paged(**inputs)
    assert addresses == 2 * first


@torch.no_grad()
def test_a_staged_gemm_takes_at_most_twelve_python_calls(settled):
    paged, inputs = settled
    assert_few_calls_per_staged_gemm(lambda: paged(**inputs))


@torch.no_grad()
@pytest.mark.parametrize("settled", [False], indirect=True)
def test_a_resident_gemm_of_another_thread_may_be_counted_at_any_moment(settled, monkeypatch):
    """It takes no lock, so the trace can grow between any two looks at its length."""
    paged, inputs = settled
    expected, (pager,), looks = paged(**inputs), pagers_of(paged), []
    for layer in paged:
        layer.register_forward_pre_hook(lambda *_: looks.clear())

    def racing_len(thing):
        if thing is not pager.prefetcher.order.trace:
            return len(thing)
        looks.append(None)
        return len(thing) + (len(looks) > before_the_race)

    monkeypatch.setattr(prefetcher, "len", racing_len, raising=False)
    for before_the_race in (4, 3, 2, 1):  # noqa: B007 - racing_len reads it
        assert_same(paged(**inputs), expected)


@torch.no_grad()
def test_a_pass_that_raises_ends_with_no_slot_in_use(settled):
    paged, inputs = settled
    paged[2].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        paged(**inputs)
    (pager,) = pagers_of(paged)
    assert not pager.prefetcher.pipeline.expects_more()


def test_a_replan_comes_before_the_first_layer_and_is_logged(packing_device, monkeypatch, caplog):
    plain, paged, inputs = packed_pair(packing_device, layers=4)
    events = spy(monkeypatch, Planner, "improve")
    paged[0].register_forward_pre_hook(lambda *_: events.append("first layer"))
    with caplog.at_level(logging.INFO, "overspill"):
        assert_same_calls(plain, paged, inputs, calls=2)
    assert events[0::2] == ["first layer"] * 2
    assert len(events) == 3
    assert "Packing pays for" in caplog.text
