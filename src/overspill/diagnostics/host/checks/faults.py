"""Xid events and IOMMU faults, and whose they are."""

from overspill._base.sizes import counted
from overspill.diagnostics.host.checks.finding import Check, Finding, Findings, Severity, unknown
from overspill.diagnostics.host.checks.health import RESET
from overspill.machine import wiring
from overspill.machine.facts import Facts, Fault

_PROGRAM = "Most often a program's fault: run it under compute-sanitizer."
_REPLACE = f"{RESET} If it comes again, have the GPU replaced."
_PEER_TO_PEER = (
    "PCIe peer-to-peer copies cause these when the IOMMU translates. On bare metal, boot with "
    "iommu.passthrough=1, and turn ACS off on the GPU's path."
)
_NEEDS_THE_IOMMU = "Run the program under compute-sanitizer. Leave the SMMU on: ATS uses it."
_RESEAT = "Reboot. Check its power, cooling and seating."
_DEAD = {"lost": "It fell off the bus", "no_start": "The driver could not start it"}
_WATCH = "Watch whether it comes again."
_XIDS: dict[int, tuple[Severity, str, str]] = {
    13: ("warning", "a kernel raised an exception", _PROGRAM),
    31: ("warning", "a kernel used a bad address (MMU fault)", _PROGRAM),
    43: ("warning", "a program's work was stopped after its fault", _PROGRAM),
    45: ("info", "work was cleaned up after a program ended, or after another error", ""),
    48: ("error", "a double-bit ECC error", _REPLACE),
    62: ("error", "an internal controller halted", RESET),
    63: ("warning", "a row remap or page retirement was recorded", RESET),
    64: ("error", "a row remap or page retirement failed", _REPLACE),
    74: ("error", "an NVLink error", _REPLACE),
    79: ("error", "the GPU fell off the bus", _RESEAT),
    92: ("warning", "many single-bit ECC errors", _WATCH),
    94: ("warning", "a contained memory error", "Restart the program that it hit."),
    95: ("error", "an uncontained memory error", _REPLACE),
    119: ("error", "the GPU's firmware (GSP) timed out", f"{RESET} Then update the driver."),
    120: ("error", "the GPU's firmware (GSP) failed", f"{RESET} Then update the driver."),
    121: ("warning", "an error on the C2C link", _WATCH),
    140: ("error", "an unrecoverable ECC error", _REPLACE),
    154: ("error", "the driver asks for a recovery action", "Do what nvidia-smi -q names."),
    171: ("error", "an uncorrectable error in DRAM", _REPLACE),
    172: ("error", "an uncorrectable error in SRAM", _REPLACE),
}
_OTHER_XID: tuple[Severity, str, str] = (
    "warning",
    "the driver reported an error",
    "Look the number up in NVIDIA's Xid catalog.",
)


def fatal_meaning(xid: int) -> str | None:
    """None unless the GPU is unfit for work after it."""
    severity, meaning, _ = _XIDS.get(xid, _OTHER_XID)
    return meaning if severity == "error" else None


def _log(facts: Facts) -> Findings:
    if facts.faults is None:
        yield unknown("log", "Xid events and IOMMU faults", facts.unread.get("faults"), "dmesg")
    elif not facts.faults:
        yield Finding("log.clean", "info", "The kernel log shows no Xid event and no IOMMU fault.")
    for fault in facts.faults or ():
        if fault.kind in _DEAD:
            message = f"GPU {fault.address}: {_DEAD[fault.kind]} ({counted(fault.count, 'event')})."
            yield Finding(f"log.{fault.kind}", "error", message, _RESEAT)
        else:
            yield _xid(fault) if fault.kind == "xid" else _iommu(fault, facts)


def _xid(fault: Fault) -> Finding:
    severity, meaning, remedy = _XIDS.get(fault.code or 0, _OTHER_XID)
    message = f"GPU {fault.address}: Xid {fault.code}, {meaning} ({counted(fault.count, 'event')})."
    return Finding(f"xid.{fault.code}", severity, message, remedy)


def _iommu(fault: Fault, facts: Facts) -> Finding:
    faults = f"The log shows {counted(fault.count, 'IOMMU fault')}"
    device = facts.device(fault.address)
    driver = fault.driver or (device and device.driver)
    gpus = {gpu.address for gpu in facts.gpus} | {
        other.address for other in facts.faults or () if other.kind != "iommu"
    }
    if fault.address is None:
        message = f"{faults} whose device it does not name."
        return Finding(
            "iommu.fault", "warning", message, "Match the event's stream ID to a device."
        )
    coherent = wiring.any_coherent(facts)
    may_use_ats = coherent or (coherent is None and facts.processor == "aarch64")
    if fault.address in gpus or driver == "nvidia":
        return Finding(
            "iommu.gpu_fault",
            "error",
            f"{faults} from NVIDIA GPU {fault.address}.",
            _NEEDS_THE_IOMMU if may_use_ats else _PEER_TO_PEER,
        )
    known = f"whose driver is {driver}" if driver else "which nothing here shows to be a GPU"
    return Finding(
        "iommu.other_fault",
        "warning",
        f"{faults} from device {fault.address}, {known}.",
        f"See what it is with lspci -ks {fault.address}.",
    )


CHECKS: tuple[Check, ...] = (_log,)
