"""A GPU's memory errors, and what slows its clocks."""

from overspill._base.sizes import counted
from overspill.diagnostics.host.checks.finding import (
    Check,
    Finding,
    Findings,
    for_each_gpu,
    unknown,
    why,
)
from overspill.machine.facts import Facts, Gpu, Slowdown

RESET = "Stop its work, then reset it (nvidia-smi --gpu-reset) or reboot."
_COOL = "Check the fans, the airflow and the inlet temperature."
_POWER = "Check the power supplies and cables, and the BMC's log."
_SLOWDOWNS: dict[Slowdown, Finding] = {
    "power_brake": Finding(
        "throttle.power_brake", "error", "The system's power brake is slowing it hard.", _POWER
    ),
    "hardware_heat": Finding(
        "throttle.thermal", "error", "It is so hot that the hardware slows it hard.", _COOL
    ),
    "heat": Finding("throttle.thermal", "warning", "It is lowering its clocks for heat.", _COOL),
    "hardware": Finding(
        "throttle.hardware", "warning", "The hardware slows it, and names no cause.", _POWER
    ),
    "power_cap": Finding("throttle.power_cap", "info", "It is at its power limit, as under load."),
}


@for_each_gpu
def _ecc(gpu: Gpu, facts: Facts) -> Findings:
    if gpu.uncorrected_errors:
        errors = counted(gpu.uncorrected_errors, "uncorrectable ECC error")
        remedy = f"{RESET} Results since then may be wrong."
        yield Finding("ecc.uncorrected", "error", f"{errors} since the driver loaded.", remedy)
    elif gpu.has_ecc is False:
        yield Finding("ecc.off", "info", "ECC is off or absent, so memory errors are not counted.")
    elif gpu.uncorrected_errors is None:
        yield unknown("ecc", "ECC errors", why(facts, gpu, "uncorrected_errors"), "nvidia-smi -q")
    else:
        yield Finding("ecc.clean", "info", "No uncorrectable ECC error since the driver loaded.")


@for_each_gpu
def _repairs(gpu: Gpu, facts: Facts) -> Findings:
    rows = ""
    if gpu.remapped_rows:
        rows = f"{counted(gpu.remapped_rows, 'row')} remapped for uncorrectable errors. "
    if gpu.repair_failed:
        remedy = "Take it out of service, and have it replaced."
        yield Finding("remap.failed", "error", f"{rows}Its memory is beyond repair.", remedy)
    elif gpu.repair_is_pending:
        message = f"{rows}A remap or repair is pending, and needs a GPU reset."
        yield Finding("remap.pending", "error", message, RESET)
    elif gpu.repair_is_pending is False and gpu.repair_failed is False:
        yield Finding("remap.settled", "info", f"{rows}No remap or page retirement is pending.")
    elif gpu.has_ecc is not False:
        yield unknown(
            "remap", "Row remapping", why(facts, gpu, "repair_is_pending"), "nvidia-smi -q"
        )
    if (gpu.recovery_action or "none").lower() != "none":
        yield Finding(
            "gpu.recovery", "error", f"The driver asks for: {gpu.recovery_action}.", RESET
        )


@for_each_gpu
def _throttling(gpu: Gpu, facts: Facts) -> Findings:
    if gpu.slowdowns is None:
        yield unknown("throttle", "Throttling", why(facts, gpu, "slowdowns"), "nvidia-smi -q")
        return
    active = set(gpu.slowdowns)
    if active & {"power_brake", "hardware_heat"}:  # these are its causes
        active.discard("hardware")
    yield from (finding for slowdown, finding in _SLOWDOWNS.items() if slowdown in active)
    if not active:
        yield Finding("throttle.none", "info", "Neither heat nor power lowers the clocks.")


CHECKS: tuple[Check, ...] = (_ecc, _repairs, _throttling)
