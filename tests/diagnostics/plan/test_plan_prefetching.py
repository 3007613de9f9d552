"""These tests check that a plan prefetches and packs what the runtime does."""

import pytest

from overspill.diagnostics.plan import placement
from overspill.diagnostics.plan.forecast import forecast, plan_job
from overspill.diagnostics.plan.job import JobKind, PassSize, PlanJob, WeightRole
from overspill.policy.platforms import PLATFORMS
from overspill.policy.weights import experts
from tests.support.plan_models import GIB, LLAMA_8B, MIB, SMALL, stacked

CARD = PLATFORMS["pcie5"]
STACK_BYTES, EXPERT_BYTES = 768 * MIB, 6 * MIB


def mixture():
    """Return a model with 128 experts in a layer, of which a token takes 8."""
    return stacked({"model_type": "qwen3_moe"}, num_hidden_layers=12, head_dim=128, dtype="float16")


def with_a_module_for_each_expert(model):
    weights = []
    for weight in model.weights:
        count = weight.matrices if weight.is_stacked else 1
        one = weight._replace(nbytes=weight.nbytes // count, matrices=weight.matrices // count)
        weights += [one] * count
    return model._replace(weights=tuple(weights))


def bound_of(model, job, name):
    """Return the longer of the resident time and the link floor."""
    resident = forecast(model, job._replace(budget=100 * GIB), CARD).speeds[name].seconds
    return max(resident, forecast(model, job, CARD).speeds[name].floor_seconds)


@pytest.mark.parametrize("method", ["fp8", "awq"])
@pytest.mark.parametrize(("kind", "name"), [(JobKind.GENERATE, "prefill"), (JobKind.LORA, "step")])
def test_quantized_weights_are_staged_and_never_packed(method, kind, name):
    model = stacked(LLAMA_8B, quantization_config={"quant_method": method})
    job = PlanJob(model.nbytes // 2, 4096, kind=kind)
    placed = placement.place(model, job, CARD)
    assert placed.plan.ring_bytes >= max(weight.nbytes for weight in model.body)
    assert not any(weight.is_quantized for weight in placed.packed)
    assert forecast(model, job, CARD).speeds[name].seconds < 1.2 * bound_of(model, job, name)


def test_a_plan_says_which_quantized_kernels_get_prefetched_weights():
    config = SMALL | {"quantization_config": {"quant_method": "awq"}}
    assert "operator or a Triton kernel" in plan_job(config, CARD, "40MiB", None).notes[-1]


def test_a_prompt_stages_stacked_experts_and_a_token_reads_only_its_own():
    model = mixture()
    job = PlanJob(model.nbytes // 4, 4096, batch=4)
    outcome = forecast(model, job, CARD)
    assert outcome.parts["slots"].fast_bytes >= STACK_BYTES
    assert outcome.speeds["prefill"].seconds < 1.15 * bound_of(model, job, "prefill")
    assert outcome.speeds["decode"].seconds < outcome.speeds["prefill"].floor_seconds / 3
    assert not outcome.packed_bytes


def test_the_ring_holds_a_stack_from_the_runtimes_number_of_rows(monkeypatch):
    model = mixture()

    def holds_a_stack(tokens):
        return placement.place(model, PlanJob(4 * GIB, tokens), CARD).plan.ring_bytes >= STACK_BYTES

    assert (holds_a_stack(127), holds_a_stack(128)) == (False, True)
    monkeypatch.setattr(experts, "_ROWS_PER_STAGED_EXPERT", 16)
    assert (holds_a_stack(255), holds_a_stack(256)) == (False, True)


def test_stacked_experts_are_read_again_where_no_ring_can_hold_them():
    model = mixture()._replace(cache=())
    small, large = (
        forecast(model, PlanJob(budget, 4096, batch=4), CARD) for budget in (256 * MIB, 2 * GIB)
    )
    assert small.speeds["prefill"].seconds > 3 * large.speeds["prefill"].seconds


def test_a_loop_over_experts_stages_one_at_a_time():
    stack = max(mixture().weights, key=lambda weight: weight.nbytes)
    cpu, prompt, token = CARD._replace(has_gpu=False), PassSize(64, 1), PassSize(1, 1)
    assert (stack.role, stack.nbytes) == (WeightRole.EXPERTS, STACK_BYTES)
    assert placement.staged_bytes(stack, prompt, cpu) == EXPERT_BYTES
    assert placement.staged_bytes(stack, token, cpu) == 0


def test_a_prompt_prefetches_experts_that_are_modules():
    model = stacked(SMALL, model_type="qwen3_moe", num_experts=16, moe_intermediate_size=4096)
    model = with_a_module_for_each_expert(model)
    job = PlanJob(model.nbytes // 4, 4096)
    assert forecast(model, job, CARD).speeds["prefill"].seconds < 1.3 * bound_of(
        model, job, "prefill"
    )


def test_what_is_packed_while_loading_stays_until_raw_weights_are_faster():
    model, card = stacked(LLAMA_8B), CARD._replace(link_bytes_per_second=55.5e9)
    job = PlanJob(12 * GIB, 1, batch=1024)
    assert placement.place(model, job, card).packed_bytes
    assert not placement.place(model, PlanJob(8 * GIB, 1, batch=4096), card).packed_bytes


def test_a_few_experts_are_staged_whole_only_in_a_prompt():
    assert [experts.stages_whole_stack(4, rows) for rows in (63, 64)] == [False, True]
