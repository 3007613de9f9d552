"""This module infers which GPUs are coherent with the CPU, and their memory mode: NUMA or CDMM."""

import re
from typing import Literal, NamedTuple

from overspill.machine.facts import NO_NODE, Facts, GpuFacts, NumaNode, parse_version

NOT_ONLINE = "NUMA mode is expected, but no GPU's memory is online"
FIRST_WITH_CDMM = (580, 65, 6)
FIRST_TO_MIX = (610,)  # From this driver on, one process can use coherent and other GPUs together.
_CDMM_BY_DEFAULT, _CDMM_BY_DEFAULT_ON_A_STATION = (615,), (610,)
_NODES_PER_GPU = 8
_INTEGRATED = re.compile(r"\b(GB10|Orin|Thor|Tegra)\b")
_SUPERCHIP = re.compile(r"\b(GH200|GB200|GB300|VR[0-9]{3})\b")
_CARD = re.compile(r"\b(GeForce|RTX|Quadro|Tesla|TITAN|[ABHLT][0-9]{1,3}[GS]?)\b")


class MemoryMode(NamedTuple):
    mode: Literal["cdmm", "numa", "not_applicable", "unknown"]
    reason: str


def is_integrated(gpu: GpuFacts) -> bool:
    name = gpu.name or ""
    is_discrete = _CARD.search(name) or _SUPERCHIP.search(name)
    return bool(_INTEGRATED.search(name)) or (gpu.has_own_memory is False and not is_discrete)


def is_coherent(gpu: GpuFacts, facts: Facts) -> bool | None:
    """Return whether the GPU has memory of its own that is coherent with the CPU's."""
    if is_integrated(gpu):
        return False
    if gpu.addressing == "ats" or gpu.has_c2c or _SUPERCHIP.search(gpu.name or ""):
        return True
    if gpu.node_status not in (None, "absent") or gpu.own_node not in (None, NO_NODE):
        return True
    is_card = gpu.addressing or gpu.has_c2c is False or _CARD.search(gpu.name or "")
    return False if is_card or facts.processor == "x86_64" else None


def uses_pcie(gpu: GpuFacts, facts: Facts) -> bool:
    return not (is_integrated(gpu) or is_coherent(gpu, facts))


def is_mixed(facts: Facts) -> bool:
    return {is_coherent(gpu, facts) for gpu in facts.gpus} >= {True, False}


def any_coherent(facts: Facts) -> bool | None:
    kinds = {is_coherent(gpu, facts) for gpu in facts.gpus}
    if True in kinds:
        return True
    return False if kinds == {False} or facts.processor == "x86_64" else None


def requested_mode(facts: Facts) -> MemoryMode:
    """Return the mode that the driver's parameters, or else its default, ask for."""
    if any_coherent(facts) is False:
        if facts.gpus and all(map(is_integrated, facts.gpus)):
            return MemoryMode("not_applicable", "an integrated GPU has no memory of its own")
        return MemoryMode("not_applicable", "no GPU here is coherent with the CPU")
    if facts.mode_parameter == "driver":
        return MemoryMode("cdmm", 'CoherentGPUMemoryMode is "driver"')
    if facts.onlines_gpu_memory is False:
        return MemoryMode("cdmm", "EnableUserNUMAManagement is 0, which keeps GPU memory offline")
    if facts.mode_parameter == "numa":
        return MemoryMode("numa", 'CoherentGPUMemoryMode is "numa"')
    driver = f"driver {facts.driver}"
    if facts.driver_predates(FIRST_WITH_CDMM):
        return MemoryMode("numa", f"{driver} has no other mode")
    if facts.mode_parameter is None:
        missing = "the driver's parameters are not in the files given"
        return MemoryMode("unknown", facts.unread.get("mode_parameter", missing))
    if (version := parse_version(facts.driver)) is None:
        return MemoryMode("unknown", "nothing is set, and the driver's version sets the default")
    is_station = facts.has_station_service
    if version >= (_CDMM_BY_DEFAULT_ON_A_STATION if is_station else _CDMM_BY_DEFAULT):
        return MemoryMode("cdmm", f"the default of {driver}")
    if version >= _CDMM_BY_DEFAULT_ON_A_STATION and is_station is None:
        return MemoryMode("unknown", f"{driver} defaults to CDMM only on a DGX Station")
    return MemoryMode("numa", f"the default of {driver}")


