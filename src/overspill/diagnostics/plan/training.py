"""A step of fine-tuning in the model's dtype, with fused AdamW and clipping."""

from dataclasses import replace
from typing import NamedTuple

from overspill._base.sizes import GRANULE, round_up
from overspill.diagnostics.plan import placing, timing
from overspill.diagnostics.plan.job import (
    LORA_RANK,
    RUNTIME_BYTES,
    Bound,
    Job,
    Outcome,
    Part,
    Speed,
    Work,
)
from overspill.diagnostics.plan.shape import Call, Shape
from overspill.policy.budget import Demand, divide
from overspill.policy.platforms import Platform
from overspill.policy.weights.cost import link_floor_seconds

_SAVED_PER_VALUE = 1.2  # of those that go into products and come out; norms save some too
_LOSS_BYTES = 14  # for each token and word
_ADAPTER_PASSES = 5  # over a product's values, to scale an adapter's and add them
_STEP_PASSES = 10  # over the trained weights' size: 3 to clip, 4 to read and 3 to write
_BOTH_WAYS = 1.6  # what the link carries in all, against one way


class _Needs(NamedTuple):
    weights: int
    gradients: int
    saved: int

    @property
    def state(self) -> int:
        return 2 * self.gradients

    @property
    def passing(self) -> int:
        return max(self.gradients, self.saved)

    @property
    def whole(self) -> int:
        return self.weights + self.state + self.passing


def working_bytes(shape: Shape, job: Job) -> int:
    """A loss shares the room of the gradients, which come after it."""
    needs = _needs(shape, job)
    idle = max(0, min(needs.gradients, job.budget) - needs.saved)
    loss = _LOSS_BYTES * job.tokens * shape.vocabulary
    return RUNTIME_BYTES + max(loss - idle, _all_saved(shape, job) // shape.layers)


def predict(shape: Shape, job: Job, platform: Platform) -> Outcome | None:
    needs, is_full = _needs(shape, job), job.work is Work.FINE_TUNE
    demand = Demand(
        needs.weights, GRANULE, needs.weights * is_full, needs.gradients, needs.passing, needs.state
    )
    shares = divide(job.budget, demand)
    for room in (shares.weights, job.budget):  # weights give way only if the host has room for them
        if placed := placing.place(shape, replace(job, budget=room), platform):
            break
    else:
        return None
    parts = placed.parts(platform)
    for name, size, share in (
        ("activations", needs.passing, shares.passing),
        ("optimizer", needs.state, shares.state),
    ):
        parts[name] = placing.beside(parts, job, platform, size, share)
    passing, state = (
        parts[name].fast_bytes + parts[name].outside_bytes for name in ("activations", "optimizer")
    )
    outside = sum(part.outside_bytes for part in parts.values())
    parts["working"] = Part(outside_bytes=working_bytes(shape, job))

    link, resident = platform.link_bytes_per_second, _resident_seconds(shape, job, platform)
    saved, gradients = (max(0, size - passing) for size in (needs.saved, needs.gradients))
    call = Call(job.tokens, job.tokens)
    forward, backward = (
        timing.time_pass(shape, placed, platform, call, seconds) for seconds in resident[:2]
    )
    fetching, launching = forward.busy[Bound.LINK], forward.busy[Bound.HOST]
    again = fetching * job.checkpointing
    forward = forward.with_traffic(_duplex(fetching, saved / link) - fetching)
    traffic = _duplex(fetching + again + saved / link, gradients / link) - fetching
    backward = backward.with_traffic(traffic, launching * job.checkpointing)
    written = needs.state - state + sum(parts["weights"][1:]) * is_full
    stepping = _duplex(written + 3 * gradients, written + gradients) / link
    stepping /= placing.machine_of(platform).in_place_efficiency

    busy = {bound: forward.busy[bound] + backward.busy[bound] for bound in forward.busy}
    busy[Bound.LINK] += stepping
    busy[Bound.COMPUTE] += resident[2]
    seconds = forward.seconds + backward.seconds + max(resident[2], stepping)
    floor = sum(map(max, resident, _link_floors(needs, job.budget + outside, link)))
    step = Speed(job.tokens, seconds, timing.bound_of(busy, platform), floor)
    packed = sum(weight.nbytes for weight in placed.packed)
    return Outcome(job, parts, {"step": step}, packed, needs.whole, outside)


def _needs(shape: Shape, job: Job) -> _Needs:
    trained = shape.nbytes
    if job.work is Work.LORA:
        sides = sum(w.inputs + w.outputs for w in shape.body if w.share == 1)
        trained = LORA_RANK * sides * shape.itemsize
    inputs = job.tokens * shape.layers * shape.hidden * shape.itemsize
    saved = inputs if job.checkpointing else _all_saved(shape, job)
    return _Needs(placing.whole_size(shape), round_up(trained, GRANULE), round_up(saved, GRANULE))


def _all_saved(shape: Shape, job: Job) -> int:
    return int(_SAVED_PER_VALUE * _product_bytes(shape, job))


def _product_bytes(shape: Shape, job: Job) -> float:
    return job.tokens * shape.itemsize * sum(weight.token_values for weight in shape.body)


def _resident_seconds(shape: Shape, job: Job, platform: Platform) -> tuple[float, float, float]:
    """Forward, backward and step. A frozen weight's product has one gradient, and not two."""
    is_full, fast = job.work is Work.FINE_TUNE, platform.fast_bytes_per_second
    call = Call(job.tokens, job.tokens)
    body = timing.products_seconds(replace(shape, weights=tuple(shape.body)), platform, call)
    head = timing.products_seconds(shape, platform, call) - body
    flops = job.batch * shape.attention_flops(job.context, job.context)
    rest = timing.flops_seconds(flops, shape, platform)
    rest += 0 if is_full else _ADAPTER_PASSES * _product_bytes(shape, job) / 2 / fast
    loss = 2 * _LOSS_BYTES * job.tokens * shape.vocabulary / fast
    backward = (1 + is_full) * (body + head) + 2 * (rest + loss) + job.checkpointing * (body + rest)
    return body + head + rest + loss, backward, _STEP_PASSES * _needs(shape, job).gradients / fast


def _duplex(inward: float, outward: float) -> float:
    return max(inward, outward, (inward + outward) / _BOTH_WAYS)


def _link_floors(needs: _Needs, budget: int, link: float) -> tuple[float, float, float]:
    """A step reads the trained weights, their gradients and their state, and writes two of them."""
    a_pass = link_floor_seconds(needs.weights + needs.saved, budget, link)
    read, written = (link_floor_seconds(count * needs.gradients, budget, link) for count in (4, 3))
    return a_pass, a_pass, _duplex(read, written)
