"""The kernel's settings and memory, and the NVIDIA driver's files."""

import gzip
import re
import zlib

from overspill._base import ram
from overspill.machine import procfs
from overspill.machine.facts import Facts, Gpu, Node
from overspill.machine.live.tree import Tree
from overspill.machine.merge import merge
from overspill.machine.selection.station import has_station_service

_DRIVER = "proc/driver/nvidia"
_NODES = "sys/devices/system/node"
_OPTIONS = ("CONFIG_HMM_MIRROR", "CONFIG_DEVICE_PRIVATE", "CONFIG_ARM_SMMU_V3_SVA")


def read_linux(tree: Tree) -> Facts:
    kernel = tree.text("proc/sys/kernel/osrelease", "kernel")
    balancing = tree.number("proc/sys/kernel/numa_balancing", "numa_balancing")
    huge = tree.text("sys/kernel/mm/transparent_hugepage/enabled", "transparent_huge_pages")
    chosen = re.search(r"\[(\w+)\]", huge or "")
    hmm_switch = tree.text("sys/module/nvidia_uvm/parameters/uvm_disable_hmm", "hmm_is_disabled")
    modules = tree.names("sys/module", "has_uvm")
    nodes = _nodes(tree)
    facts = Facts(
        gpus=read_gpus(tree),
        nodes=nodes,
        node_count=len(nodes) or None,
        cxl_nodes=_cxl_nodes(tree),
        has_uvm=None if modules is None else "nvidia_uvm" in modules,
        hmm_is_disabled=None if hmm_switch is None else hmm_switch in ("Y", "1"),
        kernel=kernel,
        kernel_options=_kernel_options(tree, kernel),
        auto_online=tree.text("sys/devices/system/memory/auto_online_blocks", "auto_online"),
        numa_balancing=None if balancing is None else bool(balancing),
        swappiness=tree.number("proc/sys/vm/swappiness", "swappiness"),
        transparent_huge_pages=chosen[1] if chosen else None,
        has_station_service=has_station_service(tree.root),
    )
    parameters = tree.text(f"{_DRIVER}/params", "mode_parameter")
    memory = procfs.parse_meminfo(tree.text(ram.MEMINFO, "ram_bytes", "huge_page_bytes") or "")
    if memory and tree.text("proc/self/cgroup", "container_bytes"):
        limits = (group.limit for group in ram.limiting_groups(tree.root))
        is_mounted = tree.names("sys/fs/cgroup", "container_bytes")
        tree.unread.setdefault("container_bytes", "/sys/fs/cgroup is empty")
        facts.container_bytes = min(limits, default=-1 if is_mounted else None)
    if parameters is not None:
        tree.unread["mode_parameter"] = "this driver has no CoherentGPUMemoryMode"
    version = procfs.parse_version(tree.text(f"{_DRIVER}/version", "driver") or "")
    return merge(filter(None, (facts, memory, version, procfs.parse_parameters(parameters or ""))))


def read_gpus(tree: Tree) -> list[Gpu]:
    gpus = []
    for address in tree.names(f"{_DRIVER}/gpus") or ():
        folder = f"{_DRIVER}/gpus/{address}"
        gpu = procfs.parse_information(tree.text(f"{folder}/information") or "")
        gpu.address = address
        if tree.exists(f"{folder}/numa_status"):  # under MIG it cannot be read
            procfs.parse_numa_status(tree.text(f"{folder}/numa_status") or "", gpu)
        elif gpu.name:
            gpu.node_status = "absent"
        gpus.append(gpu)
    return gpus


def _nodes(tree: Tree) -> list[Node]:
    nodes = []
    for name in tree.names(_NODES, "nodes") or ():
        if match := re.fullmatch("node([0-9]+)", name):
            cpus = tree.text(f"{_NODES}/{name}/cpulist")
            size = procfs.value_of(
                "MemTotal", "([0-9]+)", tree.text(f"{_NODES}/{name}/meminfo") or ""
            )
            has_cpus = None if cpus is None else bool(cpus)
            nodes.append(Node(int(match[1]), has_cpus, int(size) * 1024 if size else None))
    return sorted(nodes, key=lambda node: node.number)


def _cxl_nodes(tree: Tree) -> list[int] | None:
    if tree.names("sys/bus", "cxl_nodes") is None:
        return None
    files = tree.matching("sys/bus/cxl/devices/region*/dax_region*/dax*/target_node")
    return sorted({node for file in files if (node := tree.number(file)) is not None and node >= 0})


def _kernel_options(tree: Tree, kernel: str | None) -> dict[str, bool] | None:
    config = tree.text(f"boot/config-{kernel}")
    if config is None and (packed := tree.data("proc/config.gz")):
        try:
            config = gzip.decompress(packed).decode(errors="replace")
        except (OSError, EOFError, zlib.error):
            config = None
    if config is None:
        tree.unread["kernel_options"] = "neither /boot nor /proc has the kernel's configuration"
        return None
    lines = set(config.splitlines())
    return {option: f"{option}=y" in lines for option in _OPTIONS}
