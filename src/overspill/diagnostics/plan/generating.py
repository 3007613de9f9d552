"""A prompt as long as the context, and then one more token if the model generates."""

from overspill._base.sizes import GRANULE, round_up
from overspill.diagnostics.plan import placing, timing
from overspill.diagnostics.plan.job import RUNTIME_BYTES, Job, Outcome, Part, Speed
from overspill.diagnostics.plan.shape import Call, Shape
from overspill.policy.budget import even_shares
from overspill.policy.platforms import Platform
from overspill.policy.weights.cost import link_floor_seconds

_PAGING_SHARE = 0.6  # of the host's time for a layer, by `benchmarks/cache.py host`
_CACHE_PASSES = 3  # a token copies the cache, and then reads it
_LAYERS_IN_FLIGHT = 3
_COPIES_OF_THE_WIDEST = 3


def working_bytes(shape: Shape, job: Job) -> int:
    widest = max(weight.token_values for weight in shape.body)
    logits = 2 * shape.vocabulary * (job.batch if shape.generates else job.tokens)
    values = _COPIES_OF_THE_WIDEST * widest * job.tokens + logits
    layer = max(_cache_sizes(shape, job), default=0)
    return RUNTIME_BYTES + int(values * shape.itemsize) + _LAYERS_IN_FLIGHT * layer


def predict(shape: Shape, job: Job, platform: Platform) -> Outcome | None:
    if (placed := placing.place(shape, job, platform)) is None:
        return None
    parts, weights = placed.parts(platform), placing.whole_size(shape)
    sizes = _cache_sizes(shape, job)
    paged = [round_up(size, GRANULE) for size in sizes if size > GRANULE]
    shares = even_shares(job.budget - weights, paged)
    cache = placing.beside(parts, job, platform, sum(paged), sum(shares))
    spilled, overflow = cache.host_bytes + cache.disk_bytes, cache.outside_bytes
    parts["cache"] = cache._replace(outside_bytes=overflow + max(0, sum(sizes) - sum(paged)))
    parts["working"] = Part(outside_bytes=working_bytes(shape, job))
    tapes = sum(share < size for share, size in zip(shares, paged, strict=True)) if spilled else 0
    link = platform.link_bytes_per_second

    def speed(call: Call) -> Speed:
        attention = job.batch * shape.attention_flops(job.context, call.tokens // job.batch)
        compute = timing.products_seconds(shape, platform, call) + max(
            timing.flops_seconds(attention, shape, platform),
            _CACHE_PASSES * sum(sizes) / platform.fast_bytes_per_second,
        )
        touched = call.read_bytes(shape.weights)
        if call.has_prompt:  # the cache is written in place
            timed = timing.time_pass(shape, placed, platform, call, compute + spilled / link)
        else:  # it is fetched a layer ahead
            timed = timing.time_pass(shape, placed, platform, call, compute)
            timed = timed.with_traffic(
                spilled / link, tapes * _PAGING_SHARE * platform.layer_seconds
            )
        floor = link_floor_seconds(int(touched) + sum(shares) + spilled, job.budget, link)
        if placed.on_disk:
            in_memory, disk = job.budget + job.host_limit, timing.DISK_BYTES_PER_SECOND
            floor = max(floor, link_floor_seconds(int(touched), in_memory, disk))
        return Speed(call.tokens, timed.seconds, timing.bound_of(timed.busy, platform), floor)

    prompt, token = Call(job.tokens, job.batch), Call(job.batch, job.batch, has_prompt=False)
    calls = {"decode": token, "prefill": prompt} if shape.generates else {"forward": prompt}
    speeds = {name: speed(call) for name, call in calls.items()}
    packed = sum(weight.nbytes for weight in placed.packed)
    return Outcome(job, parts, speeds, packed, weights + sum(paged), overflow)


def _cache_sizes(shape: Shape, job: Job) -> list[int]:
    return [job.batch * layer.tokens_kept(job.context) * layer.token_bytes for layer in shape.cache]
