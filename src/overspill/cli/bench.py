"""`overspill bench`."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import TYPE_CHECKING, Annotated

import typer

from overspill._base.errors import ArgumentError, NoRoomError, OverspillError, UnsupportedError
from overspill._base.sizes import parse_size
from overspill.cli.machine import PATIENCE, Json, show
from overspill.cli.terminal import stream

if TYPE_CHECKING:
    from overspill.machine.pcie import Link
    from overspill.memory.link_bench import LinkSpeeds

bench = typer.Typer(no_args_is_help=True, help="Measure this machine.")

_ROWS = {
    "to_gpu": ("Copy to the GPU", 1),
    "to_host": ("Copy to the host", 1),
    "both_ways": ("Both at once, in all", 2),
    "in_place": ("A kernel reads in place", 1),
}
_USUAL_SHARE = 0.6  # of the link's rate; headers and the host take the rest


@bench.command()
def link(
    gpu: Annotated[
        str, typer.Option(metavar="N|UUID", help="A CUDA ordinal, or the start of a UUID.")
    ] = "0",
    size: Annotated[
        str,
        typer.Option(
            "--size", metavar="SIZE", help="Of each copy. Twice that is taken on each side."
        ),
    ] = "512MiB",
    as_json: Json = False,
) -> None:
    """Measure copies each way and both at once, and reads in place, beside the link's rate."""
    from overspill.machine import live, pcie
    from overspill.machine.facts import Gpu
    from overspill.machine.live.deadline import Deadline
    from overspill.machine.selection.default import default_choice
    from overspill.memory import link_bench
    from overspill.memory.driver import Driver

    nbytes = link_bench.checked_size(parse_size(size, name="size"))
    if gpu.isdigit() and (choice := default_choice(os.environ, "overspill")):
        os.environ.update(choice.environment)
    try:
        driver = Driver()
    except OverspillError as error:
        raise UnsupportedError(
            f"There is no link to measure: {error}. Run overspill doctor."
        ) from None
    uuids = driver.uuids()
    ordinal = _ordinal(gpu, uuids)
    try:
        speeds = link_bench.measure(driver, ordinal, nbytes)
    except NoRoomError as error:
        raise NoRoomError(
            f"There is no room for the copies: {error}. Give a smaller --size."
        ) from None
    facts = live.read_gpus(Deadline(PATIENCE))  # while the link is still at speed
    card = facts.gpu_with(uuids[ordinal]) or Gpu(uuid=uuids[ordinal])
    rated = pcie.link_of(card, facts)
    if as_json:
        result = {"name": card.name, "uuid": card.uuid, "link": rated and rated.name}
        figures = {"link": rated and rated.bytes_per_second} | dataclasses.asdict(speeds)
        rates = {f"{name}_bytes_per_second": value for name, value in figures.items()}
        stream(json.dumps(result | {"size_bytes": nbytes} | rates, indent=2) + "\n")
    else:
        show(f"cuda:{ordinal} is {card.name or 'a GPU'}, {card.uuid}.")
        _show_speeds(speeds, rated)


def _ordinal(wanted: str, uuids: list[str]) -> int:
    digits = wanted.strip().lower().removeprefix("gpu-").removeprefix("mig-")
    found = [n for n in range(len(uuids)) if wanted.strip() in (str(n), f"cuda:{n}")]
    if len(digits) > 3 or digits != wanted.strip().lower():
        found += [n for n, uuid in enumerate(uuids) if uuid[4:].startswith(digits)]
    if len(found) != 1:
        known = ", ".join(f"{ordinal} ({uuid})" for ordinal, uuid in enumerate(uuids))
        raise ArgumentError(f"{wanted!r} names no one GPU. CUDA sees {known}.")
    return found[0]


def _show_speeds(speeds: LinkSpeeds, rated: Link | None) -> None:
    if rated:
        show(f"{rated.name} should carry up to {rated.bytes_per_second / 1e9:.1f} GB/s each way.")
    else:
        show("What the link should carry is unknown: NVML does not say.")
    show()
    for name, (label, directions) in _ROWS.items():
        speed = getattr(speeds, name)
        share = f"{speed / (directions * rated.bytes_per_second):8.0%} of the link" if rated else ""
        stream(f"{label:<24}{speed / 1e9:7.1f} GB/s{share}\n")
    if rated and speeds.to_gpu < _USUAL_SHARE * rated.bytes_per_second:
        show()
        show("That is low. Other work may share the link; overspill doctor checks its path.")
