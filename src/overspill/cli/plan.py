"""This module defines the command `overspill plan`."""

import json
from typing import Annotated

import typer

from overspill._base.optional import require
from overspill._base.sizes import parse_size
from overspill.cli.common import Json, show
from overspill.cli.terminal import stream
from overspill.diagnostics.formatting import format_table
from overspill.policy.platforms import PLATFORMS, THIS_MACHINE, find_platform, platform_key

_CANNOT_RUN = 3
_MOST_TOKENS, _LARGEST_BATCH = 1 << 27, 1 << 20
_MARGIN = 10


def plan(
    model: Annotated[
        str, typer.Argument(help="A model on the Hugging Face Hub, its folder, or its config.json.")
    ],
    budget: Annotated[
        str, typer.Option(metavar="SIZE", help="GPU memory (without a GPU, RAM): 8GiB, 1.5GB, 50%.")
    ],
    host_limit: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="The most RAM to pin.", show_default="3/4 of it, where it is known"
        ),
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=_MOST_TOKENS,
            metavar="N",
            help="Tokens in each sequence.",
            show_default="4096, or the model's most",
        ),
    ] = None,
    batch: Annotated[
        int, typer.Option(min=1, max=_LARGEST_BATCH, metavar="N", help="Sequences at once.")
    ] = 1,
    train: Annotated[bool, typer.Option("--train", help="Plan a full fine-tune.")] = False,
    lora: Annotated[bool, typer.Option("--lora", help="Plan a fine-tune with LoRA.")] = False,
    checkpointing: Annotated[
        bool, typer.Option(help="In training, compute activations again instead of saving them.")
    ] = True,
    pack: Annotated[bool, typer.Option(help="Pack weights where the runtime would.")] = True,
    platform: Annotated[
        str,
        typer.Option(metavar="NAME", help=f"{THIS_MACHINE} machine, or {', '.join(PLATFORMS)}."),
    ] = THIS_MACHINE,
    as_json: Json = False,
) -> None:
    """Say from a model's config whether a job can run, what goes where, and how fast it is."""
    for name, size in (("budget", budget), ("host limit", host_limit)):
        if size is not None:
            parse_size(size, name=name)
    is_local = platform_key(platform) in (THIS_MACHINE, f"{THIS_MACHINE}machine")
    chosen = None if is_local else find_platform(platform, THIS_MACHINE)
    require("torch", "transformers")
    from overspill.diagnostics.plan.config import read_config

    config = read_config(model)  # A bad one is refused before the seconds that PyTorch takes.
    from overspill.diagnostics.plan import forecast, output
    from overspill.diagnostics.plan.job import JobKind

    kind = JobKind.LORA if lora else JobKind.FINE_TUNE if train else JobKind.GENERATE
    options = {"context": context, "batch": batch, "checkpointing": checkpointing, "pack": pack}
    report = forecast.plan_job(config, chosen, budget, host_limit, kind=kind, **options)
    if as_json:
        stream(json.dumps(output.as_json(report), indent=2) + "\n")
    else:
        for label, text in output.summary(report):
            show(text, label, _MARGIN)
        for table in output.tables(report):
            stream("\n" + format_table(table, text_column=0))
        stream("\n" if report.notes else "")
        for note in report.notes:
            show(note, "Note", _MARGIN)
    if isinstance(report.answer, forecast.Infeasible):
        raise typer.Exit(_CANNOT_RUN)
