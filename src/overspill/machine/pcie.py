"""What a GPU's link to the host should carry."""

from typing import NamedTuple

from overspill.machine import wiring
from overspill.machine.facts import Facts, Gpu

GIGATRANSFERS = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0, 7: 128.0}


def generation_of(gigatransfers: float | None) -> int | None:
    return next((number for number, rate in GIGATRANSFERS.items() if rate == gigatransfers), None)


class Link(NamedTuple):
    name: str
    bytes_per_second: float
    """Each way. For PCIe, after the line code and before packet headers."""


def link_of(gpu: Gpu, facts: Facts) -> Link | None:
    if wiring.is_coherent(gpu, facts) or wiring.is_integrated(gpu):
        return Link("NVLink-C2C", gpu.c2c_bytes_per_second) if gpu.c2c_bytes_per_second else None
    generation, width = gpu.max_generation or 0, gpu.width
    if generation not in GIGATRANSFERS or not width:
        return None
    coding = 8 / 10 if generation <= 2 else 128 / 130 if generation <= 5 else 242 / 256
    rate = GIGATRANSFERS[generation] * 1e9 * coding * width / 8
    return Link(f"PCIe generation {generation} x{width}", rate)
