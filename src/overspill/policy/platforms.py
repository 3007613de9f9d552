"""Machines to plan for without having them. Each speed is one that work is expected to reach."""

from dataclasses import dataclass
from enum import StrEnum

HERE = "this"
"""The name of the machine that we run on."""
REACHED_SHARE = 0.82
"""Of a datasheet's bandwidth. An H200's copies reach that over the link and in its own memory."""
USUAL_LAYER_SECONDS = 1.02e-3
_REACHED_FLOPS = 0.48  # of the dense bf16 peak, over all of a long prompt on an H200


class Source(StrEnum):
    MEASURED = "measured"
    DATASHEET = "datasheet"


@dataclass(frozen=True, slots=True)
class Platform:
    name: str
    description: str
    source: Source
    link_bytes_per_second: float
    """One way. Without a GPU, the link is the disk."""
    fast_bytes_per_second: float
    flops_per_second: float
    fast_bytes: int
    ram_bytes: int | None = None
    """None where a card can be in any host."""
    is_coherent: bool = False
    has_gpu: bool = True
    disk_bytes: int | None = None
    """Without a GPU: what is free for the spill file."""
    layer_seconds: float = USUAL_LAYER_SECONDS
    """What the host takes to launch a layer's kernels from transformers."""


def _rated(
    name: str, description: str, *, link: float, fast: float, flops: float, gb: int, ram_gb: int = 0
) -> Platform:
    """Only a superchip comes with its RAM."""
    return Platform(
        name,
        description,
        Source.DATASHEET,
        link * REACHED_SHARE,
        fast * REACHED_SHARE,
        flops * _REACHED_FLOPS,
        gb * 10**9,
        ram_gb * 10**9 or None,
        is_coherent=bool(ram_gb),
    )


# NVLink-C2C carries 450 GB/s each way. Grace's RAM is slower, and two GPUs get half the link each.
_ALL = (
    _rated("pcie4", "an A100 on PCIe 4", link=31.5e9, fast=1.935e12, flops=312e12, gb=80),
    Platform("pcie5", "an H200 on PCIe 5", Source.MEASURED, 51.8e9, 3.9e12, 475e12, 150 * 10**9),
    _rated("gh200", "a GH200", link=384e9, fast=4e12, flops=989e12, gb=96, ram_gb=480),
    _rated("gb200", "one GPU of a GB200", link=225e9, fast=8e12, flops=2.5e15, gb=186, ram_gb=480),
    _rated("gb300", "a GB300 desktop", link=396e9, fast=7.1e12, flops=2.5e15, gb=252, ram_gb=496),
)
PLATFORMS = {platform.name: platform for platform in _ALL}


def key_of(typed: str) -> str:
    """So that "PCIe 5" finds `pcie5`."""
    return "".join(filter(str.isalnum, typed)).lower()
