"""`overspill simulate`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from overspill._base.errors import ArgumentError
from overspill._base.sizes import is_percentage, parse_size
from overspill.cli.machine import Json, show
from overspill.cli.paths import expanded
from overspill.cli.terminal import inert, stream
from overspill.diagnostics.simulate.scenario import (
    FAULTS_IN_FLIGHT,
    MOST_TENANTS,
    Pager,
    Policy,
    Scenario,
    Sharing,
    check_page_size,
)
from overspill.policy.platforms import PLATFORMS, Platform, key_of

_MARGIN = 12
_MACHINE, _TENANTS = "The machine", "Many tenants"


def simulate(
    traces: Annotated[
        list[Path],
        typer.Argument(
            metavar="TRACE...",
            help="From --trace, or one page number a line; - is standard input. Each is a tenant.",
            readable=False,
        ),
    ],
    frames: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Pages that fast memory holds.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The same as a size, in place of --frames.")
    ] = None,
    policy: Annotated[
        Policy | None,
        typer.Option(
            case_sensitive=False,
            help="Which page is evicted.",
            show_default="reuse, or lru with --pager faults",
        ),
    ] = None,
    pager: Annotated[
        Pager,
        typer.Option(case_sensitive=False, help="What serves a miss.", rich_help_panel=_MACHINE),
    ] = Pager.OVERSPILL,
    page_size: Annotated[
        str,
        typer.Option(
            metavar="SIZE",
            help="2MiB to 64MiB; for the other pagers 4KiB, 64KiB or 2MiB.",
            rich_help_panel=_MACHINE,
        ),
    ] = "2MiB",
    faults_in_flight: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="How many faults are served at once.",
            show_default=str(FAULTS_IN_FLIGHT),
            rich_help_panel=_MACHINE,
        ),
    ] = None,
    platform: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"{', '.join(PLATFORMS)}.",
            show_default="pcie5, or gh200 for ATS",
            rich_help_panel=_MACHINE,
        ),
    ] = None,
    copies: Annotated[
        int,
        typer.Option(
            min=1,
            max=MOST_TENANTS,
            metavar="N",
            help="Tenants for each trace.",
            rich_help_panel=_TENANTS,
        ),
    ] = 1,
    sharing: Annotated[
        Sharing,
        typer.Option(case_sensitive=False, help="The daemon's policy.", rich_help_panel=_TENANTS),
    ] = Sharing.LEND,
    as_json: Json = False,
) -> None:
    """Replay a trace under an eviction policy, count its misses and predict its time."""
    from overspill.diagnostics.simulate import wording
    from overspill.diagnostics.simulate.reading import read_tenants
    from overspill.diagnostics.simulate.record import as_object
    from overspill.diagnostics.simulate.replay import replay

    if faults_in_flight and pager is not Pager.FAULTS:
        raise ArgumentError(f"The pager {pager} has no faults in flight. Add --pager faults.")
    if policy and pager.is_ats:
        raise ArgumentError(f"Nothing is evicted under {pager}. Leave out --policy.")
    page_bytes = parse_size(page_size, name="page size")
    check_page_size(page_bytes, pager)
    scenario = Scenario(
        _frames(frames, budget, page_bytes),
        policy or (Policy.LRU if pager is Pager.FAULTS else Policy.REUSE),
        pager,
        page_bytes,
        _platform(platform or ("gh200" if pager.is_ats else "pcie5")),
        faults_in_flight or FAULTS_IN_FLIGHT,
        sharing,
    )
    outcome = replay(read_tenants([expanded(path) for path in traces], copies, scenario), scenario)
    if as_json:
        stream(json.dumps(as_object(outcome, scenario), indent=2) + "\n")
        return
    for label, text in wording.summary(outcome, scenario):
        show(text, label, _MARGIN)
    if outcome.tenants:
        _show_table(wording.tenant_table(outcome))


def _frames(frames: int | None, budget: str | None, page_bytes: int) -> int:
    if budget is None and frames is not None:
        return frames
    if budget is None or frames is not None:
        raise ArgumentError("Say how much fast memory there is, with one of --frames and --budget.")
    if is_percentage(budget):
        raise ArgumentError("A simulated budget is a share of nothing. Give a size, such as 8GiB.")
    return parse_size(budget, name="budget") // page_bytes


def _platform(name: str) -> Platform:
    if found := PLATFORMS.get(key_of(name)):
        return found
    raise ArgumentError(f"There is no platform {name!r}. Give one of {', '.join(PLATFORMS)}.")


def _show_table(rows: list[list[str]]) -> None:
    *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    show()
    for *figures, name in rows:
        cells = (figure.rjust(width) for figure, width in zip(figures, widths, strict=True))
        stream("  ".join([*cells, " ".join(inert(name).split())]) + "\n")
