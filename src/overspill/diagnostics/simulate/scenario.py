"""This module defines and checks the machine, the pager and the policy of a simulation."""

from dataclasses import dataclass
from enum import StrEnum

from overspill._base.errors import ArgumentError
from overspill._base.sizes import KIB, MIB, format_size, parse_size
from overspill.policy.platforms import PLATFORMS, Platform

FAULTS_IN_FLIGHT = 256  # It is `uvm_perf_fault_batch_count` in NVIDIA's driver.
MOST_TENANTS = 256

_MOST_FRAMES = 1 << 64
_OUR_PAGES = tuple(MIB << shift for shift in range(1, 7))
_DRIVER_PAGES = (4 * KIB, 64 * KIB, 2 * MIB)


class EvictionName(StrEnum):
    REUSE = "reuse"
    LRU = "lru"
    CLOCK = "clock"
    FIFO = "fifo"
    BELADY = "belady"


class PagerName(StrEnum):
    OVERSPILL = "overspill"
    FAULTS = "faults"
    ATS_CDMM = "ats-cdmm"
    ATS_NUMA = "ats-numa"

    @property
    def is_ats(self) -> bool:
        """Return whether a miss is read zero-copy, so that nothing is ever evicted."""
        return self in (PagerName.ATS_CDMM, PagerName.ATS_NUMA)


class SharingName(StrEnum):
    LEND = "lend"
    STRICT = "strict"


@dataclass(frozen=True, slots=True)
class Scenario:
    frames: int
    policy: EvictionName = EvictionName.REUSE
    pager: PagerName = PagerName.OVERSPILL
    page_bytes: int = 2 * MIB
    platform: Platform = PLATFORMS["pcie5"]
    faults_in_flight: int = FAULTS_IN_FLIGHT
    sharing: SharingName = SharingName.LEND

    def __post_init__(self) -> None:
        if self.frames < 1:
            raise ArgumentError(
                f"That is no room for one page. Give at least {format_size(self.page_bytes)}."
            )
        if self.frames > _MOST_FRAMES:
            raise ArgumentError("That is more frames than there can be pages. Give at most 2^64.")
        if self.pager.is_ats and not self.platform.is_coherent:
            coherent = ", ".join(name for name, each in PLATFORMS.items() if each.is_coherent)
            raise ArgumentError(
                f"ATS needs a coherent machine, and {self.platform.name} is none. "
                f"Give --platform one of {coherent}."
            )

    def check_tenants(self, count: int) -> None:
        if count > MOST_TENANTS:
            raise ArgumentError(f"That is {count:,} tenants. Give at most {MOST_TENANTS}.")
        if count > 1 and self.pager.is_ats:
            raise ArgumentError(
                f"Nothing is evicted under {self.pager}, so {count} tenants have no pool to "
                "divide. Give one tenant, or another --pager."
            )
        if count > self.frames:
            raise ArgumentError(f"Each tenant needs a frame. Give at least --frames {count}.")


def parse_page_size(text: str, pager: PagerName) -> int:
    sizes = _OUR_PAGES if pager is PagerName.OVERSPILL else _DRIVER_PAGES
    if (nbytes := parse_size(text, name="page size")) not in sizes:
        listed = ", ".join(format_size(size).replace(" ", "") for size in sizes)
        other = f", or add --pager {PagerName.FAULTS}" if nbytes in _DRIVER_PAGES else ""
        raise ArgumentError(
            f"The pager {pager} has no pages of {format_size(nbytes)}. Give one of {listed}{other}."
        )
    return nbytes
