"""The way from a GPU to the CPU: its link, the bridges above it, the IOMMU and the nearest node."""

from overspill.diagnostics.host.checks.finding import (
    Check,
    Finding,
    Findings,
    for_each_gpu,
    unknown,
    why,
)
from overspill.machine import pcie, wiring
from overspill.machine.facts import NO_NODE, Facts, Gpu, PciDevice

_LSPCI = "sudo lspci -vvv"


def _uses_pcie(gpu: Gpu, facts: Facts) -> bool:
    return not (wiring.is_integrated(gpu) or wiring.is_coherent(gpu, facts))


@for_each_gpu
def _link(gpu: Gpu, facts: Facts) -> Findings:
    if not _uses_pcie(gpu, facts):
        yield Finding(
            "pcie.unused",
            "info",
            "Host memory is not reached over PCIe, so that link's speed is no matter.",
        )
        return
    device = facts.device(gpu.address) or PciDevice("")
    slot = next(iter(facts.bridges_above(gpu.address)), device)
    width, widest = gpu.width or device.width, device.max_width or gpu.max_width
    now = gpu.generation or pcie.generation_of(device.gigatransfers)
    own_best = gpu.own_max_generation or pcie.generation_of(device.max_gigatransfers)
    best = gpu.max_generation or min(
        filter(None, (own_best, pcie.generation_of(slot.max_gigatransfers))), default=None
    )
    if not (width and widest and now and best):
        reason = why(facts, gpu, "generation" if width else "width")
        yield unknown("pcie", "PCIe width and speed", reason, "nvidia-smi -q")
    if width and widest and width < widest:
        yield Finding(
            "pcie.narrow",
            "warning",
            f"The PCIe link is x{width} of x{widest}, and paging is slower in proportion.",
            "Look again under load. If it stays, reseat the card or use a wider slot; some cloud "
            "machines are built so.",
        )
    if not (now and best):
        return
    lanes = f", x{width}" if width else ""
    link = f"PCIe generation {now} of {best} ({pcie.GIGATRANSFERS.get(now, 0):g} GT/s{lanes})"
    if now >= best:
        yield Finding("pcie.full_speed", "info", f"{link}.")
    elif gpu.is_idle is False:
        remedy = "Measure with overspill bench link. Check the riser, and the slot in the firmware."
        yield Finding("pcie.slow", "warning", f"{link}, though the GPU is busy.", remedy)
    else:
        message = f"{link}. An idle GPU does that to save power, and it is no fault."
        yield Finding("pcie.idle", "info", message, "overspill bench link measures it under load.")
    if own_best and best < own_best:
        message = f"The slot allows PCIe generation {best}, and the GPU could do {own_best}."
        yield Finding("pcie.older_slot", "info", message)


@for_each_gpu
def _bridges(gpu: Gpu, facts: Facts) -> Findings:
    device, bridges = facts.device(gpu.address), facts.bridges_above(gpu.address)
    if wiring.is_integrated(gpu):
        return
    if not (device and bridges):
        hidden = "no bridge above the GPU shows, as in a virtual machine" if device else None
        yield unknown("acs", "ACS and payload sizes", hidden or facts.unread.get("pci"), _LSPCI)
        return
    yield from _acs(bridges, facts)
    if _uses_pcie(gpu, facts):
        yield from _payload([device, *bridges], facts)
        yield from _bottleneck(device, bridges)


def _acs(bridges: list[PciDevice], facts: Facts) -> Findings:
    if redirecting := [bridge.address for bridge in bridges if bridge.acs_redirects]:
        yield Finding(
            "acs.redirects",
            "warning",
            f"ACS redirect is on at {', '.join(redirecting)}, on its path. Peer-to-peer and "
            "GPUDirect traffic detours through the CPU. Paging is not affected.",
            "On bare metal, turn ACS off in the firmware. Leave it on for virtual machines.",
        )
    elif any(bridge.acs_redirects is None for bridge in bridges):
        yield unknown("acs", "ACS", facts.unread.get("acs_redirects"), _LSPCI)
    else:
        path = ", ".join(bridge.address for bridge in reversed(bridges))
        yield Finding("acs.off", "info", f"ACS redirect is off on its path ({path}).")


def _payload(path: list[PciDevice], facts: Facts) -> Findings:
    sizes = [device.payload for device in path if device.payload]
    possible = min((device.max_payload or 0 for device in path), default=0)
    if len(sizes) < len(path):
        yield unknown("payload", "PCIe payload size", facts.unread.get("payload"), _LSPCI)
    elif len(set(sizes)) > 1 or sizes[0] < possible:
        listed = ", ".join(f"{device.payload} at {device.address}" for device in path)
        yield Finding(
            "payload.small",
            "warning",
            f"PCIe payload sizes in bytes are {listed}, where all could use {possible or 'one'}.",
            "Set the maximum payload size in the firmware, or boot with pci=pcie_bus_safe.",
        )
    else:
        yield Finding("payload.best", "info", f"PCIe payloads are {sizes[0]} bytes all the way.")


def _bottleneck(device: PciDevice, bridges: list[PciDevice]) -> Findings:
    def rate(link: PciDevice) -> float:
        return (link.gigatransfers or 0) * (link.width or 0)

    # The nearest bridge is the other end of the GPU's own link.
    if slower := [bridge for bridge in bridges[1:] if 0 < rate(bridge) < rate(device)]:
        link = min(slower, key=rate)
        yield Finding(
            "pcie.bottleneck",
            "warning",
            f"Above it, {link.address} has only {link.gigatransfers:g} GT/s x{link.width}.",
            "Measure with overspill bench link, and check that switch's own slot.",
        )


@for_each_gpu
def _iommu(gpu: Gpu, facts: Facts) -> Findings:
    mode = device.iommu if (device := facts.device(gpu.address)) else None
    if mode is None:
        yield unknown("iommu", "IOMMU mode", facts.unread.get("iommu") or facts.unread.get("pci"))
    elif mode == "off":
        yield Finding("iommu.off", "info", "No IOMMU stands between the GPU and memory.")
    elif mode == "identity":
        yield Finding("iommu.passthrough", "info", "The IOMMU is in passthrough mode.")
    elif mode.startswith("DMA") and len(facts.gpus) > 1 and _uses_pcie(gpu, facts):
        yield Finding(
            "iommu.translates",
            "warning",
            f"The IOMMU translates ({mode}), which can break PCIe peer-to-peer copies.",
            "On bare metal, boot with iommu.passthrough=1.",
        )
    else:
        yield Finding("iommu.translates", "info", f"The IOMMU translates ({mode}).")


@for_each_gpu
def _affinity(gpu: Gpu, facts: Facts) -> Findings:
    with_cpus = sum(bool(node.has_cpus) for node in facts.nodes)
    if with_cpus == 1 and len(facts.nodes) == facts.node_count:
        yield Finding("affinity.one_node", "info", "All CPUs are in one NUMA node, so none is far.")
    elif gpu.near_node in (None, NO_NODE):
        reason = "the firmware names none" if gpu.near_node else facts.unread.get("pci")
        yield unknown("affinity", "The nearest NUMA node", reason, "nvidia-smi topo -m")
    else:
        cpus = f" (CPUs {gpu.near_cpus})" if gpu.near_cpus else ""
        remedy = f"Run its work under numactl --cpunodebind={gpu.near_node}."
        yield Finding(
            "affinity.node", "info", f"The nearest node is {gpu.near_node}{cpus}.", remedy
        )


CHECKS: tuple[Check, ...] = (_link, _bridges, _iommu, _affinity)
