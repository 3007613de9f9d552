"""This module defines the command `overspill simulate`."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from overspill._base.errors import ArgumentError
from overspill._base.sizes import is_percentage, parse_size
from overspill.cli.common import Json, show
from overspill.cli.paths import expanded
from overspill.cli.terminal import escape_controls, stream
from overspill.diagnostics.formatting import format_table
from overspill.diagnostics.simulate.scenario import (
    FAULTS_IN_FLIGHT,
    MOST_TENANTS,
    EvictionName,
    PagerName,
    Scenario,
    SharingName,
    parse_page_size,
)
from overspill.policy.platforms import PLATFORMS, find_platform

_MARGIN = 12
_TENANT_HEADINGS = ["Quota", "Pages", "Requests", "Misses", "Global LRU", "Trace"]
_PAGE_SIZES = "2MiB to 64MiB; for the other pagers 4KiB, 64KiB or 2MiB."
_machine_option = partial(typer.Option, rich_help_panel="The machine")
_tenant_option = partial(typer.Option, rich_help_panel="Many tenants")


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
        EvictionName | None,
        typer.Option(
            case_sensitive=False,
            help="Which page is evicted.",
            show_default="reuse, or lru with --pager faults",
        ),
    ] = None,
    pager: Annotated[
        PagerName, _machine_option(case_sensitive=False, help="What serves a miss.")
    ] = PagerName.OVERSPILL,
    page_size: Annotated[str, _machine_option(metavar="SIZE", help=_PAGE_SIZES)] = "2MiB",
    faults_in_flight: Annotated[
        int | None,
        _machine_option(
            min=1, metavar="N", help="Faults served at once.", show_default=str(FAULTS_IN_FLIGHT)
        ),
    ] = None,
    platform: Annotated[
        str | None,
        _machine_option(
            metavar="NAME", help=f"{', '.join(PLATFORMS)}.", show_default="pcie5, or gh200 for ATS"
        ),
    ] = None,
    copies: Annotated[
        int, _tenant_option(min=1, max=MOST_TENANTS, metavar="N", help="Tenants for each trace.")
    ] = 1,
    sharing: Annotated[
        SharingName, _tenant_option(case_sensitive=False, help="The daemon's policy.")
    ] = SharingName.LEND,
    as_json: Json = False,
) -> None:
    """Replay a trace under an eviction policy, count its misses and predict its time."""
    from overspill.diagnostics.simulate import output, replay, workload

    if faults_in_flight and pager is not PagerName.FAULTS:
        raise ArgumentError(f"The pager {pager} has no faults in flight. Add --pager faults.")
    if policy and pager.is_ats:
        raise ArgumentError(f"Nothing is evicted under {pager}. Leave out --policy.")
    page_bytes = parse_page_size(page_size, pager)
    scenario = Scenario(
        _frames(frames, budget, page_bytes),
        policy or (EvictionName.LRU if pager is PagerName.FAULTS else EvictionName.REUSE),
        pager,
        page_bytes,
        find_platform(platform or ("gh200" if pager.is_ats else "pcie5")),
        faults_in_flight or FAULTS_IN_FLIGHT,
        sharing,
    )
    tenants = workload.read_tenants([expanded(path) for path in traces], copies, scenario)
    result = replay.replay(tenants, scenario)
    if as_json:
        stream(json.dumps(output.as_json(result, scenario), indent=2) + "\n")
        return
    for label, text in output.summary(result, scenario):
        show(text, label, _MARGIN)
    rows = [_TENANT_HEADINGS]
    for each in result.tenants:
        counts = each.quota_frames, each.pages, each.requests, each.misses, each.global_lru_misses
        rows.append(
            [*(f"{count:,}" for count in counts), " ".join(escape_controls(each.trace).split())]
        )
    if result.tenants:
        stream("\n" + format_table(rows, text_column=_TENANT_HEADINGS.index("Trace")))


def _frames(frames: int | None, budget: str | None, page_bytes: int) -> int:
    if budget is None and frames is not None:
        return frames
    if budget is None or frames is not None:
        raise ArgumentError("Say how much fast memory there is, with one of --frames and --budget.")
    if is_percentage(budget):
        raise ArgumentError("A simulated budget is a share of nothing. Give a size, such as 8GiB.")
    return parse_size(budget, name="budget") // page_bytes
