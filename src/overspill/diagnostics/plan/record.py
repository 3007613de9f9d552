"""A report as JSON's values."""

import dataclasses

from overspill.diagnostics.plan.job import NO_LIMIT, Job, Outcome, Refusal, Report


def as_object(report: Report) -> dict[str, object]:
    shape, job, answer = report.shape, report.job, report.answer
    outcome = answer if isinstance(answer, Outcome) else None
    refusal = answer if isinstance(answer, Refusal) else None
    return {
        "can_run": outcome is not None,
        "reason": refusal and refusal.reason,
        "remedies": [_limits(job) for job in refusal.remedies] if refusal else [],
        "model": {
            "type": shape.kind,
            "generates": shape.generates,
            "parameters": shape.parameters,
            "dtype": shape.dtype,
            "quantization": shape.quantization,
            "weight_bytes": shape.nbytes,
            "token_bytes": shape.token_bytes,
        },
        "platform": dataclasses.asdict(report.platform),
        "job": {
            **_limits(job),
            "context": job.context,
            "batch": job.batch,
            "work": job.work,
            "checkpointing": job.checkpointing,
            "pack": job.pack,
        },
        "memory": outcome and {name: part._asdict() for name, part in outcome.parts.items()},
        "packed_bytes": outcome and outcome.packed_bytes,
        "overflow_bytes": outcome and outcome.overflow_bytes,
        "speed": outcome and _speeds(outcome),
        "more_memory": [
            {**_limits(more.job), "speed": _speeds(more)} for more in report.with_more_memory
        ],
        "notes": report.notes,
    }


def _limits(job: Job) -> dict[str, int | None]:
    host_limit = None if job.host_limit >= NO_LIMIT else job.host_limit
    return {"budget_bytes": job.budget, "host_limit_bytes": host_limit}


def _speeds(outcome: Outcome) -> dict[str, object]:
    return {
        name: speed._asdict() | {"tokens_per_second": speed.tokens_per_second}
        for name, speed in outcome.speeds.items()
    }
