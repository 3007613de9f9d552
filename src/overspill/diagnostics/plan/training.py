"""This module forecasts a training step in the model's dtype, with fused AdamW and clipping."""

from dataclasses import replace

from overspill._base.sizes import GRANULE, round_up
from overspill.diagnostics.plan import timing
from overspill.diagnostics.plan.job import Bottleneck, Forecast, JobKind, PlanJob
from overspill.diagnostics.plan.placement import cost_model_of, place, place_beside, whole_size
from overspill.diagnostics.plan.shape import ModelShape, PassSize
from overspill.policy.budget import Demand, divide
from overspill.policy.platforms import Platform
from overspill.policy.weights.cost import link_floor_seconds

LORA_RANK = 16
_SAVED_PER_VALUE = 1.2  # This much is saved for each value of a GEMM, since norms save some too.
_LOSS_BYTES = 14  # The loss takes this many for each token and each word of the vocabulary.
_ADAPTER_PASSES = 5  # Scaling an adapter's values and adding them passes over a GEMM's this often.
_STEP_PASSES = 10  # The optimizer makes 3 passes to clip, 4 to read and 3 to write.
_BOTH_WAYS = 1.6  # The link carries this multiple of one direction's rate in both together.


def working_bytes(shape: ModelShape, job: PlanJob) -> int:
    """Return the working memory. The loss shares the room of the gradients, which follow it."""
    demand, saved = _demand(shape, job)
    idle = max(0, min(demand.gradients, job.budget) - saved)
    loss = _LOSS_BYTES * job.tokens * shape.vocabulary
    return max(loss - idle, _all_saved(shape, job) // shape.layers)


def predict(shape: ModelShape, job: PlanJob, platform: Platform) -> Forecast | None:
    (demand, saved_bytes), is_full = _demand(shape, job), job.kind is JobKind.FINE_TUNE
    shares = divide(job.budget, demand)
    for room in (shares.weights, job.budget):  # Weights give way only if the host has room.
        if placed := place(shape, replace(job, budget=room), platform):
            break
    else:
        return None
    parts = placed.parts(platform)
    parts["activations"] = place_beside(parts, job, platform, demand.passing, shares.passing)
    parts["optimizer"] = place_beside(parts, job, platform, demand.state, shares.state)
    passing = parts["activations"].fast_bytes + parts["activations"].outside_bytes
    outside = sum(part.outside_bytes for part in parts.values())

    link, resident = platform.link_bytes_per_second, _resident_seconds(shape, job, platform)
    saved, gradients = (max(0, nbytes - passing) for nbytes in (saved_bytes, demand.gradients))
    size = PassSize(job.tokens, job.tokens)
    forward, backward = (
        timing.time_pass(shape, placed, platform, size, seconds) for seconds in resident[:2]
    )
    fetching, launching = forward.busy[Bottleneck.LINK], forward.busy[Bottleneck.HOST]
    again = fetching * job.checkpointing
    forward = forward.with_traffic(_duplex(fetching, saved / link) - fetching)
    traffic = _duplex(fetching + again + saved / link, gradients / link) - fetching
    backward = backward.with_traffic(traffic, launching * job.checkpointing)
    written = parts["optimizer"].slow_bytes + parts["weights"].slow_bytes * is_full
    stepping = _duplex(written + 3 * gradients, written + gradients) / link
    stepping /= cost_model_of(platform).zero_copy_efficiency

    busy = {bound: forward.busy[bound] + backward.busy[bound] for bound in forward.busy}
    busy[Bottleneck.LINK] += stepping
    busy[Bottleneck.COMPUTE] += resident[2]
    seconds = forward.seconds + backward.seconds + max(resident[2], stepping)
    # The optimizer reads weights, gradients and two moments, and writes all but the gradients.
    touched = demand.weights + saved_bytes, 4 * demand.gradients, 3 * demand.gradients
    a_pass, reads, writes = (link_floor_seconds(n, job.budget + outside, link) for n in touched)
    floor = sum(map(max, resident, (a_pass, a_pass, _duplex(reads, writes))))
    step = timing.PassTime(seconds, busy).estimate(job.tokens, floor, platform)
    whole = demand.weights + demand.state + demand.passing
    return Forecast(job, parts, {"step": step}, placed.packed_bytes, whole, outside)


def _demand(shape: ModelShape, job: PlanJob) -> tuple[Demand, int]:
    """Return what each client of the budget would take, and the size of the saved activations."""
    trained = shape.nbytes
    if job.kind is JobKind.LORA:
        sides = sum(w.inputs + w.outputs for w in shape.body if w.share == 1)
        trained = LORA_RANK * sides * shape.itemsize
    inputs = job.tokens * shape.layers * shape.hidden * shape.itemsize
    saved = round_up(inputs if job.checkpointing else _all_saved(shape, job), GRANULE)
    weights, gradients = whole_size(shape), round_up(trained, GRANULE)
    written = weights if job.kind is JobKind.FINE_TUNE else 0
    return Demand(weights, GRANULE, written, gradients, max(gradients, saved), 2 * gradients), saved


def _all_saved(shape: ModelShape, job: PlanJob) -> int:
    return int(_SAVED_PER_VALUE * _gemm_bytes(shape, job))


def _gemm_bytes(shape: ModelShape, job: PlanJob) -> float:
    return job.tokens * shape.itemsize * sum(weight.token_values for weight in shape.body)


def _resident_seconds(shape: ModelShape, job: PlanJob, platform: Platform) -> tuple[float, ...]:
    """Return the times of forward, backward and optimizer. A frozen GEMM has one gradient only."""
    is_full, fast = job.kind is JobKind.FINE_TUNE, platform.fast_bytes_per_second
    size = PassSize(job.tokens, job.tokens)
    body = timing.gemm_seconds(replace(shape, weights=tuple(shape.body)), platform, size)
    head = timing.gemm_seconds(shape, platform, size) - body
    flops = job.batch * shape.attention_flops(job.context, job.context)
    rest = timing.flops_seconds(flops, shape, platform)
    rest += 0 if is_full else _ADAPTER_PASSES * _gemm_bytes(shape, job) / 2 / fast
    loss = 2 * _LOSS_BYTES * job.tokens * shape.vocabulary / fast
    backward = (1 + is_full) * (body + head) + 2 * (rest + loss) + job.checkpointing * (body + rest)
    optimizer = _STEP_PASSES * _demand(shape, job)[0].gradients / fast
    return body + head + rest + loss, backward, optimizer


def _duplex(inward: float, outward: float) -> float:
    return max(inward, outward, (inward + outward) / _BOTH_WAYS)
