"""`overspill plan`."""

import json
from typing import Annotated

import typer

from overspill._api import require
from overspill._base.errors import ArgumentError
from overspill._base.sizes import parse_size
from overspill.cli.machine import Json, show
from overspill.cli.terminal import stream
from overspill.policy.platforms import HERE, PLATFORMS, Platform, key_of

_CANNOT_RUN = 3
_MOST_TOKENS, _LARGEST_BATCH = 1 << 27, 1 << 20
_MARGIN = 10


def plan(
    model: Annotated[
        str, typer.Argument(help="A model on the Hugging Face Hub, its folder, or its config.json.")
    ],
    budget: Annotated[
        str,
        typer.Option(metavar="SIZE", help="GPU memory (without a GPU, RAM): 8GiB, 1.5GB, 50%."),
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
        str, typer.Option(metavar="NAME", help=f"{HERE} machine, or {', '.join(PLATFORMS)}.")
    ] = HERE,
    as_json: Json = False,
) -> None:
    """Say from a model's config whether a job can run, what goes where, and how fast it is."""
    for name, size in (("budget", budget), ("host limit", host_limit)):
        if size is not None:
            parse_size(size, name=name)
    chosen = _platform(platform)
    require("torch", "transformers")
    from overspill.diagnostics.plan.config import read_config

    config = read_config(model)  # before the seconds that importing PyTorch takes
    from overspill.diagnostics.plan import record, wording
    from overspill.diagnostics.plan.job import Refusal, Work
    from overspill.diagnostics.plan.request import Request, report_on

    work = Work.LORA if lora else Work.FINE_TUNE if train else Work.GENERATE
    request = Request(budget, host_limit, context, batch, work, checkpointing, pack)
    report = report_on(config, request, chosen)
    if as_json:
        stream(json.dumps(record.as_object(report), indent=2) + "\n")
    else:
        _show(wording.summary(report), wording.tables(report), report.notes)
    if isinstance(report.answer, Refusal):
        raise typer.Exit(_CANNOT_RUN)


def _platform(name: str) -> Platform | None:
    key = key_of(name)
    if key not in (HERE, f"{HERE}machine", *PLATFORMS):
        raise ArgumentError(
            f"There is no platform {name!r}. Give one of {', '.join([HERE, *PLATFORMS])}."
        )
    return PLATFORMS.get(key)


def _show(summary: list[tuple[str, str]], tables: list[list[list[str]]], notes: list[str]) -> None:
    for label, text in summary:
        show(text, label, _MARGIN)
    for table in tables:
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        show()
        for label, *cells in table:
            figures = (cell.rjust(width + 2) for cell, width in zip(cells, widths[1:], strict=True))
            stream((label.ljust(widths[0]) + "".join(figures)).rstrip() + "\n")
    if notes:
        show()
    for note in notes:
        show(note, "Note", _MARGIN)
