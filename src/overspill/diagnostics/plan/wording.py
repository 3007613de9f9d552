"""A report as sentences and tables."""

from overspill._base.sizes import format_enough, format_size
from overspill.diagnostics.plan.forecast import most_budget, overflow_of
from overspill.diagnostics.plan.job import (
    LORA_RANK,
    NO_LIMIT,
    Bound,
    Job,
    Outcome,
    Refusal,
    Report,
    Work,
)
from overspill.diagnostics.plan.shape import Shape
from overspill.policy.platforms import Platform

Table = list[list[str]]

_PARTS = {
    "weights": "Weights",
    "slots": "Slots and scratch",
    "cache": "KV cache",
    "activations": "Activations, gradients",
    "optimizer": "Optimizer state",
    "working": "Working memory",
}
_BOUNDS = {
    Bound.LINK: "the link",
    Bound.DISK: "the disk",
    Bound.HOST: "launching kernels",
    Bound.COMPUTE: "computing",
}


def summary(report: Report) -> list[tuple[str, str]]:
    return [
        ("Model", _model(report.shape)),
        ("Platform", _platform(report.platform)),
        ("Job", _job(report.job, report.shape)),
        ("Can run", _verdict(report)),
    ]


def tables(report: Report) -> list[Table]:
    if isinstance(outcome := report.answer, Refusal):
        return []
    more = [_more(report, outcome)] if report.with_more_memory else []
    return [_memory(outcome), _speed(outcome), *more]


def _model(shape: Shape) -> str:
    count = shape.parameters
    size = f"{count / 1e9:,.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
    return (
        f"{shape.kind}, {size} parameters in {shape.quantization or shape.dtype}: "
        f"{format_size(shape.nbytes)}, of which a token reads {format_size(shape.token_bytes)}"
    )


def _platform(platform: Platform) -> str:
    memory, link = ("GPU memory", "link") if platform.has_gpu else ("RAM", "disk")
    return (
        f"{platform.description} ({platform.source}): {format_size(platform.fast_bytes)} of "
        f"{memory}, a {platform.link_bytes_per_second / 1e9:.3g} GB/s {link}"
    )


def _job(job: Job, shape: Shape) -> str:
    tokens = f"{job.batch:,} x {job.context:,} tokens"
    work = f"generating after {tokens}" if shape.generates else f"one pass over {tokens}"
    if job.work is not Work.GENERATE:
        kind = f"LoRA of rank {LORA_RANK}" if job.work is Work.LORA else "a full fine-tune"
        work = f"{kind} on {tokens}, {'with' if job.checkpointing else 'without'} checkpointing"
    host = f" and a host limit of {format_size(job.host_limit)}" * (job.host_limit < NO_LIMIT)
    return f"{work}, in a budget of {format_size(job.budget)}{host}"


def _verdict(report: Report) -> str:
    if isinstance(answer := report.answer, Refusal):
        ways = ", or ".join(_remedy(job, report) for job in answer.remedies)
        otherwise = "No limits work here: it needs a smaller batch, context or model, or more room."
        return f"No. {answer.reason} {f'It runs with {ways}.' if ways else otherwise}"
    if answer.whole_bytes <= answer.job.budget:
        return "Yes, and nothing spills, so a larger budget would buy nothing."
    total = answer.total
    slow = ((total.host_bytes, "of pinned RAM"), (total.disk_bytes, "on disk"))
    taken = " and ".join(f"{format_size(nbytes)} {where}" for nbytes, where in slow if nbytes)
    sentences = [f"Yes, with {taken}." if taken else "Yes."]
    if answer.overflow_bytes:
        sentences = [
            f"Only if the GPU has {format_size(answer.overflow_bytes)} to spare beyond the budget "
            "and working memory, since the host limit is full."
        ]
    if answer.packed_bytes:
        packed = format_size(answer.packed_bytes)
        sentences.append(f"{packed} of weights are served packed, which can beat the floor.")
    if not any(more.job.budget > answer.job.budget for more in report.with_more_memory):
        has_room = most_budget(report.shape, answer, report.platform) > answer.job.budget
        sentences.append(
            "A larger budget would be no faster."
            if has_room
            else "There is no room for a larger budget."
        )
    return " ".join(sentences)


def _remedy(job: Job, report: Report) -> str:
    options = _options(job, report.job)
    if overflow := overflow_of(report.shape, job, report.platform):
        return f"{options} if the GPU has {format_size(overflow)} to spare beyond the budget"
    return options


def _options(job: Job, before: Job) -> str:
    changes = (
        ("--budget", job.budget, before.budget),
        ("--host-limit", job.host_limit, before.host_limit),
    )
    return " ".join(f"{option} {format_enough(new)}" for option, new, old in changes if new != old)


def _memory(outcome: Outcome) -> Table:
    heads = ["In the budget", "Pinned RAM", "On disk", "Outside the budget"]
    rows = {_PARTS[name]: part for name, part in outcome.parts.items() if any(part)}
    rows["In all"] = outcome.total
    shown = [index for index, nbytes in enumerate(outcome.total) if nbytes]
    return [
        ["Memory", *(heads[index] for index in shown)],
        *(
            [label, *(format_size(part[index]) if part[index] else "" for index in shown)]
            for label, part in rows.items()
        ),
    ]


def _speed(outcome: Outcome) -> Table:
    table = [["Expected", "Tokens/s", "Time", "Floor", "Bound by"]]
    for name, speed in outcome.speeds.items():
        floor = _time(speed.floor_seconds) if speed.floor_seconds else "none"
        rate = _figure(speed.tokens_per_second)
        table.append([name.capitalize(), rate, _time(speed.seconds), floor, _BOUNDS[speed.bound]])
    return table


def _more(report: Report, now: Outcome) -> Table:
    table = [["With more memory", *(f"{name.capitalize()}, tokens/s" for name in now.speeds), ""]]
    for more in report.with_more_memory:
        rates = (
            f"{_figure(speed.tokens_per_second)} ({now.speeds[name].seconds / speed.seconds:.2f} x)"
            for name, speed in more.speeds.items()
        )
        remark = "packed" if more.packed_bytes else ""
        remark = "keeps to the budget" if now.overflow_bytes and not more.overflow_bytes else remark
        remark = "nothing spills" if more.whole_bytes <= more.job.budget else remark
        table.append([_options(more.job, now.job), *rates, remark])
    return table


def _time(seconds: float) -> str:
    return f"{_figure(seconds)} s" if seconds >= 1 else f"{_figure(seconds * 1e3)} ms"


def _figure(value: float) -> str:
    """To three digits, which is more than a forecast has."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"
