"""This module parses and prints `overspill bench`."""

import json
from typing import Annotated

import typer

from overspill._base.sizes import parse_size
from overspill.cli.common import DRIVER_SECONDS, Json, show
from overspill.cli.terminal import stream
from overspill.machine import live, pcie
from overspill.machine.facts import GpuFacts
from overspill.machine.live.deadline import Deadline
from overspill.memory.link_bench import measure_link

bench = typer.Typer(no_args_is_help=True, help="Measure this machine.")

_GPU = typer.Option(metavar="N|UUID", help="A CUDA ordinal, or the start of a UUID.")
_SIZE = typer.Option("--size", metavar="SIZE", help="Each copy's size. Each side needs twice that.")
_LABELS = {
    "to_gpu": "Copy to the GPU",
    "to_host": "Copy to the host",
    "both_ways": "Both at once, in all",
    "in_place": "Zero-copy kernel read",
}
_USUAL_SHARE = 0.6  # Packet headers and the host take the rest of the link's rate.


@bench.command()
def link(
    gpu: Annotated[str, _GPU] = "0", size: Annotated[str, _SIZE] = "512MiB", as_json: Json = False
) -> None:
    """Measure copies each way and both at once, and zero-copy reads, beside the link's rate."""
    ordinal, uuid, nbytes, speeds = measure_link(gpu, parse_size(size, name="size"))
    facts = live.read_gpus(Deadline(DRIVER_SECONDS))  # The link has not slowed down to idle yet.
    card = facts.gpu_with(uuid) or GpuFacts(uuid=uuid)
    name, rate = pcie.link_of(card, facts) or (None, None)
    if as_json:
        result = {"name": card.name, "uuid": card.uuid, "link": name, "size_bytes": nbytes}
        rates = {f"{key}_bytes_per_second": each for key, each in {"link": rate, **speeds}.items()}
        stream(json.dumps(result | rates, indent=2) + "\n")
        return
    show(f"cuda:{ordinal} is {card.name or 'a GPU'}, {card.uuid}.")
    if rate:
        show(f"{name} should carry up to {rate / 1e9:.1f} GB/s each way.")
    else:
        show("What the link should carry is unknown: NVML does not say.")
    show()
    for key, speed in speeds.items():
        directions = 2 if key == "both_ways" else 1
        share = f"{speed / (directions * rate):8.0%} of the link" if rate else ""
        stream(f"{_LABELS[key]:<24}{speed / 1e9:7.1f} GB/s{share}\n")
    if rate and speeds["to_gpu"] < _USUAL_SHARE * rate:
        show()
        show("That is low. Other work may share the link; overspill doctor checks its path.")
