"""`overspill configure`."""

from pathlib import Path
from typing import Annotated

import typer

from overspill._base.errors import ArgumentError
from overspill.cli.machine import PATIENCE, From, MoreFiles, Root, saved_files, show
from overspill.cli.terminal import stream
from overspill.diagnostics.host.purposes import Purpose


def configure(
    more: MoreFiles = None,
    purpose: Annotated[
        Purpose | None, typer.Option("--for", help="What the machine is for.")
    ] = None,
    apply: Annotated[
        bool, typer.Option("--apply", help="Write the changes, with backups.")
    ] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Restore what --apply changed.")] = False,
    root: Root = Path("/"),
    sources: From = None,
) -> None:
    """Say which memory mode suits a purpose, and show the changes that set it."""
    from overspill.diagnostics.host import saved
    from overspill.diagnostics.host.configure import plan_for, plan_undo
    from overspill.diagnostics.host.edits import write_all
    from overspill.machine import live
    from overspill.machine.live.deadline import Deadline

    files = saved_files(sources, more)
    if undo and apply:
        raise ArgumentError("--apply and --undo are opposites. Give one.")
    if undo:
        plan = plan_undo(root)
    elif purpose is None:
        raise ArgumentError(
            "Say what the machine is for: --for kubernetes, training or os-managed."
        )
    else:
        facts = saved.read_saved(files) if files else live.read_machine(Deadline(PATIENCE), root)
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
