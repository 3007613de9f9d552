"""This module parses and prints `overspill select`."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from overspill._base.errors import ArgumentError
from overspill.cli.common import DRIVER_SECONDS, From, MoreFiles, Root, saved_files, show
from overspill.cli.doctor import describe
from overspill.cli.paths import expanded
from overspill.cli.terminal import say, stream
from overspill.diagnostics.host import saved
from overspill.diagnostics.host import select as selecting
from overspill.diagnostics.host.explain import DeviceOrder
from overspill.diagnostics.host.select import CONTAINER_NOTE, SelectFormat
from overspill.machine import live
from overspill.machine.facts import Facts
from overspill.machine.live.deadline import Deadline
from overspill.machine.selection import profiles
from overspill.memory.probe import CudaProbe

_MARGIN = 24
_PREFER = typer.Option(help="The kind of GPU that comes first.", show_default="ats")
_FORMAT = typer.Option("--format", help="What to write it for.")
_SPEC = typer.Option(metavar="FILE", help="Workbench's spec.", show_default=".project/spec.yaml")
_PROGRAM = typer.Option(metavar="NAME", help="The program that a profile or --explain is about.")
_EXPLAIN = typer.Option("--explain", help="Say which GPU is cuda:0 now, and why.")


class GpuKind(StrEnum):
    ATS = "ats"
    NON_ATS = "non-ats"


def select(
    more: MoreFiles = None,
    prefer: Annotated[GpuKind | None, _PREFER] = None,
    only: Annotated[bool, typer.Option("--only", help="Leave out the other kind.")] = False,
    form: Annotated[SelectFormat, _FORMAT] = SelectFormat.SHELL,
    spec: Annotated[Path | None, _SPEC] = None,
    program: Annotated[str | None, _PROGRAM] = None,
    explain: Annotated[bool, _EXPLAIN] = False,
    sources: From = None,
    root: Root = Path("/"),
) -> None:
    """Order the GPUs by UUID, the coherent one first, for a shell, a container or a service."""
    files, prefers_ats = saved_files(sources, more), prefer is GpuKind.ATS if prefer else None
    if explain and (prefer or only or spec or form is not SelectFormat.SHELL):
        raise ArgumentError("--explain describes the present order, and sets none. Give it alone.")
    if spec and form is not SelectFormat.WORKBENCH:
        raise ArgumentError("--spec is for AI Workbench. Add --format workbench.")
    if form is SelectFormat.PROFILE:
        say(f"overspill: Save this as a file in ~/.nv/{profiles.FILE}.d/.")
        stream(selecting.render_profile(prefers_ats is not False, program and Path(program).name))
        return
    facts = saved.read_saved(files) if files else live.read_gpus(Deadline(DRIVER_SECONDS))
    if explain and facts.gpus:
        _explain(facts, root, program, ask_cuda=not files and program is None)
        return
    selection = selecting.select_gpus(facts, root, form, prefers_ats, only)
    if form is SelectFormat.WORKBENCH:
        from overspill.diagnostics.host.workbench import update_project  # PyYAML is slow to load.

        diff = update_project(expanded(spec or Path()), selection.environment, len(facts.gpus))
        stream(diff or "There is nothing to change.\n")
        selection.notes.append("Restart the project's container to use this.")
    else:
        stream(selecting.render(selection, form))
    for note in selection.notes:
        say(f"overspill: {note}")


def _explain(facts: Facts, root: Path, program: str | None, ask_cuda: bool) -> None:
    answer = CudaProbe(Deadline(DRIVER_SECONDS)).add_to(facts) if ask_cuda else None
    order = DeviceOrder(facts, os.environ, root, program or "python")
    if answer is not None:
        order.overrule(answer)
    if not order.devices:
        show("no GPU: CUDA sees none", "cuda:0", _MARGIN)
    doubt = "" if order.is_certain else "probably "
    for ordinal, (gpu, uuid) in enumerate(order.devices):
        show(f"{doubt}{describe(gpu)}, {uuid or 'UUID unknown'}", f"cuda:{ordinal}", _MARGIN)
    source = "worked out from the rules below" if answer is None else "CUDA's own answer"
    show(source, "Source", _MARGIN)
    show()
    for subject, meaning in order.reasons:
        show(meaning, subject, _MARGIN)
    show()
    failure = [f"CUDA does not start: {facts.cuda_failure}."] if facts.cuda_failure else []
    for warning in (*order.warnings, *failure, CONTAINER_NOTE):
        show(warning, "warning", _MARGIN)
