"""This module is the command `overspill generate`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from overspill._base.optional import require
from overspill._base.sizes import format_size, parse_size
from overspill.cli.terminal import say, stream
from overspill.cli.tracing import TraceOption, TraceWriter

if TYPE_CHECKING:
    from overspill.generation.greedy import GenerationResult


def generate(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(help="A model on the Hugging Face Hub, or a checkpoint's folder.")
    ],
    prompt: Annotated[str, typer.Argument(help="What to ask, or with --raw the text to continue.")],
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The most GPU memory (without a GPU, RAM) for weights: 8GiB, 1.5GB, 50%.",
            show_default="what is free",
        ),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Stop here.")] = 128,
    raw: Annotated[bool, typer.Option("--raw", help="Leave out the chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    device: Annotated[
        str | None, typer.Option(help="cuda, cuda:N or cpu.", show_default="a GPU if there is one")
    ] = None,
    host_limit: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="The most RAM to pin.", show_default="3/4 of what is available"
        ),
    ] = None,
    spill_dir: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER",
            help="Where to keep a spill file, if one is needed.",
            show_default="~/.cache/overspill",
        ),
    ] = None,
    pack: Annotated[
        bool, typer.Option(help="Pack weights losslessly to spare the link. It takes more RAM.")
    ] = True,
    trace: TraceOption = None,
) -> None:
    """Stream greedy text from a model, under a budget that may be smaller than the model."""
    for name, size in (("budget", budget), ("host limit", host_limit)):
        if size is not None:
            parse_size(size, name=name)  # before the seconds that importing PyTorch takes
    if trace is not None:
        _trace(["generate", *_options_for_child(context), "--", model, prompt], trace)
    require("torch", "transformers")
    from overspill.generation.greedy import generate as run
    from overspill.torch.loading.settings import OffloadSettings, choose_device

    chosen = choose_device(device)
    settings = OffloadSettings(
        device=chosen, budget=budget, host_limit=host_limit, spill_dir=spill_dir, pack=pack
    )
    on_text = (lambda _: None) if as_json else stream
    result = run(model, prompt, settings, max_new_tokens=max_new_tokens, raw=raw, on_text=on_text)
    if as_json:
        fields = dataclasses.asdict(result)
        del fields["activation_bytes"]
        stats = fields.pop("stats")
        stream(json.dumps(fields | stats) + "\n")
    else:
        stream("\n")
        say("\n" + "\n".join(f"{label:<9}{text}" for label, text in _summary(result)))


def _options_for_child(context: typer.Context) -> Iterator[str]:
    """Yield the options that were given, apart from --trace."""
    for option in context.command.params:
        flag, value = (option.secondary_opts or option.opts)[0], context.params[str(option.name)]
        if flag.startswith("--") and flag != "--trace" and value != option.default:
            yield flag if isinstance(value, bool) else f"{flag}={value}"


def _trace(arguments: list[str], path: Path) -> NoReturn:
    """Run in a child, so that the trace is written even if that is killed for lack of memory."""
    from overspill.launcher.child import ChildProcess, exit_like, original_environment

    with TraceWriter(path) as tracer:
        command = [sys.executable, "-P", "-m", "overspill", *arguments]
        exit_code = ChildProcess(command, original_environment() | tracer.environment).wait()
        line = tracer.finish(["overspill", *arguments])
    with contextlib.suppress(OSError):
        say(f"overspill: {line}")
    exit_like(exit_code)


def _summary(result: GenerationResult) -> list[tuple[str, str]]:
    stats = result.stats
    on_gpu = result.activation_bytes is not None
    fast, slow = (f"on the {result.device}", "in pinned RAM") if on_gpu else ("in RAM", "on disk")
    parts = (
        (", {} " + slow, stats.slow_bytes),
        (", {} on disk", stats.disk_bytes),
        (", staged through {} of slots", stats.slot_bytes),
        ("; {} of weights are served packed", stats.packed_bytes),
        ("; {} of all that is the KV cache", stats.cache_bytes),
    )
    weights = f"{format_size(stats.fast_bytes - stats.slot_bytes)} {fast}"
    weights += "".join(text.format(format_size(nbytes)) for text, nbytes in parts if nbytes)
    runtime = f"{format_size(result.runtime_bytes)} of RAM for Python and PyTorch"
    if result.activation_bytes is not None:
        runtime += f", {format_size(result.activation_bytes)} of GPU memory for activations"
    speed = f"{result.first_token_seconds:.2f} s to the first token"
    if rate := result.tokens_per_second:
        speed = f"{rate:.1f} tokens/s, after {speed}"
    rows = [
        ("Weights", weights),
        ("Budget", f"{format_size(stats.budget_bytes)}, peak {format_size(stats.peak_fast_bytes)}"),
        ("Runtime", f"{runtime}, outside the budget"),
        ("Speed", speed),
    ]
    if (floor := result.link_floor_seconds) and rate and (link := stats.link_bytes_per_second):
        ratio = f"a token takes {1 / rate / floor:.2f} x the link floor"
        rows.append(("Link", f"{ratio} of {floor * 1e3:.1f} ms, at {link / 1e9:.1f} GB/s"))
    elif floor == 0:
        rows.append(("Link", "no link floor: what a token reads fits the budget"))
    return rows
