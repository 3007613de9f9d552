"""Learning from NVML that a GPU can no longer be relied on."""

from overspill._base.errors import UnsupportedError
from overspill.diagnostics.host.checks.faults import fatal_meaning
from overspill.machine.facts import Gpu

_WAIT_MS = 5000


def trouble_of(gpu: Gpu | None) -> str | None:
    """What is left to see of an earlier fault."""
    if gpu is None:
        return None
    if gpu.repair_failed:
        return "its memory is beyond repair"
    if (gpu.recovery_action or "none").lower() != "none":
        return f"the driver asks for a recovery action ({gpu.recovery_action})"
    return gpu.trouble


def wait_for_fatal(uuid: str) -> str:
    """Return what happened. Xids that a program can cause do not count."""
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
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                return f"NVML says {str(error)!r}"
        else:
            if meaning := fatal_meaning(code):
                return f"Xid {code}, {meaning}"
