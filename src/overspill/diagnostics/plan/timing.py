"""How long a pass over the weights takes.

The cost model knows the link and the ring. To that are added the arithmetic, which it takes as
given, and the host's time. The constants are fitted to the figures in docs/performance.md.
"""

from dataclasses import replace
from typing import NamedTuple

from overspill.diagnostics.plan.job import Bound
from overspill.diagnostics.plan.placing import Placed, machine_of
from overspill.diagnostics.plan.shape import Call, Role, Shape, Weight
from overspill.policy.platforms import USUAL_LAYER_SECONDS, Platform
from overspill.policy.weights import packing
from overspill.policy.weights.cost import PREFILL_ROWS, Access, Use, call_seconds

DISK_BYTES_PER_SECOND = 1.28e9
"""For weights that outgrow a GPU's host."""
_FLOAT32_SLOWDOWN = 10  # PyTorch leaves it off the tensor cores

# A usual host's time, besides each layer's: once something spills, ours for each product.
_ROUTING_SECONDS = 1.28e-3
_STAND_IN_SECONDS, _UNPACKING_SECONDS, _STAGING_SECONDS = 45e-6, 75e-6, 110e-6
_COUNTING_SECONDS = 240e-6  # of a router's choices


class Pass(NamedTuple):
    seconds: float
    """If only weights used the link."""
    busy: dict[Bound, float]
    """How long each thing that could hold it up has work."""

    def with_traffic(self, link_seconds: float, host_seconds: float = 0) -> "Pass":
        """With more work, which overlaps with the rest."""
        more = {Bound.LINK: link_seconds, Bound.HOST: host_seconds}
        busy = {bound: seconds + more.get(bound, 0) for bound, seconds in self.busy.items()}
        return Pass(max(self.seconds, *busy.values()), busy)


def bound_of(busy: dict[Bound, float], platform: Platform) -> Bound:
    bound = max(busy, key=busy.__getitem__)
    return Bound.DISK if bound is Bound.LINK and not platform.has_gpu else bound


def flops_seconds(flops: float, shape: Shape, platform: Platform) -> float:
    slowdown = _FLOAT32_SLOWDOWN if platform.has_gpu and shape.itemsize > 2 else 1
    return flops * slowdown / platform.flops_per_second


def products_seconds(shape: Shape, platform: Platform, call: Call) -> float:
    """With everything resident. Each takes as long as its arithmetic, or as reading its weight."""

    def seconds(weight: Weight) -> float:
        rows = call.rows(weight)
        reading = weight.read_bytes(rows) / platform.fast_bytes_per_second
        return max(reading, flops_seconds(weight.token_flops * rows, shape, platform))

    return sum(map(seconds, shape.weights))


def time_pass(shape: Shape, placed: Placed, platform: Platform, call: Call, compute: float) -> Pass:
    """`compute` is what the pass would take of the processor with everything resident."""
    plan, link = placed.plan, platform.link_bytes_per_second
    machine = replace(machine_of(platform), fast_bytes_per_second=platform.fast_bytes_per_second)
    uses = {
        block: use
        for block in placed.profile
        if (use := _true_use(shape, placed, block, call)).heat
    }
    # The cost model tests a placement with at least PREFILL_ROWS. Here the rows are known.
    inflation = max(1, PREFILL_ROWS / max(use.rows for use in uses.values()))
    unscaled = replace(machine, rows_per_pass=machine.rows_per_pass * inflation)
    served = packing.as_served(uses, plan.packed)
    crossing = 0.0
    for block, use in served.items():
        is_reread = use.is_reread and not machine.can_stage(use, plan.ring_bytes)
        passes = machine.passes(use.rows) if is_reread else 1
        crossing += (use.size - plan.fast_bytes[block]) * use.heat * passes / link

    from_disk = call.read_bytes(placed.on_disk)
    alone = [weight for weight in placed.packed_alone if call.rows(weight)]
    compute += machine.unpack_seconds(sum(weight.nbytes for weight in alone), len(alone))
    host = _host_seconds(shape, placed, call) * platform.layer_seconds / USUAL_LAYER_SECONDS
    in_turn = compute if platform.has_gpu else compute + host  # a CPU runs its own kernels
    busy = {
        Bound.COMPUTE: compute,
        Bound.HOST: host,
        Bound.LINK: crossing + from_disk / link,
        Bound.DISK: from_disk / DISK_BYTES_PER_SECOND,
    }
    return Pass(max(call_seconds(served, plan, unscaled, in_turn), *busy.values()), busy)


def _true_use(shape: Shape, placed: Placed, block: int, call: Call) -> Use:
    """The planner's view is rounded, and misses what quantized kernels read."""
    use, members = placed.profile[block], placed.blocks[block]
    largest = max(members, key=lambda weight: weight.nbytes)
    rows = max(1, round(call.rows(largest) * largest.share))
    use = replace(use, heat=call.read_bytes(members) / use.size, rows=rows)
    rereads = shape.kernels_reread if largest.is_quantized else largest.role is Role.EXPERTS
    if rereads and use.access is not Access.GEMM:  # as a product too large to stage is
        return replace(use, access=Access.GEMM, operand=placed.plan.ring_bytes + 1)
    return use


def _host_seconds(shape: Shape, placed: Placed, call: Call) -> float:
    layers = shape.layers - (0 if call.has_prompt else shape.encoder_layers)
    seconds = layers * USUAL_LAYER_SECONDS + shape.routed_layers * _ROUTING_SECONDS
    if not placed.spills:
        return seconds
    for weight in filter(call.rows, shape.weights):
        if weight.is_multiplied and not weight.is_quantized:
            is_stacked = weight.role is Role.EXPERTS and weight.matrices > 1
            seconds += _COUNTING_SECONDS if is_stacked else weight.share * _STAND_IN_SECONDS
    for block, use in placed.profile.items():
        spills = placed.plan.fast_bytes[block] < placed.plan.packed.get(block, use.size)
        if spills and use.access is Access.GEMM:
            seconds += sum(_STAGING_SECONDS for _ in filter(call.rows, placed.blocks[block]))
    return seconds + sum(_UNPACKING_SECONDS for _ in filter(call.rows, placed.packed))
