"""This module predicts how long one forward or backward pass over the weights takes.

The runtime's cost model knows the link and the staging slots. This adds the arithmetic and the
host's time. The constants are fitted to the figures in docs/performance.md.
"""

from dataclasses import replace
from typing import NamedTuple

from overspill.diagnostics.plan.job import Bottleneck, SpeedEstimate
from overspill.diagnostics.plan.placement import PlacedWeights, cost_model_of
from overspill.diagnostics.plan.shape import ModelShape, PassSize, WeightRole
from overspill.policy.platforms import USUAL_LAYER_SECONDS, Platform
from overspill.policy.weights import packing
from overspill.policy.weights.cost import PREFILL_ROWS, BlockUse, WeightAccess, pass_seconds

DISK_BYTES_PER_SECOND = 1.28e9  # It is for weights that outgrow a GPU's host.
_FLOAT32_SLOWDOWN = 10  # PyTorch leaves it off the tensor cores.

# A usual host takes these times besides each layer's. All but routing start once something spills.
_ROUTING_SECONDS = 1.28e-3
_OVERRIDE_SECONDS, _UNPACKING_SECONDS, _STAGING_SECONDS = 45e-6, 75e-6, 110e-6
_COUNTING_SECONDS = 240e-6  # This goes to counting a router's choices.


class PassTime(NamedTuple):
    seconds: float  # It holds if only weights use the link.
    busy: dict[Bottleneck, float]  # Each possible bottleneck has work for this long.

    def with_traffic(self, link_seconds: float, host_seconds: float = 0) -> "PassTime":
        """Return the time with more work, which overlaps with the rest."""
        more = {Bottleneck.LINK: link_seconds, Bottleneck.HOST: host_seconds}
        busy = {bound: seconds + more.get(bound, 0) for bound, seconds in self.busy.items()}
        return PassTime(max(self.seconds, *busy.values()), busy)

    def estimate(self, tokens: int, floor_seconds: float, platform: Platform) -> SpeedEstimate:
        bound = max(self.busy, key=self.busy.__getitem__)
        bound = Bottleneck.DISK if bound is Bottleneck.LINK and not platform.has_gpu else bound
        return SpeedEstimate(tokens, self.seconds, bound, floor_seconds, tokens / self.seconds)


def flops_seconds(flops: float, shape: ModelShape, platform: Platform) -> float:
    slowdown = _FLOAT32_SLOWDOWN if platform.has_gpu and shape.itemsize > 2 else 1
    return flops * slowdown / platform.flops_per_second


def gemm_seconds(shape: ModelShape, platform: Platform, forward: PassSize) -> float:
    """Return the time of all GEMMs when resident. Each is bound by arithmetic or by reading."""
    seconds = 0.0
    for weight in shape.weights:
        rows = forward.rows(weight)
        reading = weight.read_bytes(rows) / platform.fast_bytes_per_second
        seconds += max(reading, flops_seconds(weight.token_flops * rows, shape, platform))
    return seconds


def time_pass(
    shape: ModelShape, placed: PlacedWeights, platform: Platform, forward: PassSize, compute: float
) -> PassTime:
    """Time a pass that would keep the processor busy for `compute` with everything resident."""
    plan, link = placed.plan, platform.link_bytes_per_second
    machine = replace(cost_model_of(platform), fast_bytes_per_second=platform.fast_bytes_per_second)
    exact = {block: _exact_use(shape, placed, block, forward) for block in placed.profile}
    uses = {block: use for block, use in exact.items() if use.heat}
    # The cost model tests a placement with at least PREFILL_ROWS. Here the rows are known.
    inflation = max(1, PREFILL_ROWS / max(use.rows for use in uses.values()))
    unscaled = replace(machine, rows_per_read=machine.rows_per_read * inflation)
    served = packing.as_served(uses, plan.packed)
    crossing = 0.0
    for block, use in served.items():
        is_reread = use.is_reread and not machine.can_stage(use, plan.ring_bytes)
        passes = machine.rereads(use.rows) if is_reread else 1
        crossing += (use.size - plan.fast_bytes[block]) * use.heat * passes / link

    from_disk = forward.read_bytes(placed.on_disk)
    alone = [weight for weight in placed.packed_alone if forward.rows(weight)]
    compute += machine.unpack_seconds(sum(weight.nbytes for weight in alone), len(alone))
    host = _host_seconds(shape, placed, forward) * platform.layer_seconds / USUAL_LAYER_SECONDS
    in_turn = compute if platform.has_gpu else compute + host  # A CPU runs its own kernels.
    busy = {
        Bottleneck.COMPUTE: compute,
        Bottleneck.HOST: host,
        Bottleneck.LINK: crossing + from_disk / link,
        Bottleneck.DISK: from_disk / DISK_BYTES_PER_SECOND,
    }
    return PassTime(max(pass_seconds(served, plan, unscaled, in_turn), *busy.values()), busy)


def _exact_use(shape: ModelShape, placed: PlacedWeights, block: int, forward: PassSize) -> BlockUse:
    """Return a block's use without the planner's rounding, and with what quantized kernels read."""
    use, members = placed.profile[block], placed.blocks[block]
    largest = max(members, key=lambda weight: weight.nbytes)
    rows = max(1, round(forward.rows(largest) * largest.share))
    use = replace(use, heat=forward.read_bytes(members) / use.size, rows=rows)
    rereads = shape.kernels_reread if largest.is_quantized else largest.role is WeightRole.EXPERTS
    if rereads and use.access is not WeightAccess.GEMM:  # A GEMM too large to stage does so too.
        return replace(use, access=WeightAccess.GEMM, operand=placed.plan.ring_bytes + 1)
    return use


def _host_seconds(shape: ModelShape, placed: PlacedWeights, forward: PassSize) -> float:
    layers = shape.layers - (0 if forward.has_prompt else shape.encoder_layers)
    seconds = layers * USUAL_LAYER_SECONDS + shape.routed_layers * _ROUTING_SECONDS
    if not placed.spills:
        return seconds
    for weight in filter(forward.rows, shape.weights):
        if weight.is_gemm_operand and not weight.is_quantized:
            is_stacked = weight.role is WeightRole.EXPERTS and weight.matrices > 1
            seconds += _COUNTING_SECONDS if is_stacked else weight.share * _OVERRIDE_SECONDS
    for block, use in placed.profile.items():
        spills = placed.plan.fast_bytes[block] < placed.plan.packed.get(block, use.size)
        if spills and use.access is WeightAccess.GEMM:
            seconds += sum(_STAGING_SECONDS for _ in filter(forward.rows, placed.blocks[block]))
    return seconds + sum(_UNPACKING_SECONDS for _ in filter(forward.rows, placed.packed))
