"""`overspill select`."""

from __future__ import annotations

import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from overspill._base.errors import ArgumentError, UnsupportedError
from overspill.cli.doctor import describe
from overspill.cli.machine import PATIENCE, From, MoreFiles, Root, saved_files, show
from overspill.cli.paths import expanded
from overspill.cli.terminal import say, stream

if TYPE_CHECKING:
    from overspill.machine.facts import Facts
    from overspill.machine.selection.choice import Choice

_MARGIN = 24
_CONTAINERS = (
    "A container inherits none of this machine's choice: neither variables nor profiles. Pass it "
    "UUIDs, with --format docker, podman or compose."
)


class Kind(StrEnum):
    ATS = "ats"
    NON_ATS = "non-ats"


class Format(StrEnum):
    SHELL = "shell"
    DOCKER = "docker"
    PODMAN = "podman"
    COMPOSE = "compose"
    SYSTEMD = "systemd"
    WORKBENCH = "workbench"
    PROFILE = "profile"


def select(
    more: MoreFiles = None,
    prefer: Annotated[
        Kind | None, typer.Option(help="The kind of GPU that comes first.", show_default="ats")
    ] = None,
    only: Annotated[bool, typer.Option("--only", help="Leave out the other kind.")] = False,
    form: Annotated[Format, typer.Option("--format", help="What to write it for.")] = Format.SHELL,
    spec: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Workbench's spec.yaml.", show_default=".project/spec.yaml"
        ),
    ] = None,
    program: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whom a profile or --explain is about.")
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say which GPU is cuda:0 now, and why.")
    ] = False,
    sources: From = None,
    root: Root = Path("/"),
) -> None:
    """Order the GPUs by UUID, the coherent one first, for a shell, a container or a service."""
    from overspill.diagnostics.host import saved
    from overspill.diagnostics.host.selection import formats
    from overspill.machine import live
    from overspill.machine.live.deadline import Deadline
    from overspill.machine.selection import profiles
    from overspill.machine.selection.choice import choose, is_ats

    files = saved_files(sources, more)
    if explain and (prefer or only or spec or form is not Format.SHELL):
        raise ArgumentError("--explain tells of the present choice, and makes none. Give it alone.")
    if spec and form is not Format.WORKBENCH:
        raise ArgumentError("--spec is for AI Workbench. Add --format workbench.")
    if form is Format.PROFILE:
        say(f"overspill: Save this as a file in ~/.nv/{profiles.FILE}.d/.")
        stream(formats.for_profile(prefer is not Kind.NON_ATS, program and Path(program).name))
        return
    facts = saved.read_saved(files) if files else live.read_gpus(Deadline(PATIENCE))
    if explain and facts.gpus:
        _explain(facts, root, program, ask_cuda=not files and program is None)
        return
    choice = choose(facts, prefer is not Kind.NON_ATS, only)
    if prefer and is_ats(choice.gpus[0], facts) != choice.prefers_ats:
        lack = f"There is no {'ATS' if choice.prefers_ats else 'non-ATS'} GPU here"
        if only:
            raise UnsupportedError(f"{lack}. Leave out --only, or prefer the other kind.")
        choice.notes.append(f"{lack}.")
    choice = _defer_to_station(choice, facts, root, form, is_asked=bool(prefer or only))
    stream(_written(choice, facts, form, spec))
    for note in choice.notes:
        say(f"overspill: {note}")


def _defer_to_station(
    choice: Choice, facts: Facts, root: Path, form: Format, is_asked: bool
) -> Choice:
    from overspill.diagnostics.host.selection.explain import stations_choice
    from overspill.machine.selection import station

    if not station.has_station_service(root):
        return choice
    if form is Format.SYSTEMD:
        raise UnsupportedError(
            f"{station.SERVICE} already orders this DGX Station's GPUs at boot, and a second unit "
            "would compete with it. Use --format shell, or a container's, for one job."
        )
    if not is_asked and (its := stations_choice(facts, root)):
        return its
    choice.notes.append(f"{station.SERVICE} orders the GPUs for logins. This does not change that.")
    return choice


def _written(choice: Choice, facts: Facts, form: Format, spec: Path | None) -> str:
    from overspill.diagnostics.host.edits import write_all
    from overspill.diagnostics.host.selection import formats

    if form is Format.WORKBENCH:
        from overspill.diagnostics.host.selection import workbench

        edits = workbench.edits_for(expanded(spec or Path()), choice, len(facts.gpus))
        write_all(edits)
        choice.notes.append("Restart the project's container to use this.")
        return "".join(edit.diff() for edit in edits) or "There is nothing to change.\n"
    if form in (Format.SHELL, Format.SYSTEMD) and len(facts.gpus) > 1:
        choice.notes.append(_CONTAINERS)
    return {
        Format.SHELL: formats.for_shell,
        Format.DOCKER: formats.for_docker,
        Format.PODMAN: formats.for_podman,
        Format.COMPOSE: formats.for_compose,
        Format.SYSTEMD: formats.for_systemd,
    }[form](choice)


def _explain(facts: Facts, root: Path, program: str | None, ask_cuda: bool) -> None:
    from overspill.diagnostics.host.selection.explain import explain
    from overspill.machine.live.deadline import Deadline
    from overspill.memory.probe import Probe

    seen = Probe(Deadline(PATIENCE)).add_to(facts) if ask_cuda else None
    result = explain(facts, os.environ, root, program or "python", seen)
    if facts.cuda_failure:
        result.warnings.append(f"CUDA does not start: {facts.cuda_failure}.")
    if not result.devices:
        show("no GPU: CUDA sees none", "cuda:0", _MARGIN)
    for ordinal, device in enumerate(result.devices):
        doubt = "" if result.is_certain else "probably "
        show(
            f"{doubt}{describe(device.gpu)}, {device.uuid or 'UUID unknown'}",
            f"cuda:{ordinal}",
            _MARGIN,
        )
    source = "CUDA's own answer" if result.is_from_the_driver else "worked out from the rules below"
    show(source, "Source", _MARGIN)
    show()
    for subject, meaning in result.reasons:
        show(meaning, subject, _MARGIN)
    show()
    for warning in [*result.warnings, _CONTAINERS]:
        show(warning, "warning", _MARGIN)
