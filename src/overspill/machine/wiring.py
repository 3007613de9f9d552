"""How a machine's GPU memory is wired, concluded from the facts."""

import re
from dataclasses import dataclass
from typing import Literal

from overspill.machine.facts import NO_NODE, Facts, Gpu, Node, release_of

Mode = Literal["cdmm", "numa", "not_applicable", "unknown"]

NOT_ONLINE = "NUMA mode is expected, but no GPU's memory is online"
FIRST_WITH_CDMM = (580, 65, 6)
FIRST_TO_MIX = (610,)
"""From here, one process can use coherent and other GPUs together."""
_CDMM_BY_DEFAULT, _CDMM_BY_DEFAULT_ON_A_STATION = (615,), (610,)
_NODES_PER_GPU = 8
_INTEGRATED = re.compile(r"\b(GB10|Orin|Thor|Tegra)\b")
_SUPERCHIP = re.compile(r"\b(GH200|GB200|GB300|VR[0-9]{3})\b")
_CARD = re.compile(r"\b(GeForce|RTX|Quadro|Tesla|TITAN|[ABHLT][0-9]{1,3}[GS]?)\b")


@dataclass(frozen=True, slots=True)
class Verdict:
    mode: Mode
    reason: str


def is_integrated(gpu: Gpu) -> bool:
    name = gpu.name or ""
    if _INTEGRATED.search(name):
        return True
    return gpu.has_own_memory is False and not (_CARD.search(name) or _SUPERCHIP.search(name))


def is_coherent(gpu: Gpu, facts: Facts) -> bool | None:
    """Whether it has memory of its own that is coherent with the CPU's, so that a mode applies."""
    if is_integrated(gpu):
        return False
    if gpu.addressing == "ats" or gpu.has_c2c or _SUPERCHIP.search(gpu.name or ""):
        return True
    if gpu.node_status not in (None, "absent") or gpu.own_node not in (None, NO_NODE):
        return True
    is_card = gpu.addressing or gpu.has_c2c is False or _CARD.search(gpu.name or "")
    return False if is_card or facts.processor == "x86_64" else None


def is_mixed(facts: Facts) -> bool:
    return {is_coherent(gpu, facts) for gpu in facts.gpus} >= {True, False}


def any_coherent(facts: Facts) -> bool | None:
    kinds = {is_coherent(gpu, facts) for gpu in facts.gpus}
    if True in kinds:
        return True
    return False if kinds == {False} or facts.processor == "x86_64" else None


def mode_asked_for(facts: Facts) -> Verdict:
    if any_coherent(facts) is False:
        return _not_applicable(facts)
    if facts.mode_parameter == "driver":
        return Verdict("cdmm", 'CoherentGPUMemoryMode is "driver"')
    if facts.onlines_gpu_memory is False:
        return Verdict("cdmm", "EnableUserNUMAManagement is 0, which keeps GPU memory offline")
    if facts.mode_parameter == "numa":
        return Verdict("numa", 'CoherentGPUMemoryMode is "numa"')
    release = release_of(facts.driver)
    if release and release < FIRST_WITH_CDMM:
        return Verdict("numa", f"driver {facts.driver} has no other mode")
    if facts.mode_parameter is None:
        missing = "the driver's parameters are not in the files given"
        return Verdict("unknown", facts.unread.get("mode_parameter", missing))
    if release is None:
        return Verdict("unknown", "nothing is set, and the default depends on the driver's version")
    is_station = facts.has_station_service
    if release >= (_CDMM_BY_DEFAULT_ON_A_STATION if is_station else _CDMM_BY_DEFAULT):
        return Verdict("cdmm", f"the default of driver {facts.driver}")
    if release >= _CDMM_BY_DEFAULT_ON_A_STATION and is_station is None:
        return Verdict("unknown", f"driver {facts.driver} defaults to CDMM only on a DGX Station")
    return Verdict("numa", f"the default of driver {facts.driver}")


