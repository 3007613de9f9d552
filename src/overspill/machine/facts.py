"""What is known of a machine, whether it was read live or from saved output.

None always means unknown, and `unread` may say why. A bundle stores these classes by their field
names, so a field is never renamed or given another meaning.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Literal

Addressing = Literal["ats", "hmm", "none"]
Slowdown = Literal["power_cap", "power_brake", "heat", "hardware_heat", "hardware"]

NO_NODE = -1
UUID = re.compile(r"(?:GPU|MIG)-[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
ADDRESS = r"(?:[0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?"


def pci_address(text: str) -> str:
    """As sysfs spells it. NVIDIA writes longer domains, capitals, and in an Xid no function."""
    slot, _, function = text.lower().partition(".")
    *domain, bus, device = slot.split(":")
    return f"{int(domain[0], 16) if domain else 0:04x}:{bus}:{device}.{function or 0}"


def release_of(version: str | None) -> tuple[int, ...] | None:
    """The leading numbers of a driver's or a kernel's version."""
    match = re.match(r"[0-9]{1,6}(\.[0-9]{1,6}){0,2}", version or "")
    return tuple(map(int, match[0].split("."))) if match else None


@dataclass(slots=True)
class Gpu:
    name: str | None = None
    uuid: str | None = None
    address: str | None = None
    index: int | None = None
    """In nvidia-smi and NVML. It is not a CUDA ordinal."""
    architecture: str | None = None
    addressing: Addressing | None = None
    has_c2c: bool | None = None
    c2c_bytes_per_second: int | None = None
    has_own_memory: bool | None = None
    memory_bytes: int | None = None
    has_mig: bool | None = None
    mig_uuids: list[str] = field(default_factory=list)
    is_idle: bool | None = None
    generation: int | None = None
    max_generation: int | None = None
    """What the GPU and its slot can do together."""
    own_max_generation: int | None = None
    width: int | None = None
    max_width: int | None = None
    has_ecc: bool | None = None
    uncorrected_errors: int | None = None
    """Since the driver loaded."""
    remapped_rows: int | None = None
    """For uncorrectable errors."""
    repair_is_pending: bool | None = None
    repair_failed: bool | None = None
    recovery_action: str | None = None
    trouble: str | None = None
    """Why it cannot be reached."""
    slowdowns: list[Slowdown] | None = None
    own_node: int | None = None
    """The NUMA node that is its memory, or NO_NODE."""
    node_status: str | None = None
    """From the driver's numa_status file, or "absent"."""
    node_bytes: int | None = None
    near_node: int | None = None
    near_cpus: str | None = None
    can_page: bool | None = None
    paging_problem: str | None = None
    unread: dict[str, str] = field(default_factory=dict)

    @property
    def place(self) -> tuple[str, int]:
        """On the bus, which nvidia-smi's indices also follow."""
        return self.address or "~", self.index or 0

    @property
    def all_uuids(self) -> list[str]:
        return [uuid for uuid in (self.uuid, *self.mig_uuids) if uuid]

    def own_uuid(self, digits_of: str) -> str | None:
        return next((uuid for uuid in self.all_uuids if uuid[4:].lower() == digits_of[4:]), None)

    @property
    def label(self) -> str:
        place = self.address or self.index
        return "GPU" if place is None else f"GPU {place}"


@dataclass(slots=True)
class PciDevice:
    address: str
    parent: str | None = None
    driver: str | None = None
    gigatransfers: float | None = None
    max_gigatransfers: float | None = None
    width: int | None = None
    max_width: int | None = None
    payload: int | None = None
    max_payload: int | None = None
    acs_redirects: bool | None = None
    iommu: str | None = None
    """Its group's type, or "off"."""


@dataclass(slots=True)
class Node:
    number: int
    has_cpus: bool | None = None
    bytes: int | None = None


@dataclass(slots=True)
class Fault:
    kind: Literal["xid", "iommu", "lost", "no_start"]
    address: str | None
    code: int | None = None
    driver: str | None = None
    count: int = 1


@dataclass(slots=True)
class AmdGpu:
    address: str
    memory_bytes: int | None = None


@dataclass(slots=True)
class ProfileChoice:
    """A rule of an application profile that picks a kind of GPU."""

    programs: str
    prefers_ats: bool


@dataclass(slots=True)
class Facts:
    gpus: list[Gpu] = field(default_factory=list)
    pci: list[PciDevice] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    node_count: int | None = None
    cxl_nodes: list[int] | None = None
    faults: list[Fault] | None = None

    driver: str | None = None
    has_open_modules: bool | None = None
    mode_parameter: str | None = None
    """CoherentGPUMemoryMode."""
    onlines_gpu_memory: bool | None = None
    """EnableUserNUMAManagement, or its later name."""
    has_uvm: bool | None = None
    hmm_is_disabled: bool | None = None
    is_confidential: bool | None = None
    cuda_failure: str | None = None

    processor: str | None = None
    kernel: str | None = None
    kernel_options: dict[str, bool] | None = None
    auto_online: str | None = None
    numa_balancing: bool | None = None
    swappiness: int | None = None
    transparent_huge_pages: str | None = None
    ram_bytes: int | None = None
    swap_bytes: int | None = None
    huge_page_bytes: int | None = None
    reserved_huge_pages: int | None = None
    memlock_bytes: int | None = None
    """-1 for no limit, here and in the next."""
    container_bytes: int | None = None
    vfio_is_usable: dict[str, bool] | None = None
    rdma_ports: dict[str, str] | None = None

    amd_gpus: list[AmdGpu] | None = None
    kfd_is_usable: bool | None = None
    kfd_shares_memory: bool | None = None
    xnack: str | None = None

    has_station_service: bool | None = None
    profile_choices: list[ProfileChoice] | None = None
    unread: dict[str, str] = field(default_factory=dict)

    def gpu_with(self, uuid: str) -> Gpu | None:
        """CUDA gives only the digits of a UUID, be it a GPU's or a MIG instance's."""
        return next((gpu for gpu in self.gpus if gpu.own_uuid(uuid)), None)

    def device(self, address: str | None) -> PciDevice | None:
        return next((device for device in self.pci if device.address == address), None)

    def bridges_above(self, address: str | None) -> list[PciDevice]:
        """Nearest first."""
        path: list[PciDevice] = []
        device = self.device(address)
        while device and (device := self.device(device.parent)) and device not in path:
            path.append(device)
        return path
