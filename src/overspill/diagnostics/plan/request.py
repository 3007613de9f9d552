"""From what was typed to a whole answer."""

from dataclasses import dataclass, replace

from overspill._base.errors import ArgumentError
from overspill._base.ram import DEFAULT_PINNED_SHARE, read_ram
from overspill._base.sizes import format_size, is_percentage, parse_size
from overspill.diagnostics.plan import forecast, here, survey, timing
from overspill.diagnostics.plan.config import Config
from overspill.diagnostics.plan.job import NO_LIMIT, Job, Outcome, Report, Work
from overspill.diagnostics.plan.shape import Shape
from overspill.policy.platforms import HERE, Platform

_USUAL_CONTEXT = 4096


@dataclass(frozen=True, slots=True)
class Request:
    budget: str
    host_limit: str | None
    context: int | None
    batch: int
    work: Work
    checkpointing: bool
    pack: bool


def report_on(config: Config, request: Request, platform: Platform | None) -> Report:
    """With no platform, it is for this machine."""
    if platform is None:
        machine = here.Here()
        shape = survey.shape_of(config, has_gpu=machine.has_gpu)
        platform, notes = machine.platform(shape.dtype), machine.notes
    else:
        shape, notes = survey.shape_of(config), []
    job = Job(
        budget=parse_size(request.budget, name="budget", whole=platform.fast_bytes),
        context=_context(request.context, shape),
        host_limit=_host_limit(request.host_limit, platform, notes),
        batch=request.batch,
        work=request.work,
        checkpointing=request.checkpointing,
        pack=request.pack,
    )
    if shape.quantization and job.work is Work.FINE_TUNE:
        job = replace(job, work=Work.LORA)
        notes.append("Quantized weights cannot be trained, so this plan is for LoRA.")
    answer, more = forecast.forecast(shape, job, platform), []
    if isinstance(answer, Outcome):
        more = forecast.with_more_memory(shape, answer, platform)
        if (budget := answer.job.budget) < job.budget:
            notes.append(f"To leave working memory, the budget shrinks to {format_size(budget)}.")
        if gain := forecast.gain_without_packing(shape, answer, platform):
            notes.append(f"Packing does not pay here: pack=False would be {gain:.2f} x as fast.")
        if platform.has_gpu and answer.total.disk_bytes:
            speed = timing.DISK_BYTES_PER_SECOND / 1e9
            notes.append(f"Only load and generate use the disk, here taken to read {speed:g} GB/s.")
        if any(weight.is_quantized for weight in shape.weights):
            notes.append(
                "Quantized kernels are taken to be as fast as plain ones. Many are slower."
            )
    return Report(shape, platform, job, answer, more, [*shape.notes, *notes])


def _context(given: int | None, shape: Shape) -> int:
    longest = shape.longest_context
    if given is None:
        return min(_USUAL_CONTEXT, longest or _USUAL_CONTEXT)
    if longest and given > longest:
        raise ArgumentError(
            f"A context of {given:,} tokens is more than the model's {longest:,}. Give at most "
            f"--context {longest}, or raise max_position_embeddings in a copy of the config."
        )
    return given


def _host_limit(given: str | None, platform: Platform, notes: list[str]) -> int:
    ram = platform.ram_bytes
    if not platform.has_gpu:
        notes += ["The CPU pins no RAM, so the host limit does not apply."] if given else []
        return NO_LIMIT
    if given is None:
        available = read_ram().available if platform.name == HERE else ram
        return NO_LIMIT if available is None else int(available * DEFAULT_PINNED_SHARE)
    if ram is None and is_percentage(given):
        raise ArgumentError(
            f"The RAM of {platform.name}'s host is unknown, so give the host limit as a size, such "
            "as 64GiB."
        )
    limit = min(NO_LIMIT, parse_size(given, name="host limit", whole=ram))
    if ram is not None and limit > ram:
        notes.append(f"The host limit is cut to the machine's RAM, {format_size(ram)}.")
        return ram
    return limit