def mode_in_force(facts: Facts) -> Verdict:
    """The most direct evidence decides."""
    coherent = any_coherent(facts)
    if coherent is False:
        return _not_applicable(facts)
    gpus = [gpu for gpu in facts.gpus if is_coherent(gpu, facts)]
    asked = mode_asked_for(facts)
    if any(gpu.node_status not in (None, "absent") for gpu in gpus):
        return Verdict("numa", "the driver has a numa_status file for the GPU")
    if gpus and all(gpu.node_status == "absent" for gpu in gpus):
        return Verdict("cdmm", "the GPU is coherent, and the driver has no numa_status file for it")
    if any(gpu.own_node not in (None, NO_NODE) for gpu in gpus):
        return Verdict("numa", "the GPU has a NUMA node of its own")
    if _has_gpu_layout(facts) and _filled_nodes(facts):
        return Verdict("numa", "inferred: nodes without CPUs, eight to a GPU, hold memory")
    all_are_empty = _has_gpu_layout(facts) and _all_nodes_are_known(facts)
    if all_are_empty or (gpus and all(gpu.own_node == NO_NODE for gpu in gpus)):
        if asked.mode == "numa":
            return Verdict("unknown", NOT_ONLINE)
        if all_are_empty:
            return Verdict(
                "cdmm", "inferred: the nodes without CPUs, eight to a GPU, are all empty"
            )
        return Verdict("cdmm", "inferred: the GPU is coherent, and has no NUMA node of its own")
    if facts.mode_parameter == "driver" or (coherent and facts.mode_parameter == "numa"):
        caveat = "" if coherent else ", though that means nothing if the GPUs are PCIe cards"
        return Verdict(asked.mode, f"inferred: the driver loaded with it asked for{caveat}")
    if coherent:
        return Verdict("unknown", "nothing read shows whether the GPUs' memory is a NUMA node")
    return Verdict("unknown", facts.unread.get("gpus", "nothing read shows a coherent GPU"))


def gpu_nodes(facts: Facts) -> list[Node]:
    """The nodes whose memory is a GPU's."""
    if mode_in_force(facts).mode != "numa":
        return []
    own = {gpu.own_node for gpu in facts.gpus}
    if _has_gpu_layout(facts):  # under MIG, and for GPUs hidden from a container, there are more
        return _filled_nodes(facts)
    return [node for node in _filled_nodes(facts) if node.number in own]


def gpu_bytes_in_ram(facts: Facts) -> int | None:
    """How much of MemTotal is really GPU memory. With nodes unread, it is at least that."""
    mode = mode_in_force(facts).mode
    if mode != "numa":
        return None if mode == "unknown" else 0
    if facts.nodes and (nodes := gpu_nodes(facts)):
        return sum(node.bytes or 0 for node in nodes)
    if _all_nodes_are_known(facts):
        return 0
    return sum(gpu.node_bytes or 0 for gpu in facts.gpus if gpu.node_status == "online") or None


def _not_applicable(facts: Facts) -> Verdict:
    if facts.gpus and all(map(is_integrated, facts.gpus)):
        return Verdict("not_applicable", "an integrated GPU has no memory of its own")
    return Verdict("not_applicable", "no GPU here is coherent with the CPU")


def _filled_nodes(facts: Facts) -> list[Node]:
    """Without CPUs, and not known to be CXL."""
    cxl = facts.cxl_nodes or ()
    return [n for n in facts.nodes if n.has_cpus is False and n.bytes and n.number not in cxl]


def _has_gpu_layout(facts: Facts) -> bool:
    """A CPU's HBM and CXL memory also come as nodes without CPUs, but never as empty ones."""
    with_cpus = sum(bool(node.has_cpus) for node in facts.nodes)
    count = max(facts.node_count or 0, len(facts.nodes))
    has_empty = any(node.has_cpus is False and node.bytes == 0 for node in facts.nodes)
    return count - with_cpus >= _NODES_PER_GPU and has_empty


def some_nodes_are_missing(facts: Facts) -> bool:
    """Then a sum over those that are listed is only a lower bound."""
    return bool(facts.nodes) and not _all_nodes_are_known(facts)


def _all_nodes_are_known(facts: Facts) -> bool:
    return sum(node.bytes is not None for node in facts.nodes) == facts.node_count
