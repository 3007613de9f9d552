"""This module reads /proc, /sys and the kernel log, and notes why any of it cannot be read."""

import contextlib
import gzip
import os
import re
import zlib
from pathlib import Path

from overspill._base import ram
from overspill.machine import linux_text
from overspill.machine.facts import ADDRESS, UUID, AmdGpu, Facts, GpuFacts, NumaNode, PciDevice
from overspill.machine.kernel_log import parse_kernel_log
from overspill.machine.live.deadline import BackgroundCommand, Deadline
from overspill.machine.quick_facts import has_station_service

_DRIVER = Path("proc/driver/nvidia")
_NODES = Path("sys/devices/system/node")
_PCI = Path("sys/bus/pci/devices")
_KERNEL_OPTIONS = ("CONFIG_HMM_MIRROR", "CONFIG_DEVICE_PRIVATE", "CONFIG_ARM_SMMU_V3_SVA")
_NVIDIA_VENDOR, _AMD_VENDOR = 0x10DE, 0x1002
_DISPLAY_CLASS, _ACCELERATOR_CLASS = 0x03, 0x12
_EXPRESS_CAPABILITY, _ACS_CAPABILITY = 0x10, 0x000D
_ACS_REDIRECTS = 0b1100  # These bits redirect requests and completions.
_KFD_SHARES_MEMORY = 0x08000000
_LONGEST_LOG_RECORD = 8192


