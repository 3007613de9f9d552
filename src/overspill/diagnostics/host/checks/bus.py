"""These checks cover a GPU's path to the CPU: PCIe, the IOMMU, and the faults logged on it."""

from overspill._base.sizes import counted
from overspill.diagnostics.host import checks
from overspill.diagnostics.host.checks import Findings, error, for_each_gpu, info, unknown, warning
from overspill.machine import coherency
from overspill.machine.facts import NO_NODE, Facts, GpuFacts, LoggedFault, PciDevice
from overspill.machine.live.xids import RESEAT, XIDS
from overspill.machine.pcie import GENERATIONS, GIGATRANSFERS

_LSPCI = "sudo lspci -vvv"
_DEAD = {"lost": "It fell off the bus", "no_start": "The driver could not start it"}


def _kernel_log(facts: Facts) -> Findings:
    if facts.faults is None:
        yield unknown("log", "Xid events and IOMMU faults", facts.unread.get("faults"), "dmesg")
    elif not facts.faults:
        yield info("log.clean", "The kernel log shows no Xid event and no IOMMU fault.")
    for fault in facts.faults or ():
        gpu, events = f"GPU {fault.address}", counted(fault.count, "event")
        if fault.kind == "iommu":
            yield from _iommu_fault(fault, facts)
        elif fault.kind == "xid":
            severity, meaning, remedy = XIDS.get(fault.code, XIDS[None])
            message = f"{gpu}: Xid {fault.code}, {meaning} ({events})."
            yield checks.DoctorFinding(f"xid.{fault.code}", message, remedy, severity=severity)
        else:
            yield error(f"log.{fault.kind}", f"{gpu}: {_DEAD[fault.kind]} ({events}).", RESEAT)


def _iommu_fault(fault: LoggedFault, facts: Facts) -> Findings:
    """Blame the fault on its own device, which need not be a GPU."""
    faults = f"The log shows {counted(fault.count, 'IOMMU fault')}"
    driver = fault.driver or ((device := facts.device(fault.address)) and device.driver)
    gpus = {gpu.address for gpu in facts.gpus}
    gpus |= {other.address for other in facts.faults or () if other.kind != "iommu"}
    if fault.address is None:
        message = f"{faults} whose device it does not name."
        yield warning("iommu.fault", message, "Match the event's stream ID to a device.")
    elif fault.address in gpus or driver == "nvidia":
        coherent = coherency.any_coherent(facts)
        remedy = "PCIe peer-to-peer copies cause these when the IOMMU translates. "
        remedy += "On bare metal, boot with iommu.passthrough=1, and turn off ACS above the GPU."
        if coherent or (coherent is None and facts.processor == "aarch64"):
            remedy = "Run the program under compute-sanitizer. Leave the SMMU on: ATS uses it."
        yield error("iommu.gpu_fault", f"{faults} from NVIDIA GPU {fault.address}.", remedy)
    else:
        known = f"whose driver is {driver}" if driver else "which nothing here shows to be a GPU"
        message = f"{faults} from device {fault.address}, {known}."
        yield warning(
            "iommu.other_fault", message, f"See what it is with lspci -ks {fault.address}."
        )


@for_each_gpu
def _link(gpu: GpuFacts, facts: Facts) -> Findings:
    if not coherency.uses_pcie(gpu, facts):
        yield info("pcie.unused", "It does not reach host memory over PCIe, so PCIe is no limit.")
        return
    device = facts.device(gpu.address) or PciDevice("")
    slot = next(iter(facts.bridges_above(gpu.address)), device)
    width, widest = gpu.width or device.width, device.max_width or gpu.max_width
    now = gpu.generation or GENERATIONS.get(device.gigatransfers)
    own_best = gpu.own_max_generation or GENERATIONS.get(device.max_gigatransfers)
    limits = filter(None, (own_best, GENERATIONS.get(slot.max_gigatransfers)))
    best = gpu.max_generation or min(limits, default=None)
    if not (width and widest and now and best):
        reason = checks.why_unread(facts, gpu, "generation" if width else "width")
        yield unknown("pcie", "PCIe width and speed", reason, "nvidia-smi -q")
    if width and widest and width < widest:
        message = f"The PCIe link is x{width} of x{widest}, and paging is slower in proportion."
        remedy = "Look again under load. If it stays, reseat the card or use a wider slot."
        yield warning("pcie.narrow", message, f"{remedy} Some cloud machines are built so.")
    if not (now and best):
        return
    lanes = f", x{width}" if width else ""
    link = f"PCIe generation {now} of {best} ({GIGATRANSFERS.get(now, 0):g} GT/s{lanes})"
    if now >= best:
        yield info("pcie.full_speed", f"{link}.")
    elif gpu.is_idle is False:
        remedy = "Measure with overspill bench link. Check the riser, and the slot in the firmware."
        yield warning("pcie.slow", f"{link}, though the GPU is busy.", remedy)
    else:
        message = f"{link}. An idle GPU does that to save power, and it is no fault."
        yield info("pcie.idle", message, "overspill bench link measures it under load.")
    if own_best and best < own_best:
        message = f"The slot allows PCIe generation {best}, and the GPU could do {own_best}."
        yield info("pcie.older_slot", message)


