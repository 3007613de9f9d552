"""`overspill run`."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from overspill._base.errors import ArgumentError
from overspill._base.sizes import format_size
from overspill.cli.output import Output, named_by
from overspill.cli.paths import Socket
from overspill.cli.terminal import say
from overspill.cli.tracing import TraceOption, Tracer

if TYPE_CHECKING:
    from overspill.launcher.report import Report

_NOT_FOUND, _CANNOT_EXECUTE = 127, 126  # as in a shell
_TENANT = "As a tenant"
_EARLIER_STATS = rb'\{\s*"command": \[.*"exit_code": -?\d+,\s*"driver_found":'
_REMARKS = {
    "managed": "{size} of managed memory passed through, outside the budget",
    "communication": "{size} for NCCL or the like stayed resident",
    "array": "{size} of CUDA arrays stayed resident",
    "graph_memory": "{size} that graphs allocate themselves stayed resident",
    "special_memory": "{size} of exportable, compressed or sparse memory stayed resident",
    "sharing_refused": "sharing paged memory (CUDA IPC) was refused {times}",
    "host_full": "host RAM or its limit ran out {times}",
    "cannot_page": "a GPU could not page",
    "ungated_call": "nothing could move: the driver has calls that this Overspill cannot gate",
    "move_failed": "a move failed {times}",
    "unknown_write": "copies of weights were dropped {times}, since a graph or a kernel from "
    "outside PyTorch could have written to them",
}


def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND", help="The program and its arguments, after --."),
    ],
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The most GPU memory that a process takes on each GPU: 8GiB, 1.5GB, 50%.",
            show_default="until the card is full",
        ),
    ] = None,
    host_limit: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The most RAM that a process pins.",
            show_default="3/4 of what is available",
        ),
    ] = None,
    stats: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the detail here, as JSON.")
    ] = None,
    trace: TraceOption = None,
    staging: Annotated[
        bool, typer.Option(help="Plan and stage the weights of PyTorch modules that spill.")
    ] = True,
    pack: Annotated[
        bool, typer.Option(help="Pack those weights losslessly to spare the link. It takes RAM.")
    ] = True,
    quota: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The GPU memory that the daemon guarantees: 8GiB, or 25% of the pool.",
            show_default="the daemon's",
            rich_help_panel=_TENANT,
        ),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            help="The tenant's name.",
            show_default="the program's",
            rich_help_panel=_TENANT,
        ),
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(
            "--gpu",
            metavar="GPU",
            help="An index, a UUID or cpu.",
            show_default="the one with the most room",
            rich_help_panel=_TENANT,
        ),
    ] = None,
    wait: Annotated[
        bool,
        typer.Option("--wait", help="Queue until the quota fits.", rich_help_panel=_TENANT),
    ] = False,
    daemon: Annotated[
        bool, typer.Option(help="Join the daemon, if one is running.", rich_help_panel=_TENANT)
    ] = True,
    socket: Socket = None,
) -> None:
    """Run an unmodified CUDA program, which then slows down instead of running out of memory."""
    from overspill.launcher.child import exit_like
    from overspill.launcher.run import StartError, launch
    from overspill.launcher.settings import Settings
    from overspill.quota.helpers import Forked
    from overspill.quota.tenancy import Application

    settings = Settings.of(budget, host_limit, staging, pack)
    application = Application(
        quota, name, gpu, wait, socket, lambda note: say(f"overspill: {note}"), Forked
    )
    if not daemon and application.needs_daemon:
        raise ArgumentError("A tenant's options need the daemon. Drop them, or --no-daemon.")
    with contextlib.ExitStack() as stack:
        stats_file = None if stats is None else stack.enter_context(Output(stats, "the stats"))
        if stats_file:
            stats_file.spare(named_by(command), "--stats", _EARLIER_STATS)
        tracer = None if trace is None else stack.enter_context(Tracer(trace, named_by(command)))
        if stats_file and tracer and stats_file.replaces(tracer.path):
            raise ArgumentError("--stats and --trace name the same file. Give each its own.")
        try:
            tracing = tracer.environment if tracer else None
            report = launch(command, settings, application if daemon else None, tracing=tracing)
        except StartError as error:
            say(f"overspill: cannot run {command[0]!r}: {error.strerror}. Check its path and mode.")
            status = _NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_EXECUTE
            raise typer.Exit(status) from None
        line = summary(report) + (f"; {tracer.finish(command)}" if tracer else "")
        if stats_file:
            try:
                with stats_file.writing() as file:
                    file.write(json.dumps(dataclasses.asdict(report), indent=2) + "\n")
            except OSError as error:
                line += f"; the stats could not be written to {stats}: {error.strerror}"
            if stats_file.path != stats:
                line += f"; the stats are in {stats_file.path}, since {stats} changed meanwhile"
    with contextlib.suppress(OSError):  # the status must be the program's, come what may
        say(f"overspill: {line}")
    exit_like(report.exit_code)


def summary(report: Report) -> str:
    if report.tenant is not None and not report.processes:
        return f"the tenant {report.tenant!r} has ended"
    if not report.driver_found:
        return "there is no NVIDIA driver here, so the program ran as it is"
    allocated, spilled = report.total("peak_allocated_bytes"), report.total("peak_spilled_bytes")
    if spilled:
        parts = [f"{format_size(spilled)} of {format_size(allocated)} spilled to host RAM"]
    elif allocated:
        # What the program's own spaces spill is never GPU memory, so it is not seen from here.
        parts = [f"run itself spilled nothing, of {format_size(allocated)}"]
    else:
        parts = ["nothing spilled: no GPU memory was paged"]
    if allocated and len(report.processes) > 1:
        parts[0] += f", in {len(report.processes)} processes"
    if moved := report.total("promoted_bytes") + report.total("demoted_bytes"):
        parts.append(f"{format_size(moved)} moved")
    if staged := report.total("staged_bytes"):
        parts.append(f"{format_size(staged)} staged")
    if dropped := report.total("dropped_moves"):
        parts.append(f"a move was put off {_times(dropped)}")
    return "; ".join(parts + _remarks(report))


def _remarks(report: Report) -> list[str]:
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for process in report.processes:
        for remark in process.remarks:
            counts[remark.kind] += remark.count
            sizes[remark.kind] += remark.bytes
    return [
        _REMARKS[kind].format(size=format_size(sizes[kind]), times=_times(count))
        for kind, count in counts.items()
    ]


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"
