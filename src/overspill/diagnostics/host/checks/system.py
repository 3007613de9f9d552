"""These checks cover the host: its memory mode, NUMA nodes, memory limits and other devices."""

from overspill._base.sizes import GIB, MIB, counted, format_size
from overspill.diagnostics.host.checks import Findings, error, for_each_gpu, info, unknown, warning
from overspill.machine import coherency
from overspill.machine.facts import Facts, GpuFacts

MODES = {"cdmm": "CDMM", "numa": "NUMA", "not_applicable": "not applicable", "unknown": "unknown"}
_ONLINE = "Run overspill configure --for os-managed, which has Linux bring it online as movable."
_PERSIST = f"Start nvidia-persistenced, and look again. {_ONLINE}"
_DEFAULT_SWAPPINESS = 60


def _mode(facts: Facts) -> Findings:
    requested, active = coherency.requested_mode(facts), coherency.mode_in_force(facts)
    if active.mode == "not_applicable":
        return
    if facts.mode_parameter not in (None, "", "driver", "numa"):
        message = f"CoherentGPUMemoryMode is {facts.mode_parameter!r}, which does not ask for CDMM."
        remedy = 'Write exactly "driver" or "numa", as overspill configure does.'
        yield warning("memory_mode.misspelt", message, remedy)
    if {requested.mode, active.mode} == {"cdmm", "numa"}:
        asked = f"{MODES[requested.mode]} mode is asked for ({requested.reason})"
        message = f"{asked}, but {MODES[active.mode]} mode is in force ({active.reason})."
        remedy = "Set the mode with overspill configure, rebuild the initramfs, and reboot."
        yield warning("memory_mode.differs", message, remedy)
    if active.reason == coherency.NOT_ONLINE:
        yield warning("memory_mode.not_online", f"{active.reason}.", _PERSIST)
    if active.mode == "unknown":
        remedy = "" if facts.unread else "Add numactl -H, and nvidia-smi topo -m with -q."
        yield info("memory_mode.unknown", f"Memory mode: unknown ({active.reason}).", remedy)
    elif active.mode == "cdmm":
        yield info(
            "memory_mode.cdmm",
            "In CDMM the driver owns GPU memory. None of it is in MemTotal, so Kubernetes' "
            "capacity and pod limits are right, and page cache and numactl cannot reach it. Memory "
            "from malloc never migrates to the GPU.",
        )
    else:
        yield from _numa_mode(facts)


def _numa_mode(facts: Facts) -> Findings:
    share, nodes = coherency.gpu_bytes_in_ram(facts), coherency.gpu_nodes(facts)
    amount = f"{format_size(share)} ({share // MIB} MiB)" if share else "An unknown part"
    if share and coherency.some_nodes_are_missing(facts):
        amount = f"Not every node is listed. At least {amount}"
    total = f"MemTotal's {format_size(facts.ram_bytes)}" if facts.ram_bytes else "MemTotal"
    where = f", in nodes {', '.join(str(node.number) for node in nodes)}" if nodes else ""
    host = ",".join(str(node.number) for node in facts.nodes if node.has_cpus) or "NODES"
    if share != 0:
        yield warning(
            "memory_mode.numa",
            f"{amount} of {total} is GPU memory{where}. Kubernetes counts it as the node's "
            "capacity, and schedules too much. A pod's limit covers its malloc memory on the GPU "
            "too, and pods can fill each other's GPUs. Page cache can take it from CUDA, and "
            "numactl --interleave=all spreads over it.",
            "For Kubernetes or training, switch to CDMM with overspill configure. Otherwise keep "
            f"host work off the GPUs with numactl --membind={host}.",
        )
    if facts.auto_online not in (None, "online_movable"):
        message = f"NUMA mode needs auto_online_blocks=online_movable, not {facts.auto_online}."
        yield warning("memory_mode.auto_online", message, _ONLINE)
    if facts.numa_balancing:
        message = "Automatic NUMA balancing is on. It unmaps pages, the GPU's too, to sample them."
        yield warning("memory_mode.balancing", message, "Set kernel.numa_balancing=0.")


@for_each_gpu
def _onlining(gpu: GpuFacts, _: Facts) -> Findings:
    status = gpu.node_status or ""
    if status.endswith("failed"):
        yield error("memory_mode.not_online", f"Its memory is {status}.", _ONLINE)
    elif status.startswith("offline") or status.endswith("progress"):
        yield warning("memory_mode.not_online", f"Its memory is {status}.", _PERSIST)


def _other_nodes(facts: Facts) -> Findings:
    of_gpus = coherency.gpu_nodes(facts)
    others = [n for n in facts.nodes if n.has_cpus is False and n.bytes and n not in of_gpus]
    for is_cxl in (True, False):
        if nodes := [node for node in others if (node.number in (facts.cxl_nodes or ())) == is_cxl]:
            size = format_size(sum(node.bytes or 0 for node in nodes))
            numbers = ", ".join(str(node.number) for node in nodes)
            kind = "CXL memory" if is_cxl else "memory without CPUs: CXL, a CPU's HBM, or a GPU's"
            message = f"{size} of MemTotal, in nodes {numbers}, is {kind}."
            remedy = "Keep pinned memory off it with numactl --membind, if it is slower than RAM."
            yield info("nodes.cxl" if is_cxl else "nodes.without_cpus", message, remedy)
    if not facts.nodes:
        yield unknown("nodes", "NUMA nodes and CXL memory", facts.unread.get("nodes"), "numactl -H")
    elif not others and facts.cxl_nodes == []:
        yield info("nodes.no_cxl", "There are no CXL memory nodes.")


