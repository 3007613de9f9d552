"""CDMM and NUMA mode, and what else lives in nodes without CPUs."""

from overspill._base.sizes import MIB, format_size
from overspill.diagnostics.host.checks.finding import (
    Check,
    Finding,
    Findings,
    for_each_gpu,
    unknown,
)
from overspill.machine import wiring
from overspill.machine.facts import Facts, Gpu

NAMES = {"cdmm": "CDMM", "numa": "NUMA", "not_applicable": "not applicable", "unknown": "unknown"}
_ONLINE = "Run overspill configure --for os-managed, which has Linux bring it online as movable."


def _mode(facts: Facts) -> Findings:
    asked, actual = wiring.mode_asked_for(facts), wiring.mode_in_force(facts)
    if actual.mode == "not_applicable":
        return
    if facts.mode_parameter not in (None, "", "driver", "numa"):
        yield Finding(
            "memory_mode.misspelt",
            "warning",
            f"CoherentGPUMemoryMode is {facts.mode_parameter!r}, which does not ask for CDMM.",
            'Write exactly "driver" or "numa", as overspill configure does.',
        )
    if {asked.mode, actual.mode} == {"cdmm", "numa"}:
        yield Finding(
            "memory_mode.differs",
            "warning",
            f"{NAMES[asked.mode]} mode is asked for ({asked.reason}), but {NAMES[actual.mode]} "
            f"mode is in force ({actual.reason}).",
            "Set the mode with overspill configure, rebuild the initramfs, and reboot.",
        )
    if actual.reason == wiring.NOT_ONLINE:
        remedy = f"Start nvidia-persistenced, and look again. {_ONLINE}"
        yield Finding("memory_mode.not_online", "warning", f"{actual.reason}.", remedy)
    if actual.mode == "unknown":
        remedy = "" if facts.unread else "Add numactl -H, and nvidia-smi topo -m with -q."
        yield Finding(
            "memory_mode.unknown", "info", f"Memory mode: unknown ({actual.reason}).", remedy
        )
    elif actual.mode == "cdmm":
        yield Finding(
            "memory_mode.cdmm",
            "info",
            "In CDMM the driver owns GPU memory. None of it is in MemTotal, so Kubernetes' "
            "capacity and pod limits are right, and page cache and numactl cannot reach it. Memory "
            "from malloc never migrates to the GPU.",
        )
    else:
        yield from _numa_mode(facts)


def _numa_mode(facts: Facts) -> Findings:
    share, nodes = wiring.gpu_bytes_in_ram(facts), wiring.gpu_nodes(facts)
    amount = f"{format_size(share)} ({share // MIB} MiB)" if share else "An unknown part"
    if share and wiring.some_nodes_are_missing(facts):
        amount = f"Not every node is listed. At least {amount}"
    total = f"MemTotal's {format_size(facts.ram_bytes)}" if facts.ram_bytes else "MemTotal"
    where = f", in nodes {', '.join(str(node.number) for node in nodes)}" if nodes else ""
    host = ",".join(str(node.number) for node in facts.nodes if node.has_cpus) or "NODES"
    if share != 0:
        yield Finding(
            "memory_mode.numa",
            "warning",
            f"{amount} of {total} is GPU memory{where}. Kubernetes counts it as the node's "
            "capacity, and schedules too much. A pod's limit covers its malloc memory on the GPU "
            "too, and pods can fill each other's GPUs. Page cache can take it from CUDA, and "
            "numactl --interleave=all spreads over it.",
            "For Kubernetes or training, switch to CDMM with overspill configure. Otherwise keep "
            f"host work off the GPUs with numactl --membind={host}.",
        )
    if facts.auto_online not in (None, "online_movable"):
        message = (
            f"NUMA mode needs auto_online_blocks to be online_movable, not {facts.auto_online}."
        )
        yield Finding("memory_mode.auto_online", "warning", message, _ONLINE)
    if facts.numa_balancing:
        message = (
            "Automatic NUMA balancing is on. It unmaps pages to sample them, under the GPU too."
        )
        yield Finding("memory_mode.balancing", "warning", message, "Set kernel.numa_balancing=0.")


@for_each_gpu
def _onlining(gpu: Gpu, _: Facts) -> Findings:
    status = gpu.node_status or ""
    if status.endswith("failed"):
        yield Finding("memory_mode.not_online", "error", f"Its memory is {status}.", _ONLINE)
    elif status.startswith("offline") or status.endswith("progress"):
        remedy = "Start nvidia-persistenced, and look again. " + _ONLINE
        yield Finding("memory_mode.not_online", "warning", f"Its memory is {status}.", remedy)


def _other_nodes(facts: Facts) -> Findings:
    if not facts.nodes:
        yield unknown("nodes", "NUMA nodes and CXL memory", facts.unread.get("nodes"), "numactl -H")
        return
    of_gpus = wiring.gpu_nodes(facts)
    others = [n for n in facts.nodes if n.has_cpus is False and n.bytes and n not in of_gpus]
    for is_cxl in (True, False):
        nodes = [node for node in others if (node.number in (facts.cxl_nodes or ())) == is_cxl]
        if not nodes:
            continue
        size = format_size(sum(node.bytes or 0 for node in nodes))
        kind = "CXL memory" if is_cxl else "memory without CPUs: CXL, a CPU's HBM, or a GPU's"
        yield Finding(
            "nodes.cxl" if is_cxl else "nodes.without_cpus",
            "info",
            f"{size} of MemTotal, in nodes {', '.join(str(n.number) for n in nodes)}, is {kind}.",
            "Keep pinned memory off it with numactl --membind, if it is slower than RAM.",
        )
    if not others and facts.cxl_nodes == []:
        yield Finding("nodes.no_cxl", "info", "There are no CXL memory nodes.")


CHECKS: tuple[Check, ...] = (_mode, _onlining, _other_nodes)
