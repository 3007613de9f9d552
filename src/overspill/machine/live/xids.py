"""This module knows what each Xid means, and learns from NVML when a GPU becomes unhealthy."""

from typing import Literal

from overspill._base.errors import UnsupportedError
from overspill.machine.facts import GpuFacts

Severity = Literal["error", "warning", "info"]

RESET = "Stop its work, then reset it (nvidia-smi --gpu-reset) or reboot."
RESEAT = "Reboot. Check its power, cooling and seating."
_DEBUG = "Most often a program's fault: run it under compute-sanitizer."
_REPLACE = f"{RESET} If it comes again, have the GPU replaced."
_WATCH = "Watch whether it comes again."
_LOOK_UP = "Look the number up in NVIDIA's Xid catalog."
# Each Xid has a severity, a meaning and a remedy. After an error, the GPU is unfit for work.
XIDS: dict[int | None, tuple[Severity, str, str]] = {
    13: ("warning", "a kernel raised an exception", _DEBUG),
    31: ("warning", "a kernel used a bad address (MMU fault)", _DEBUG),
    43: ("warning", "a program's work was stopped after its fault", _DEBUG),
    45: ("info", "work was cleaned up after a program ended, or after another error", ""),
    48: ("error", "a double-bit ECC error", _REPLACE),
    62: ("error", "an internal controller halted", RESET),
    63: ("warning", "a row remap or page retirement was recorded", RESET),
    64: ("error", "a row remap or page retirement failed", _REPLACE),
    74: ("error", "an NVLink error", _REPLACE),
    79: ("error", "the GPU fell off the bus", RESEAT),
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
    None: ("warning", "the driver reported an error", _LOOK_UP),
}
_WAIT_MS = 5000


def unhealthy_reason(gpu: GpuFacts | None) -> str | None:
    """Return why an earlier fault has left the GPU unhealthy, or None."""
    if gpu and gpu.repair_failed:
        return "its memory is beyond repair"
    if gpu and gpu.needs_recovery:
        return f"the driver asks for a recovery action ({gpu.recovery_action})"
    return gpu.trouble if gpu else None


def wait_for_fatal(uuid: str) -> str:
    """Block until the GPU fails, and return the cause. Xids that programs cause do not count."""
    import pynvml

    try:
        pynvml.nvmlInit()
        events, gpu = pynvml.nvmlEventSetCreate(), pynvml.nvmlDeviceGetHandleByUUID(uuid)
        pynvml.nvmlDeviceRegisterEvents(gpu, pynvml.nvmlEventTypeXidCriticalError, events)
    except pynvml.NVMLError as error:
        raise UnsupportedError(f"NVML does not report the Xids of {uuid}: {error}.") from None
    while True:
        try:
            code = pynvml.nvmlEventSetWait_v2(events, _WAIT_MS).eventData
            severity, meaning, _ = XIDS.get(code, XIDS[None])
            if severity == "error":
                return f"Xid {code}, {meaning}"
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                return f"NVML says {str(error)!r}"
