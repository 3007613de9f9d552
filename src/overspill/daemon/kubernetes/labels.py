"""This module labels the node through Node Feature Discovery. What is unknown has no label."""

from overspill._base.sizes import MIB, format_size
from overspill.daemon.kubernetes.units import DOMAIN
from overspill.machine import coherency
from overspill.machine.facts import Facts
from overspill.machine.pcie import link_of


def feature_file(facts: Facts, largest_request: int) -> str:
    """Return the labels. Numbers are whole, so an affinity can compare them with Gt and Lt."""
    mode = coherency.mode_in_force(facts).mode
    kinds_are_known = None not in {coherency.is_coherent(gpu, facts) for gpu in facts.gpus}
    labels = {
        "addressing-mode": _addressing(facts),
        "memory-mode": mode if mode in ("cdmm", "numa") else None,
        "mixed-coherency": str(coherency.is_mixed(facts)).lower() if kinds_are_known else None,
        "link-gb-per-second": _slowest_link(facts),
        "memory-overreported-mib": _overreported_mib(facts),
        "largest-request-gib": largest_request,
    }
    return "".join(f"{DOMAIN}/{k}={value}\n" for k, value in labels.items() if value is not None)


def overreporting(facts: Facts) -> str | None:
    """Return advice if the node's capacity counts GPU memory as RAM."""
    if coherency.mode_in_force(facts).mode != "numa" or (mib := _overreported_mib(facts)) == 0:
        return None
    switch = "switch to CDMM with overspill configure"
    if mib is None:
        return f"in NUMA mode, this node reports GPU memory as RAM. To correct that, {switch}."
    return (
        f"in NUMA mode, this node reports {format_size(mib * MIB)} of GPU memory as RAM, so too "
        f"many pods fit it. Add {mib}Mi to the kubelet's systemReserved.memory "
        f"(--system-reserved=memory={mib}Mi if it has none), or {switch}."
    )


def _addressing(facts: Facts) -> str | None:
    modes = {gpu.addressing for gpu in facts.gpus}
    if len(modes - {None}) > 1:
        return "mixed"
    return modes.pop() if len(modes) == 1 else None


def _slowest_link(facts: Facts) -> int | None:
    rates = [link.bytes_per_second for gpu in facts.gpus if (link := link_of(gpu, facts))]
    return round(min(rates) / 1e9) if 0 < len(rates) == len(facts.gpus) else None


def _overreported_mib(facts: Facts) -> int | None:
    nbytes = coherency.gpu_bytes_in_ram(facts)
    return None if nbytes is None else -(-nbytes // MIB)
