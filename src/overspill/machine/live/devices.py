"""Devices in sysfs: the PCI tree, VFIO, RDMA and AMD's GPUs."""

import os
import re
from pathlib import Path

from overspill.machine.facts import ADDRESS, AmdGpu, Facts, Gpu, PciDevice
from overspill.machine.live.tree import Tree

_PCI = Path("sys/bus/pci/devices")
_NVIDIA, _AMD = 0x10DE, 0x1002
_DISPLAY, _ACCELERATOR = 0x03, 0x12
_EXPRESS, _ACS = 0x10, 0x000D
_REDIRECTS = 0b1100  # requests and completions
_KFD_SHARES_MEMORY = 0x08000000


def read_devices(tree: Tree) -> Facts:
    facts = Facts(vfio_is_usable=_vfio(tree), rdma_ports=_rdma(tree))
    addresses = tree.names(_PCI, "pci", "amd_gpus")
    amd, wanted = [], set()
    for address in addresses or ():
        folder = _PCI / address
        vendor, kind = tree.number(folder / "vendor"), (tree.number(folder / "class") or 0) >> 16
        if vendor == _NVIDIA and kind == _DISPLAY:
            node, cpus = tree.number(folder / "numa_node"), tree.text(folder / "local_cpulist")
            facts.gpus.append(Gpu(address=address, near_node=node, near_cpus=cpus))
            wanted |= set(_path_to(tree, address))
        elif vendor == _AMD and kind in (_DISPLAY, _ACCELERATOR):
            amd.append(AmdGpu(address, tree.number(folder / "mem_info_vram_total")))
    facts.pci = [_device(tree, address, address in wanted) for address in addresses or ()]
    if addresses is not None:
        facts.amd_gpus = amd
    if amd:
        facts.kfd_is_usable = _is_usable(tree, "dev/kfd")
        facts.kfd_shares_memory = _kfd_shares_memory(tree)
    return facts


def _path_to(tree: Tree, address: str) -> list[str]:
    parts = (tree.root / _PCI / address).resolve().parts
    return [part for part in parts if re.fullmatch(ADDRESS, part)]


def _device(tree: Tree, address: str, in_full: bool) -> PciDevice:
    folder = _PCI / address
    driver = tree.root / folder / "driver"
    device = PciDevice(address, driver=driver.readlink().name if driver.is_symlink() else None)
    if not in_full:
        return device

    def speed(name: str) -> float | None:
        match = re.match(r"([0-9]+(?:\.[0-9])?) GT/s", tree.text(folder / name) or "")
        return float(match[1]) if match else None

    def width(name: str) -> int | None:
        lanes = tree.number(folder / name)
        return lanes if lanes and lanes <= 32 else None

    device.parent = next(reversed(_path_to(tree, address)[:-1]), None)
    device.gigatransfers, device.width = speed("current_link_speed"), width("current_link_width")
    device.max_gigatransfers, device.max_width = speed("max_link_speed"), width("max_link_width")
    has_group = tree.exists(folder / "iommu_group")
    device.iommu = tree.text(folder / "iommu_group/type", "iommu") if has_group else "off"
    space = tree.data(folder / "config", "payload", "acs_redirects") or b""
    if len(space) > 64:
        _read_configuration(space, device)
    for fact in ("payload", "acs_redirects"):
        if getattr(device, fact) is None:
            hidden = "only root can read it" if len(space) <= 64 else "the device does not show it"
            tree.unread.setdefault(fact, f"PCI configuration space: {hidden}")
    return device


def _read_configuration(space: bytes, device: PciDevice) -> None:
    def field(at: int, size: int) -> int:
        return int.from_bytes(space[at : at + size], "little")

    at = field(0x34, 1) & ~3
    for _ in range(48):  # no list is longer, and a dead device reads as a loop
        if at and field(at, 1) == _EXPRESS:
            device.max_payload = 128 << (field(at + 4, 4) & 7)
            device.payload = 128 << (field(at + 8, 2) >> 5 & 7)
        at = at and field(at + 1, 1) & ~3
    if len(space) <= 256:
        return
    device.acs_redirects, at = False, 256
    for _ in range(960):
        if at and field(at, 2) == _ACS:
            device.acs_redirects = bool(field(at + 6, 2) & _REDIRECTS)
        at = at and field(at, 4) >> 20 & ~3


def _is_usable(tree: Tree, path: str) -> bool:
    return os.access(tree.root / path, os.R_OK | os.W_OK)


def _vfio(tree: Tree) -> dict[str, bool] | None:
    if not tree.exists("dev/vfio"):
        return {}
    names = tree.names("dev/vfio", "vfio_is_usable")
    if names is None:
        return None
    return {name: _is_usable(tree, f"dev/vfio/{name}") for name in names if name != "devices"}


def _rdma(tree: Tree) -> dict[str, str] | None:
    if tree.names("sys/class", "rdma_ports") is None:
        return None
    ports = tree.matching("sys/class/infiniband/*/ports/*")
    return {
        f"{port.parts[-3]}/{port.name}": (tree.text(port / "state") or "unknown")
        .split()[-1]
        .lower()
        for port in ports
    }


def _kfd_shares_memory(tree: Tree) -> bool | None:
    answers = []
    for path in tree.matching("sys/class/kfd/kfd/topology/nodes/*/properties"):
        rows = dict(re.findall(r"(\w+) ([0-9]+)", tree.text(path, "kfd_shares_memory") or ""))
        if int(rows.get("simd_count", 0)) and "capability" in rows:
            answers.append(bool(int(rows["capability"]) & _KFD_SHARES_MEMORY))
    tree.unread.setdefault("kfd_shares_memory", "/sys/class/kfd lists no GPU")
    return all(answers) if answers else None
