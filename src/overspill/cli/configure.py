"""This module parses and prints `overspill configure`."""

from pathlib import Path
from typing import Annotated

import typer

from overspill._base.errors import ArgumentError
from overspill.cli.common import DRIVER_SECONDS, From, MoreFiles, Root, saved_files, show
from overspill.cli.terminal import stream
from overspill.diagnostics.host.configure import Purpose, plan_for, plan_undo
from overspill.diagnostics.host.edits import write_all
from overspill.diagnostics.host.saved import read_saved
from overspill.machine.live import read_machine
from overspill.machine.live.deadline import Deadline


def configure(
    more: MoreFiles = None,
    purpose: Annotated[Purpose | None, typer.Option("--for", help="The machine's job.")] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Write the changes and backups.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Restore what --apply changed.")] = False,
    root: Root = Path("/"),
    sources: From = None,
) -> None:
    """Say which memory mode suits a purpose, and show the changes that set it."""
    files = saved_files(sources, more)
    if undo and apply:
        raise ArgumentError("--apply and --undo are opposites. Give one.")
    if undo:
        plan = plan_undo(root)
    elif purpose is None:
        raise ArgumentError("Name the machine's job: --for kubernetes, training or os-managed.")
    else:
        facts = read_saved(files) if files else read_machine(Deadline(DRIVER_SECONDS), root)
        plan = plan_for(purpose, facts, root)
    for paragraph in plan.advice:
        show(paragraph)
        show()
    if apply or undo:
        write_all(plan.edits)
    if not plan.changes:
        show("There is nothing to undo." if undo else "There is nothing to change.")
        return
    stream("".join(edit.diff() for edit in plan.changes) + "\n")
    if apply or undo:
        show(" ".join(["Restored." if undo else "Written.", *plan.next_steps]))
    else:
        show("Nothing was changed. Add --apply to write this.")