def mode_in_force(facts: Facts) -> MemoryMode:
    """Return the active mode, from the most direct evidence that there is."""
    coherent, requested = any_coherent(facts), requested_mode(facts)
    if coherent is False:
        return requested
    gpus = [gpu for gpu in facts.gpus if is_coherent(gpu, facts)]
    statuses, own_nodes = {gpu.node_status for gpu in gpus}, {gpu.own_node for gpu in gpus}
    if statuses - {None, "absent"}:
        return MemoryMode("numa", "the driver has a numa_status file for the GPU")
    if statuses == {"absent"}:
        return MemoryMode("cdmm", "the driver has no numa_status file for the coherent GPU")
    if own_nodes - {None, NO_NODE}:
        return MemoryMode("numa", "the GPU has a NUMA node of its own")
    if _has_gpu_layout(facts) and _filled_nodes(facts):
        return MemoryMode("numa", "inferred: nodes without CPUs, eight to a GPU, hold memory")
    all_are_empty = _has_gpu_layout(facts) and _all_nodes_are_known(facts)
    if requested.mode == "numa" and (all_are_empty or own_nodes == {NO_NODE}):
        return MemoryMode("unknown", NOT_ONLINE)
    if all_are_empty:
        return MemoryMode("cdmm", "inferred: the nodes without CPUs, eight to a GPU, are all empty")
    if own_nodes == {NO_NODE}:
        return MemoryMode("cdmm", "inferred: the GPU is coherent, and has no NUMA node of its own")
    if facts.mode_parameter == "driver" or (coherent and facts.mode_parameter == "numa"):
        caveat = "" if coherent else ", though that means nothing if the GPUs are PCIe cards"
        return MemoryMode(requested.mode, f"inferred: the driver loaded with it asked for{caveat}")
    if coherent:
        return MemoryMode("unknown", "nothing read shows whether the GPUs' memory is a NUMA node")
    return MemoryMode("unknown", facts.unread.get("gpus", "nothing read shows a coherent GPU"))


def gpu_nodes(facts: Facts) -> list[NumaNode]:
    """Return the NUMA nodes whose memory is a GPU's."""
    if mode_in_force(facts).mode != "numa":
        return []
    # MIG instances, and GPUs that a container hides, have nodes that no listed GPU names.
    own = {gpu.own_node for gpu in facts.gpus}
    return [node for node in _filled_nodes(facts) if node.number in own or _has_gpu_layout(facts)]


def gpu_bytes_in_ram(facts: Facts) -> int | None:
    """Return how much of MemTotal is GPU memory. It is a lower bound if some nodes are missing."""
    if (mode := mode_in_force(facts).mode) != "numa":
        return None if mode == "unknown" else 0
    if (nodes := gpu_nodes(facts)) or _all_nodes_are_known(facts):
        return sum(node.bytes or 0 for node in nodes)
    return sum(gpu.node_bytes or 0 for gpu in facts.gpus if gpu.node_status == "online") or None


def some_nodes_are_missing(facts: Facts) -> bool:
    return bool(facts.nodes) and not _all_nodes_are_known(facts)


def _all_nodes_are_known(facts: Facts) -> bool:
    return sum(node.bytes is not None for node in facts.nodes) == facts.node_count


def _filled_nodes(facts: Facts) -> list[NumaNode]:
    """Return the nodes that have memory but no CPUs, and are not known to be CXL."""
    cxl = facts.cxl_nodes or ()
    return [n for n in facts.nodes if n.has_cpus is False and n.bytes and n.number not in cxl]


def _has_gpu_layout(facts: Facts) -> bool:
    """Return whether the nodes without CPUs are a GPU's. CXL and a CPU's HBM have no empty ones."""
    with_cpus = sum(bool(node.has_cpus) for node in facts.nodes)
    count = max(facts.node_count or 0, len(facts.nodes))
    has_empty = any(node.has_cpus is False and node.bytes == 0 for node in facts.nodes)
    return count - with_cpus >= _NODES_PER_GPU and has_empty
