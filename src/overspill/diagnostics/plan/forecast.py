"""Whether a job can run, the nearest limits that would let it, and what more memory would buy."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from overspill._base.sizes import GIB, GRANULE, format_size, round_up
from overspill.diagnostics.plan import generating, placing, training
from overspill.diagnostics.plan.job import NO_LIMIT, Job, Outcome, Refusal, Work
from overspill.diagnostics.plan.shape import Shape
from overspill.policy.platforms import Platform

_STEPS = (0.25, 0.5)  # of the way to the most that is of use
_LEAST_GAIN = 1.05
_AS_FAST = 1.005  # it is shown as 1.00
_MOST_SQUEEZED = 8  # training gives up all but that part of its budget, for working memory


def forecast(shape: Shape, job: Job, platform: Platform) -> Outcome | Refusal:
    answer = _attempt(shape, job, platform)
    if isinstance(answer, Outcome):
        return answer
    room = _room(shape, job, platform)
    if job.work is not Work.GENERATE and job.budget // _MOST_SQUEEZED <= room < job.budget:
        squeezed = _attempt(shape, replace(job, budget=room), platform)
        if isinstance(squeezed, Outcome):
            return squeezed
    return Refusal(answer, _remedies(shape, job, platform))


def with_more_memory(shape: Shape, now: Outcome, platform: Platform) -> list[Outcome]:
    """Larger budgets, up to all that the job needs or the GPU has. Then a larger host limit.

    One that is slower is left out, unless it ends an overflow.
    """
    job, most = now.job, most_budget(shape, now, platform)
    budgets = set()
    if (gap := most - job.budget) > 0:
        unit = min(GIB, max(GRANULE, 1 << max(0, gap.bit_length() - 4)))
        budgets = {most, *(round_up(job.budget + int(gap * step), unit) for step in _STEPS)}
    larger = [budget for budget in sorted(budgets) if job.budget < budget <= most]
    answers = [_attempt(shape, replace(job, budget=budget), platform) for budget in larger]
    if job.host_limit < 2 * now.whole_bytes and (roomy := _with_more_host(shape, job, platform)):
        frees_the_gpu = roomy.overflow_bytes < now.overflow_bytes
        if frees_the_gpu or roomy.speed.seconds * _LEAST_GAIN < now.speed.seconds:
            answers.append(roomy)
    return [more for more in answers if isinstance(more, Outcome) and _is_no_worse(more, now)]


def most_budget(shape: Shape, now: Outcome, platform: Platform) -> int:
    """All that the job needs, or all that the GPU has room for."""
    return min(now.whole_bytes, _room(shape, now.job, platform))


def overflow_of(shape: Shape, job: Job, platform: Platform) -> int:
    answer = _attempt(shape, job, platform)
    return answer.overflow_bytes if isinstance(answer, Outcome) else 0


def gain_without_packing(shape: Shape, now: Outcome, platform: Platform) -> float | None:
    """The runtime decides to pack by the link's time, and does not count the host's."""
    raw = _attempt(shape, replace(now.job, pack=False), platform) if now.packed_bytes else None
    gain = now.speed.seconds / raw.speed.seconds if isinstance(raw, Outcome) else 0
    return gain if gain > _LEAST_GAIN else None


def _is_no_worse(more: Outcome, now: Outcome) -> bool:
    ends_overflow = now.overflow_bytes > 0 and not more.overflow_bytes
    return ends_overflow or more.speed.seconds <= now.speed.seconds * _AS_FAST


def _attempt(shape: Shape, job: Job, platform: Platform) -> Outcome | str:
    """Or the reason why not."""
    predict = generating.predict if job.work is Work.GENERATE else training.predict
    if (outcome := predict(shape, job, platform)) is None:
        return _why_not_placed(shape, job)
    total = outcome.total
    if total.fast_bytes + total.outside_bytes > platform.fast_bytes:
        return (
            f"It needs {format_size(total.fast_bytes)} of the budget and "
            f"{format_size(total.outside_bytes)} outside it, and the "
            f"{'GPU' if platform.has_gpu else 'machine'} has {format_size(platform.fast_bytes)}."
        )
    spill_file = total.disk_bytes + total.fast_bytes
    if platform.disk_bytes is not None and spill_file > platform.disk_bytes:
        return (
            f"The spill file needs {format_size(spill_file)}, and its disk has "
            f"{format_size(platform.disk_bytes)} free."
        )
    return outcome


def _why_not_placed(shape: Shape, job: Job) -> str:
    if job.budget < GRANULE:
        return f"The budget is less than one page, of {format_size(GRANULE)}."
    start = f"The weights take {format_size(shape.nbytes)}, which outgrows both limits"
    if placing.can_use_disk(shape, job):
        return f"{start}. Reading them from disk takes room for a matrix on its way."
    return (
        f"{start}, and {'quantized' if shape.quantization else 'trained'} ones cannot stay on disk."
    )


def _room(shape: Shape, job: Job, platform: Platform) -> int:
    """The largest round budget that leaves working memory."""
    working = generating.working_bytes if job.work is Work.GENERATE else training.working_bytes
    room = max(0, platform.fast_bytes - working(shape, job))
    return room - room % (GIB if room > 4 * GIB else GRANULE)


def _remedies(shape: Shape, job: Job, platform: Platform) -> list[Job]:
    def runs(job: Job) -> bool:
        return isinstance(_attempt(shape, job, platform), Outcome)

    def is_possible(job: Job) -> bool:
        is_in_ram = job.host_limit <= max(near.host_limit, platform.ram_bytes or NO_LIMIT)
        return is_in_ram and runs(job)

    def least(start: int, changed: Callable[[int], Job]) -> Job:
        sizes = range(start, start + 2 * placing.whole_size(shape), GRANULE)
        found = bisect_left(sizes, True, key=lambda n: placing.fits(shape, changed(n), platform))
        size = start + found * GRANULE
        # The weights have a place now. What lies beside them needs one too, if it can be had.
        roomy = size
        while overflow := overflow_of(shape, changed(roomy), platform):
            roomy += round_up(overflow, GRANULE)
        return changed(roomy if roomy > size and is_possible(changed(roomy)) else size)

    near = replace(job, budget=max(GRANULE, min(job.budget, _room(shape, job, platform))))
    by_budget = least(near.budget - near.budget % GRANULE, lambda n: replace(near, budget=n))
    remedies = [by_budget] if runs(by_budget) else []
    if not platform.has_gpu or (remedies and by_budget.budget <= near.budget):
        return remedies
    by_host = least(round_up(job.host_limit, GRANULE), lambda n: replace(near, host_limit=n))
    if is_possible(by_host):
        return [*remedies, by_host]
    roomy = _with_more_host(shape, near, platform)
    return [*remedies, roomy.job] if roomy else remedies


def _with_more_host(shape: Shape, job: Job, platform: Platform) -> Outcome | None:
    """With as much of the machine's RAM as the job would take."""
    outcome = _attempt(shape, replace(job, host_limit=platform.ram_bytes or NO_LIMIT), platform)
    if not isinstance(outcome, Outcome) or outcome.total.host_bytes <= job.host_limit:
        return None
    return replace(outcome, job=replace(job, host_limit=outcome.total.host_bytes))
