"""This module lists machines to plan for, with the speeds that work should reach on each."""

from typing import Literal, NamedTuple

from overspill._base.errors import ArgumentError

THIS_MACHINE = "this"
REACHED_SHARE = 0.82  # An H200's link and memory reach this share of their rated bandwidth.
USUAL_LAYER_SECONDS = 1.02e-3
_REACHED_FLOPS = 0.48  # An H200 reaches this share of its dense bf16 peak on a long prompt.


class Platform(NamedTuple):
    """A Platform describes a machine. Its fields are the keys of `platform` in a plan's JSON."""

    name: str
    description: str
    source: Literal["measured", "datasheet"]
    link_bytes_per_second: float  # It is for one direction. Without a GPU, the link is the disk.
    fast_bytes_per_second: float
    flops_per_second: float
    fast_bytes: int
    ram_bytes: int | None = None  # It is None for a card that can be in any host.
    is_coherent: bool = False
    has_gpu: bool = True
    disk_bytes: int | None = None  # Without a GPU, this much is free for the spill file.
    layer_seconds: float = USUAL_LAYER_SECONDS  # The host launches a layer's kernels in this time.


def _rated(
    name: str, description: str, *, link: float, fast: float, flops: float, gb: int, ram_gb: int = 0
) -> Platform:
    """Return a platform from its datasheet. Only a superchip comes with its RAM."""
    speeds = link * REACHED_SHARE, fast * REACHED_SHARE, flops * _REACHED_FLOPS
    sizes = gb * 10**9, ram_gb * 10**9 or None
    return Platform(name, description, "datasheet", *speeds, *sizes, bool(ram_gb))


# NVLink-C2C carries 450 GB/s each way. Grace's RAM is slower, and two GPUs get half the link each.
_ALL = (
    _rated("pcie4", "an A100 on PCIe 4", link=31.5e9, fast=1.935e12, flops=312e12, gb=80),
    Platform("pcie5", "an H200 on PCIe 5", "measured", 51.8e9, 3.9e12, 475e12, 150 * 10**9),
    _rated("gh200", "a GH200", link=384e9, fast=4e12, flops=989e12, gb=96, ram_gb=480),
    _rated("gb200", "one GPU of a GB200", link=225e9, fast=8e12, flops=2.5e15, gb=186, ram_gb=480),
    _rated("gb300", "a GB300 desktop", link=396e9, fast=7.1e12, flops=2.5e15, gb=252, ram_gb=496),
)
PLATFORMS = {platform.name: platform for platform in _ALL}


def platform_key(typed: str) -> str:
    """Return a name without case or punctuation, so that "PCIe 5" finds `pcie5`."""
    return "".join(filter(str.isalnum, typed)).lower()


def find_platform(typed: str, *other_names: str) -> Platform:
    """Return the named platform. The error offers `other_names`, which the caller takes too."""
    if found := PLATFORMS.get(platform_key(typed)):
        return found
    choices = ", ".join([*other_names, *PLATFORMS])
    raise ArgumentError(f"There is no platform {typed!r}. Give one of {choices}.")