@for_each_gpu
def _bridges(gpu: GpuFacts, facts: Facts) -> Findings:
    device, bridges = facts.device(gpu.address), facts.bridges_above(gpu.address)
    if coherency.is_integrated(gpu):
        return
    if not (device and bridges):
        hidden = "no bridge above the GPU shows, as in a virtual machine" if device else None
        yield unknown("acs", "ACS and payload sizes", hidden or facts.unread.get("pci"), _LSPCI)
        return
    if redirecting := ", ".join(bridge.address for bridge in bridges if bridge.acs_redirects):
        message = f"ACS redirect is on at {redirecting}, on its path. Paging is not affected, "
        message += "but peer-to-peer and GPUDirect traffic detours through the CPU."
        remedy = "On bare metal, turn ACS off in the firmware. Leave it on for virtual machines."
        yield warning("acs.redirects", message, remedy)
    elif any(bridge.acs_redirects is None for bridge in bridges):
        yield unknown("acs", "ACS", facts.unread.get("acs_redirects"), _LSPCI)
    else:
        path = ", ".join(bridge.address for bridge in reversed(bridges))
        yield info("acs.off", f"ACS redirect is off on its path ({path}).")
    if coherency.uses_pcie(gpu, facts):
        yield from _payload([device, *bridges], facts)
        # The nearest bridge is only the other end of the GPU's own link.
        if slower := [bridge for bridge in bridges[1:] if 0 < _rate(bridge) < _rate(device)]:
            link = min(slower, key=_rate)
            message = (
                f"Above it, {link.address} has only {link.gigatransfers:g} GT/s x{link.width}."
            )
            remedy = "Measure with overspill bench link, and check that switch's own slot."
            yield warning("pcie.bottleneck", message, remedy)


def _rate(link: PciDevice) -> float:
    return (link.gigatransfers or 0) * (link.width or 0)


def _payload(path: list[PciDevice], facts: Facts) -> Findings:
    sizes = [device.payload for device in path if device.payload]
    best = min(device.max_payload or 0 for device in path)
    if len(sizes) < len(path):
        yield unknown("payload", "PCIe payload size", facts.unread.get("payload"), _LSPCI)
    elif len(set(sizes)) > 1 or sizes[0] < best:
        listed = ", ".join(f"{device.payload} at {device.address}" for device in path)
        message = f"PCIe payload sizes in bytes are {listed}, where all could use {best or 'one'}."
        remedy = "Set the maximum payload size in the firmware, or boot with pci=pcie_bus_safe."
        yield warning("payload.small", message, remedy)
    else:
        yield info("payload.best", f"PCIe payloads are {sizes[0]} bytes all the way.")


@for_each_gpu
def _iommu(gpu: GpuFacts, facts: Facts) -> Findings:
    mode = device.iommu if (device := facts.device(gpu.address)) else None
    if mode is None:
        yield unknown("iommu", "IOMMU mode", facts.unread.get("iommu") or facts.unread.get("pci"))
    elif mode == "off":
        yield info("iommu.off", "No IOMMU stands between the GPU and memory.")
    elif mode == "identity":
        yield info("iommu.passthrough", "The IOMMU is in passthrough mode.")
    elif mode.startswith("DMA") and len(facts.gpus) > 1 and coherency.uses_pcie(gpu, facts):
        message = f"The IOMMU translates ({mode}), which can break PCIe peer-to-peer copies."
        yield warning("iommu.translates", message, "On bare metal, boot with iommu.passthrough=1.")
    else:
        yield info("iommu.translates", f"The IOMMU translates ({mode}).")


@for_each_gpu
def _affinity(gpu: GpuFacts, facts: Facts) -> Findings:
    with_cpus = sum(bool(node.has_cpus) for node in facts.nodes)
    if with_cpus == 1 and len(facts.nodes) == facts.node_count:
        yield info("affinity.one_node", "All CPUs are in one NUMA node, so none is far.")
    elif gpu.near_node in (None, NO_NODE):
        reason = "the firmware names none" if gpu.near_node else facts.unread.get("pci")
        yield unknown("affinity", "The nearest NUMA node", reason, "nvidia-smi topo -m")
    else:
        cpus = f" (CPUs {gpu.near_cpus})" if gpu.near_cpus else ""
        remedy = f"Run its work under numactl --cpunodebind={gpu.near_node}."
        yield info("affinity.node", f"The nearest node is {gpu.near_node}{cpus}.", remedy)


CHECKS = (_kernel_log, _link, _bridges, _iommu, _affinity)