def _huge_pages(facts: Facts) -> Findings:
    if (size := facts.huge_page_bytes) is None:
        reason = facts.unread.get("huge_page_bytes")
        yield unknown("huge_pages", "Huge pages", reason, "/proc/meminfo")
        return
    message = f"The default huge page is {format_size(size)}."
    if facts.transparent_huge_pages:
        message += f" Transparent huge pages: {facts.transparent_huge_pages}."
    if facts.reserved_huge_pages:
        pool = format_size(facts.reserved_huge_pages * size)
        message += f" {pool} is reserved for them, which neither malloc nor Overspill can use."
        remedy = "Unless a program maps that pool, set vm.nr_hugepages=0."
        yield info("huge_pages.reserved", message, remedy)
    else:
        yield info("huge_pages.size", message)


def _swap(facts: Facts) -> Findings:
    if facts.swap_bytes == 0:
        yield info("swap.none", "There is no swap, so swappiness does not matter.")
    elif (level := facts.swappiness) is None:
        yield unknown("swap", "Swappiness", facts.unread.get("swappiness"))
    elif level > _DEFAULT_SWAPPINESS:
        message = f"Swappiness is {level}, so pinning RAM soon swaps programs out."
        yield warning("swap.eager", message, "Lower vm.swappiness, unless swap is zram.")
    else:
        yield info("swap.swappiness", f"Swappiness is {level}. Pinned memory is never swapped.")


def _memlock(facts: Facts) -> Findings:
    if (limit := facts.memlock_bytes) is None:
        yield unknown("memlock", "The memlock limit", None)
    elif limit < 0:
        yield info("memlock.unlimited", "Locked memory has no limit.")
    else:
        message = f"Locked memory is limited to {format_size(limit)}."
        message += " That binds RDMA and VFIO, and not what CUDA pins."
        remedy = "For those, use ulimit -l unlimited, or Docker's --ulimit memlock=-1."
        matters = limit < GIB and (facts.rdma_ports or _vfio_groups(facts))
        yield (warning if matters else info)("memlock.limited", message, remedy if matters else "")


def _container(facts: Facts) -> Findings:
    if (limit := facts.container_bytes) is None:
        yield unknown("container", "The container's limit", facts.unread.get("container_bytes"))
    elif limit < 0:
        yield info("container.unlimited", "No cgroup limits this process's RAM.")
    else:
        message = f"A cgroup limits RAM to {format_size(limit)}, and what spills must fit in it."
        if is_tight := any(limit < (gpu.memory_bytes or 0) for gpu in facts.gpus):
            message += " That is less than one GPU holds."
        remedy = "Raise the container's memory limit to spill more."
        yield (warning if is_tight else info)("container.limited", message, remedy)


def _vfio_groups(facts: Facts) -> list[str]:
    return [name for name in facts.vfio_is_usable or () if name != "vfio"]


def _vfio(facts: Facts) -> Findings:
    if (usable := facts.vfio_is_usable) is None:
        yield unknown("vfio", "Access to /dev/vfio", facts.unread.get("vfio_is_usable"))
    elif not (groups := _vfio_groups(facts)):
        yield info("vfio.unused", "No device is bound to VFIO.")
    elif closed := ", ".join(f"/dev/vfio/{name}" for name in usable if not usable[name]):
        message = f"This user cannot open {closed}, which passing a device through needs."
        remedy = "Give the virtual machine's user those files with a udev rule, not with chmod 666."
        yield warning("vfio.denied", message, remedy)
    else:
        yield info("vfio.usable", f"This user can open {counted(len(groups), 'VFIO group')}.")


def _rdma(facts: Facts) -> Findings:
    if facts.rdma_ports is None:
        yield unknown("rdma", "RDMA devices", facts.unread.get("rdma_ports"))
    elif ports := ", ".join(f"{port} ({state})" for port, state in facts.rdma_ports.items()):
        yield info("rdma.ports", f"RDMA ports: {ports}.")
    else:
        yield info("rdma.none", "There is no RDMA device.")


def _amd(facts: Facts) -> Findings:
    if not facts.amd_gpus:
        return
    gpus = ", ".join(
        gpu.address + (f" ({format_size(gpu.memory_bytes)})" if gpu.memory_bytes else "")
        for gpu in facts.amd_gpus
    )
    yield info("amd.gpus", f"AMD GPUs, on which Overspill does not page: {gpus}.")
    if not facts.kfd_is_usable:
        message = "/dev/kfd is missing or closed to this user, so ROCm cannot run."
        remedy = "Load amdgpu, which contains KFD. Join the group render, or pass /dev/kfd in."
        yield warning("amd.no_kfd", message, remedy)
    if facts.kfd_shares_memory is None:
        yield unknown("amd", "AMD's shared virtual memory", facts.unread.get("kfd_shares_memory"))
    elif not facts.kfd_shares_memory:
        yield info("amd.no_svm", "KFD offers no shared virtual memory, so no XNACK.")
    else:
        xnack = "1" if facts.xnack == "1" else "not 1"
        message = f"KFD offers shared virtual memory, and HSA_XNACK is {xnack}."
        remedy = "Pages migrate on faults with HSA_XNACK=1, where rocminfo then shows xnack+."
        yield info("amd.xnack", message, remedy)


MEMORY_MODE_CHECKS = (_mode, _onlining, _other_nodes)
CHECKS = (_huge_pages, _swap, _memlock, _container, _vfio, _rdma, _amd)
