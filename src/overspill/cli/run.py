"""This module is the `overspill run` command."""

import contextlib
import dataclasses
import errno
import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from overspill._base.errors import ArgumentError
from overspill.cli.output import OutputFile, files_named_by
from overspill.cli.paths import Socket
from overspill.cli.terminal import say
from overspill.cli.tracing import TraceOption, TraceWriter

_NOT_FOUND, _CANNOT_EXECUTE = 127, 126  # These are a shell's exit statuses.
_EARLIER_STATS = rb'\{\s*"command": \[.*"exit_code": -?\d+,\s*"driver_found":'
_size_option = partial(typer.Option, metavar="SIZE")
_tenant_option = partial(typer.Option, rich_help_panel="As a tenant")


def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND", help="The program and its arguments, after --."),
    ],
    budget: Annotated[
        str | None,
        _size_option(
            help="The most GPU memory that a process takes on each GPU: 8GiB, 1.5GB, 50%.",
            show_default="until the card is full",
        ),
    ] = None,
    host_limit: Annotated[
        str | None,
        _size_option(
            help="The most RAM that a process pins.", show_default="3/4 of what is available"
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
        _tenant_option(
            metavar="SIZE",
            help="The GPU memory that the daemon guarantees: 8GiB, or 25% of the pool.",
            show_default="the daemon's",
        ),
    ] = None,
    name: Annotated[
        str | None,
        _tenant_option(
            "--name", metavar="NAME", help="The tenant's name.", show_default="the program's"
        ),
    ] = None,
    gpu: Annotated[
        str | None,
        _tenant_option(
            "--gpu",
            metavar="GPU",
            help="An index, a UUID or cpu.",
            show_default="the one with the most room",
        ),
    ] = None,
    wait: Annotated[bool, _tenant_option("--wait", help="Queue until the quota fits.")] = False,
    daemon: Annotated[bool, _tenant_option(help="Join the daemon, if one is running.")] = True,
    socket: Socket = None,
) -> None:
    """Run an unmodified CUDA program, which then slows down instead of running out of memory."""
    from overspill.launcher.child import StartError, exit_like
    from overspill.launcher.run import launch
    from overspill.launcher.settings import LaunchSettings
    from overspill.quota.helpers import ForkedHelper
    from overspill.quota.tenancy import TenantOptions

    settings = LaunchSettings.of(budget, host_limit, staging, pack)
    tenant_options = TenantOptions(
        quota, name, gpu, wait, socket, lambda note: say(f"overspill: {note}"), ForkedHelper
    )
    if not daemon and tenant_options.needs_daemon:
        raise ArgumentError("A tenant's options need the daemon. Drop them, or --no-daemon.")
    with contextlib.ExitStack() as stack:
        stats_file = None if stats is None else stack.enter_context(OutputFile(stats, "the stats"))
        if stats_file:
            stats_file.refuse_to_overwrite(files_named_by(command), "--stats", _EARLIER_STATS)
        tracer = (
            None
            if trace is None
            else stack.enter_context(TraceWriter(trace, files_named_by(command)))
        )
        if stats_file and tracer and stats_file.replaces(tracer.path):
            raise ArgumentError("--stats and --trace name the same file. Give each its own.")
        try:
            tracing = tracer.environment if tracer else {}
            report = launch(command, settings, tenant_options if daemon else None, tracing)
        except StartError as error:
            say(f"overspill: cannot run {command[0]!r}: {error.strerror}. Check its path and mode.")
            status = _NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_EXECUTE
            raise typer.Exit(status) from None
        line = report.summary() + (f"; {tracer.finish(command)}" if tracer else "")
        if stats_file:
            try:
                with stats_file.writing() as file:
                    file.write(json.dumps(dataclasses.asdict(report), indent=2) + "\n")
            except OSError as error:
                line += f"; the stats could not be written to {stats}: {error.strerror}"
            if stats_file.path != stats:
                line += f"; the stats are in {stats_file.path}, since {stats} changed meanwhile"
    with contextlib.suppress(OSError):  # The exit status must stay the program's.
        say(f"overspill: {line}")
    exit_like(report.exit_code)
