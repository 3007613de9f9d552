"""This module forecasts inference: a prefill as long as the context, then one decode step."""

from overspill._base.sizes import GRANULE, round_up
from overspill.diagnostics.plan import placement, timing
from overspill.diagnostics.plan.job import Forecast, PlanJob, SpeedEstimate
from overspill.diagnostics.plan.shape import ModelShape, PassSize
from overspill.policy.budget import even_shares
from overspill.policy.platforms import Platform
from overspill.policy.weights.cost import link_floor_seconds

_PAGING_SHARE = 0.6  # Paging adds this share to a layer's host time, by `benchmarks/cache.py`.
_CACHE_PASSES = 3  # A token copies the KV cache, and then reads it.
_LAYERS_IN_FLIGHT = 3
_COPIES_OF_THE_WIDEST = 3


def working_bytes(shape: ModelShape, job: PlanJob) -> int:
    widest = max(weight.token_values for weight in shape.body)
    logits = 2 * shape.vocabulary * (job.batch if shape.generates else job.tokens)
    values = _COPIES_OF_THE_WIDEST * widest * job.tokens + logits
    layer = max(_cache_sizes(shape, job), default=0)
    return int(values * shape.itemsize) + _LAYERS_IN_FLIGHT * layer


def predict(shape: ModelShape, job: PlanJob, platform: Platform) -> Forecast | None:
    if (placed := placement.place(shape, job, platform)) is None:
        return None
    parts, weights = placed.parts(platform), placement.whole_size(shape)
    sizes = _cache_sizes(shape, job)
    paged = [round_up(size, GRANULE) for size in sizes if size > GRANULE]
    shares = even_shares(job.budget - weights, paged)
    cache = placement.place_beside(parts, job, platform, sum(paged), sum(shares))
    spilled, overflow = cache.slow_bytes, cache.outside_bytes
    parts["cache"] = cache._replace(outside_bytes=overflow + max(0, sum(sizes) - sum(paged)))
    paged_layers = sum(share < size for share, size in zip(shares, paged, strict=True))
    paging_seconds = _PAGING_SHARE * platform.layer_seconds * paged_layers if spilled else 0
    link = platform.link_bytes_per_second

    def speed(forward: PassSize) -> SpeedEstimate:
        attention = job.batch * shape.attention_flops(job.context, forward.tokens // job.batch)
        compute = timing.gemm_seconds(shape, platform, forward) + max(
            timing.flops_seconds(attention, shape, platform),
            _CACHE_PASSES * sum(sizes) / platform.fast_bytes_per_second,
        )
        touched = forward.read_bytes(shape.weights)
        if forward.has_prompt:  # The KV cache is written zero-copy.
            timed = timing.time_pass(shape, placed, platform, forward, compute + spilled / link)
        else:  # It is prefetched a layer ahead.
            timed = timing.time_pass(shape, placed, platform, forward, compute)
            timed = timed.with_traffic(spilled / link, paging_seconds)
        floor = link_floor_seconds(int(touched) + sum(shares) + spilled, job.budget, link)
        if placed.on_disk:
            in_memory, disk = job.budget + job.host_limit, timing.DISK_BYTES_PER_SECOND
            floor = max(floor, link_floor_seconds(int(touched), in_memory, disk))
        return timed.estimate(forward.tokens, floor, platform)

    prompt = PassSize(job.tokens, job.batch)
    token = PassSize(job.batch, job.batch, has_prompt=False)
    passes = {"decode": token, "prefill": prompt} if shape.generates else {"forward": prompt}
    speeds = {name: speed(forward) for name, forward in passes.items()}
    return Forecast(job, parts, speeds, placed.packed_bytes, weights + sum(paged), overflow)


def _cache_sizes(shape: ModelShape, job: PlanJob) -> list[int]:
    return [job.batch * layer.tokens_kept(job.context) * layer.token_bytes for layer in shape.cache]
