"""These checks cover CDMM and NUMA mode, and other memory in NUMA nodes without CPUs."""

from overspill._base.sizes import MIB, format_size
from overspill.diagnostics.host.checks import Findings, error, for_each_gpu, info, unknown, warning
from overspill.machine import coherency
from overspill.machine.facts import Facts, GpuFacts

NAMES = {"cdmm": "CDMM", "numa": "NUMA", "not_applicable": "not applicable", "unknown": "unknown"}
_ONLINE = "Run overspill configure --for os-managed, which has Linux bring it online as movable."
_PERSIST = f"Start nvidia-persistenced, and look again. {_ONLINE}"


def _mode(facts: Facts) -> Findings:
    requested, active = coherency.requested_mode(facts), coherency.mode_in_force(facts)
    if active.mode == "not_applicable":
        return
    if facts.mode_parameter not in (None, "", "driver", "numa"):
        message = f"CoherentGPUMemoryMode is {facts.mode_parameter!r}, which does not ask for CDMM."
        remedy = 'Write exactly "driver" or "numa", as overspill configure does.'
        yield warning("memory_mode.misspelt", message, remedy)
    if {requested.mode, active.mode} == {"cdmm", "numa"}:
        asked = f"{NAMES[requested.mode]} mode is asked for ({requested.reason})"
        message = f"{asked}, but {NAMES[active.mode]} mode is in force ({active.reason})."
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


CHECKS = (_mode, _onlining, _other_nodes)