class _SysfsReader:
    """A _SysfsReader reads files under a root. A failure is noted for the fields named `facts`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.unread: dict[str, str] = {}

    def data(self, path: str | Path, *facts: str) -> bytes | None:
        try:
            return (self.root / path).read_bytes()
        except OSError as error:
            self.note(f"/{path}: {error.strerror or error}", *facts)
            return None

    def text(self, path: str | Path, *facts: str) -> str | None:
        data = self.data(path, *facts)
        return None if data is None else data.decode(errors="replace").strip()

    def number(self, path: str | Path, *facts: str) -> int | None:
        try:
            return int(self.text(path, *facts) or "", 0)
        except ValueError:
            return None

    def names(self, path: str | Path, *facts: str) -> list[str] | None:
        try:
            return sorted(entry.name for entry in (self.root / path).iterdir())
        except OSError as error:
            self.note(f"/{path}: {error.strerror or error}", *facts)
            return None

    def glob(self, pattern: str) -> list[Path]:
        return sorted(path.relative_to(self.root) for path in self.root.glob(pattern))

    def allows(self, path: str | Path, mode: int = os.F_OK) -> bool:
        """Return whether the file exists, and this user may access it in that mode."""
        return os.access(self.root / path, mode)

    def note(self, reason: str, *facts: str) -> None:
        self.unread = dict.fromkeys(facts, reason) | self.unread


def read_files(root: Path) -> list[Facts]:
    """Return what each part of /proc, /sys, /boot and /dev shows under `root`."""
    files = _SysfsReader(root)
    parts = [*_read_driver(files), _read_kernel(files), _read_memory(files), _read_devices(files)]
    return [*filter(None, parts), Facts(unread=files.unread)]


def read_kernel_log(deadline: Deadline, device: str = "/dev/kmsg") -> Facts:
    try:
        text = _read_log_records(device)
    except OSError as error:
        journal = BackgroundCommand(["journalctl", "--dmesg", "--quiet", "--output=cat"], deadline)
        # The journal seems empty to a user outside its groups.
        if not (text := journal.output()) or journal.problem:
            problem = journal.problem or "shows this user nothing"
            return Facts(unread={"faults": f"{device}: {error.strerror}, and journalctl {problem}"})
    return parse_kernel_log(text) or Facts(faults=[])


def _read_log_records(device: str) -> str:
    records = []
    with os.fdopen(os.open(device, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as log:
        while True:
            with contextlib.suppress(BrokenPipeError):  # The ring buffer overwrote a record.
                if not (record := log.read(_LONGEST_LOG_RECORD)):
                    break
                records.append(record)
    if not records:  # Some containers put /dev/null there.
        raise OSError(0, "it is empty")
    return b"".join(records).decode(errors="replace")


def _read_driver(files: _SysfsReader) -> list[Facts | None]:
    hmm_switch = files.text("sys/module/nvidia_uvm/parameters/uvm_disable_hmm", "hmm_is_disabled")
    modules = files.names("sys/module", "has_uvm")
    facts = Facts(
        gpus=[_read_gpu(files, address) for address in files.names(_DRIVER / "gpus") or ()],
        has_uvm=None if modules is None else "nvidia_uvm" in modules,
        hmm_is_disabled=None if hmm_switch is None else hmm_switch in ("Y", "1"),
        has_station_service=has_station_service(files.root),
    )
    version = linux_text.parse_driver_version(files.text(_DRIVER / "version", "driver") or "")
    parameters = files.text(_DRIVER / "params", "mode_parameter") or ""
    files.note("this driver has no CoherentGPUMemoryMode", "mode_parameter")
    return [facts, version, linux_text.parse_driver_parameters(parameters)]


def _read_gpu(files: _SysfsReader, address: str) -> GpuFacts:
    folder = _DRIVER / "gpus" / address
    information = files.text(folder / "information") or ""
    name, uuid = linux_text.value_of("Model", r"(\S.*)", information), UUID.search(information)
    gpu = GpuFacts(name, uuid[0] if uuid else None, address, node_status="absent" if name else None)
    if files.allows(folder / "numa_status"):
        status = files.text(folder / "numa_status") or ""  # It cannot be read under MIG.
        gpu.node_status = linux_text.value_of("Status", r"(\w+)", status) or "present"
        if node := linux_text.value_of("Node", "([0-9]+)", status):
            gpu.own_node = int(node)
        if size := linux_text.value_of("Size", "(?:0x)?([0-9a-fA-F]+)", status):
            gpu.node_bytes = int(size, 16)
    return gpu


def _read_kernel(files: _SysfsReader) -> Facts:
    kernel = files.text("proc/sys/kernel/osrelease", "kernel")
    balancing = files.number("proc/sys/kernel/numa_balancing", "numa_balancing")
    huge = files.text("sys/kernel/mm/transparent_hugepage/enabled", "transparent_huge_pages")
    chosen = re.search(r"\[(\w+)\]", huge or "")
    return Facts(
        kernel=kernel,
        kernel_options=_kernel_options(files, kernel),
        auto_online=files.text("sys/devices/system/memory/auto_online_blocks", "auto_online"),
        numa_balancing=None if balancing is None else bool(balancing),
        swappiness=files.number("proc/sys/vm/swappiness", "swappiness"),
        transparent_huge_pages=chosen[1] if chosen else None,
    )


def _kernel_options(files: _SysfsReader, kernel: str | None) -> dict[str, bool] | None:
    config = files.data(f"boot/config-{kernel}")
    if config is None and (packed := files.data("proc/config.gz")):
        with contextlib.suppress(OSError, EOFError, zlib.error):
            config = gzip.decompress(packed)
    if config is None:
        files.note("neither /boot nor /proc has the kernel's configuration", "kernel_options")
        return None
    lines = set(config.splitlines())
    return {option: f"{option}=y".encode() in lines for option in _KERNEL_OPTIONS}


def _read_memory(files: _SysfsReader) -> Facts:
    meminfo = files.text(ram.MEMINFO, "ram_bytes", "huge_page_bytes")
    facts = linux_text.parse_meminfo(meminfo or "") or Facts()
    if facts.ram_bytes is not None and files.text("proc/self/cgroup", "container_bytes"):
        limits = (group.limit for group in ram.limiting_groups(files.root))
        is_mounted = files.names("sys/fs/cgroup", "container_bytes")
        files.note("/sys/fs/cgroup is empty", "container_bytes")
        facts.container_bytes = min(limits, default=-1 if is_mounted else None)
    names = [name for name in files.names(_NODES, "nodes") or () if re.fullmatch(r"node\d+", name)]
    for number in sorted(int(name.removeprefix("node")) for name in names):
        cpus = files.text(_NODES / f"node{number}/cpulist")
        size = linux_text.size_of("MemTotal", files.text(_NODES / f"node{number}/meminfo") or "")
        facts.nodes.append(NumaNode(number, None if cpus is None else bool(cpus), size))
    facts.node_count = len(facts.nodes) or None
    if files.names("sys/bus", "cxl_nodes") is not None:
        targets = files.glob("sys/bus/cxl/devices/region*/dax_region*/dax*/target_node")
        nodes = set(map(files.number, targets))
        facts.cxl_nodes = sorted(node for node in nodes if node is not None and node >= 0)
    return facts


def _read_devices(files: _SysfsReader) -> Facts:
    facts = Facts(vfio_is_usable=_vfio_access(files), rdma_ports=_rdma_ports(files))
    if (addresses := files.names(_PCI, "pci", "amd_gpus")) is None:
        return facts
    facts.amd_gpus, on_gpu_paths = [], set()
    for address in addresses:
        folder = _PCI / address
        vendor, kind = files.number(folder / "vendor"), (files.number(folder / "class") or 0) >> 16
        link = files.root / folder / "driver"
        driver = link.readlink().name if link.is_symlink() else None
        facts.pci.append(PciDevice(address, driver=driver))
        if vendor == _NVIDIA_VENDOR and kind == _DISPLAY_CLASS:
            node, cpus = files.number(folder / "numa_node"), files.text(folder / "local_cpulist")
            facts.gpus.append(GpuFacts(address=address, near_node=node, near_cpus=cpus))
            on_gpu_paths.update(_pci_path(files, address))
        elif vendor == _AMD_VENDOR and kind in (_DISPLAY_CLASS, _ACCELERATOR_CLASS):
            facts.amd_gpus.append(AmdGpu(address, files.number(folder / "mem_info_vram_total")))
    for device in facts.pci:
        if device.address in on_gpu_paths:
            _read_link(files, device)
    if facts.amd_gpus:
        facts.kfd_is_usable = files.allows("dev/kfd", os.R_OK | os.W_OK)
        facts.kfd_shares_memory = _kfd_shares_memory(files)
    return facts


def _pci_path(files: _SysfsReader, address: str) -> list[str]:
    """Return the addresses from the root port down to the device itself."""
    parts = (files.root / _PCI / address).resolve().parts
    return [part for part in parts if re.fullmatch(ADDRESS, part)]


def _read_link(files: _SysfsReader, device: PciDevice) -> None:
    folder = _PCI / device.address
    device.parent = next(reversed(_pci_path(files, device.address)[:-1]), None)
    for prefix, which in (("", "current"), ("max_", "max")):
        speed = files.text(folder / f"{which}_link_speed") or ""
        if match := re.match(r"([0-9]+(?:\.[0-9])?) GT/s", speed):
            setattr(device, f"{prefix}gigatransfers", float(match[1]))
        if (lanes := files.number(folder / f"{which}_link_width")) and lanes <= 32:
            setattr(device, f"{prefix}width", lanes)
    has_group = files.allows(folder / "iommu_group")
    device.iommu = files.text(folder / "iommu_group/type", "iommu") if has_group else "off"
    space = files.data(folder / "config", "payload", "acs_redirects") or b""
    if len(space) > 64:
        _parse_configuration_space(space, device)
    hidden = "only root can read it" if len(space) <= 64 else "the device does not show it"
    missing = (fact for fact in ("payload", "acs_redirects") if getattr(device, fact) is None)
    files.note(f"PCI configuration space: {hidden}", *missing)


def _parse_configuration_space(space: bytes, device: PciDevice) -> None:
    """Walk the capability lists. The walks are bounded, since a dead device reads as a loop."""

    def field(at: int, size: int) -> int:
        return int.from_bytes(space[at : at + size], "little")

    at = field(0x34, 1) & ~3
    for _ in range(48):
        if at and field(at, 1) == _EXPRESS_CAPABILITY:
            device.max_payload = 128 << (field(at + 4, 4) & 7)
            device.payload = 128 << (field(at + 8, 2) >> 5 & 7)
        at = at and field(at + 1, 1) & ~3
    if len(space) > 256:
        device.acs_redirects, at = False, 256
        for _ in range(960):
            if at and field(at, 2) == _ACS_CAPABILITY:
                device.acs_redirects = bool(field(at + 6, 2) & _ACS_REDIRECTS)
            at = at and field(at, 4) >> 20 & ~3


def _vfio_access(files: _SysfsReader) -> dict[str, bool] | None:
    names = files.names("dev/vfio", "vfio_is_usable") if files.allows("dev/vfio") else []
    if names is None:
        return None
    mode = os.R_OK | os.W_OK
    return {name: files.allows(f"dev/vfio/{name}", mode) for name in names if name != "devices"}


def _rdma_ports(files: _SysfsReader) -> dict[str, str] | None:
    if files.names("sys/class", "rdma_ports") is None:
        return None
    ports = files.glob("sys/class/infiniband/*/ports/*")
    states = {f"{port.parts[-3]}/{port.name}": files.text(port / "state") for port in ports}
    return {port: (state or "unknown").split()[-1].lower() for port, state in states.items()}


def _kfd_shares_memory(files: _SysfsReader) -> bool | None:
    answers = []
    for path in files.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        rows = dict(re.findall(r"(\w+) ([0-9]+)", files.text(path, "kfd_shares_memory") or ""))
        if int(rows.get("simd_count", 0)) and "capability" in rows:
            answers.append(bool(int(rows["capability"]) & _KFD_SHARES_MEMORY))
    files.note("/sys/class/kfd lists no GPU", "kfd_shares_memory")
    return all(answers) if answers else None
