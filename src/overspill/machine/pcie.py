"""This module computes the rated bandwidth of a GPU's link to the host: PCIe or NVLink-C2C."""

from typing import NamedTuple

from overspill.machine import coherency
from overspill.machine.facts import Facts, GpuFacts

GIGATRANSFERS = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0, 7: 128.0}
GENERATIONS: dict[float | None, int] = {rate: number for number, rate in GIGATRANSFERS.items()}


class RatedLink(NamedTuple):
    name: str
    bytes_per_second: float  # This is each way, after PCIe's line code and before packet headers.


def link_of(gpu: GpuFacts, facts: Facts) -> RatedLink | None:
    if not coherency.uses_pcie(gpu, facts):
        c2c_rate = gpu.c2c_bytes_per_second
        return RatedLink("NVLink-C2C", c2c_rate) if c2c_rate else None
    generation, width = gpu.max_generation or 0, gpu.width
    if generation not in GIGATRANSFERS or not width:
        return None
    coding = 8 / 10 if generation <= 2 else 128 / 130 if generation <= 5 else 242 / 256
    rate = GIGATRANSFERS[generation] * 1e9 * coding * width / 8
    return RatedLink(f"PCIe generation {generation} x{width}", rate)
