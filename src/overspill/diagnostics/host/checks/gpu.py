"""These checks cover the driver and each GPU: paging, addressing, memory errors and throttling."""

from overspill._base.sizes import counted
from overspill.diagnostics.host.checks import (
    Findings,
    error,
    for_each_gpu,
    info,
    unknown,
    warning,
    why_unread,
)
from overspill.machine import coherency
from overspill.machine.facts import Facts, GpuFacts, parse_version
from overspill.machine.live.xids import RESET

_QUERY = "nvidia-smi -q"
_FIRST_WITH_HMM = _FIRST_TO_PAGE = (535,)
_FIRST_FOR_RUN = (555,)
_BEFORE_TURING = ("Kepler", "Maxwell", "Pascal", "Volta")
_COOL = "Check the fans, the airflow and the inlet temperature."
_POWER = "Check the power supplies and cables, and the BMC's log."
_SLOWDOWNS = {
    "power_brake": error("throttle.power_brake", "The system's power brake slows it hard.", _POWER),
    "hardware_heat": error("throttle.thermal", "It is so hot that hardware slows it hard.", _COOL),
    "heat": warning("throttle.thermal", "It is lowering its clocks for heat.", _COOL),
    "hardware": warning("throttle.hardware", "The hardware slows it, and names no cause.", _POWER),
    "power_cap": info("throttle.power_cap", "It is at its power limit, as under load."),
}


def _driver(facts: Facts) -> Findings:
    problem = facts.unread.get("gpus", "")
    drivers = {device.driver for gpu in facts.gpus if (device := facts.device(gpu.address))}
    if not facts.gpus and facts.pci and problem:
        yield info("gpu.none", "There is no NVIDIA GPU. Overspill pages from RAM to disk.")
        return
    if not facts.gpus:
        yield unknown("gpu", "The GPUs and their health", problem, _QUERY)
    if drivers == {"vfio-pci"}:  # All of them are reserved for virtual machines.
        return
    if facts.gpus and problem.startswith(("NVML did not", "NVML failed")):
        remedy = "Load the driver. If it was just upgraded, reboot."
        if "Shared Library Not Found" in problem:
            remedy = "Install the NVIDIA driver, or start the container with its GPUs."
        yield error("driver.unusable", f"There is an NVIDIA GPU, but {problem}.", remedy)
    elif facts.cuda_failure:
        remedy = "After a driver upgrade, reboot. Else look for an Xid, and check /dev/nvidia-uvm."
        yield error("cuda.fails", f"CUDA does not start: {facts.cuda_failure}.", remedy)


@for_each_gpu
def _paging(gpu: GpuFacts, facts: Facts) -> Findings:
    old = " overspill run needs driver 555." if facts.driver_predates(_FIRST_FOR_RUN) else ""
    if coherency.is_integrated(gpu):
        yield info("paging.not_needed", "Overspill has nothing to page to from an integrated GPU.")
    elif gpu.can_page:
        yield info("paging.works", f"Overspill can page: a host page was mapped.{old}")
    elif gpu.can_page is False:
        remedy = "Use driver 535 or newer. In Docker, use 580 or newer, or --cap-add SYS_NICE."
        yield error("paging.fails", f"Overspill cannot page: {gpu.paging_problem}.", remedy)
    elif facts.driver_predates(_FIRST_TO_PAGE):
        message = f"Overspill cannot page with driver {facts.driver}."
        yield warning("paging.old_driver", message, "Use driver 555 or newer.")
    elif parse_version(facts.driver):
        reason = facts.unread.get("can_page", "saved output cannot show more")
        message = f"Driver {facts.driver} lets Overspill page, but it was not tried: {reason}.{old}"
        yield info("paging.untried", message)
    else:
        yield unknown("paging", "Whether Overspill can page", why_unread(facts, gpu, "gpu"), _QUERY)


@for_each_gpu
def _addressing(gpu: GpuFacts, facts: Facts) -> Findings:
    if gpu.trouble:
        remedy = "Look for an Xid in the kernel log, then reset the GPU or reboot."
        yield error("gpu.lost", f"It is not working: {gpu.trouble}.", remedy)
    if coherency.is_integrated(gpu):
        message = "It is integrated, and shares the CPU's memory. It reports no size of its own."
        yield info("gpu.integrated", message)
    if gpu.has_mig:
        count = f", with {len(gpu.mig_uuids)} instances" if gpu.mig_uuids else ""
        yield info("gpu.mig", f"MIG is on{count}. Select an instance by its own UUID.")
    if gpu.addressing is None:
        reason = why_unread(facts, gpu, "addressing")
        yield unknown("addressing", "Addressing mode", reason, f"{_QUERY}, from driver 535 on")
    elif gpu.addressing == "ats":
        message = "ATS: kernels reach all of a process's memory through the CPU's page tables."
        yield info("addressing.ats", message)
    elif coherency.is_coherent(gpu, facts) or "GB10" in (gpu.name or ""):
        message = f"It is built for ATS, but reports {gpu.addressing.upper()}."
        remedy = "Use the open kernel modules, and a kernel with CONFIG_ARM_SMMU_V3_SVA."
        if (facts.kernel_options or {}).get("CONFIG_ARM_SMMU_V3_SVA") is False:
            message += " The kernel lacks CONFIG_ARM_SMMU_V3_SVA."
            yield error("addressing.no_ats", message, remedy)
        else:
            yield warning("addressing.no_ats", message, remedy)
    elif gpu.addressing == "hmm":
        yield info(
            "addressing.hmm", "HMM: kernels reach all of a process's memory, by page faults."
        )


@for_each_gpu
def _hmm(gpu: GpuFacts, facts: Facts) -> Findings:
    if gpu.addressing in ("ats", "hmm") or not coherency.uses_pcie(gpu, facts):
        return
    driver, kernel = parse_version(facts.driver), parse_version(facts.kernel)
    is_recent = kernel and (kernel >= (6, 2, 11) or (6, 1, 24) <= kernel < (6, 2))
    options, negated = facts.kernel_options or {}, {True: False, False: True, None: None}
    requirements = {  # None means that it is not known.
        "driver 535": driver and driver >= _FIRST_WITH_HMM,
        "the open kernel modules": facts.has_open_modules,
        "Turing or newer": gpu.architecture not in _BEFORE_TURING if gpu.architecture else None,
        "a recent Linux (6.1.24, 6.2.11, 6.3, or a backport)": is_recent,
        **{name: options.get(name) for name in ("CONFIG_HMM_MIRROR", "CONFIG_DEVICE_PRIVATE")},
        "the module nvidia-uvm": facts.has_uvm,
        "uvm_disable_hmm=0": negated[facts.hmm_is_disabled],
        "confidential computing off": negated[facts.is_confidential],
    }
    if unmet := ", ".join(name for name, is_met in requirements.items() if is_met is False):
        message = f"HMM is not available: it needs {unmet}. Overspill does not need it."
        yield info("hmm.unavailable", message, "Provide that if kernels must read malloc memory.")
    elif unread := ", ".join(name for name, is_met in requirements.items() if is_met is None):
        yield unknown("hmm", "What HMM needs", f"could not check for {unread}")
    elif gpu.addressing == "none":
        message = "HMM is off, though all that it needs is there. Overspill does not need it."
        yield info("hmm.off", message, "Look for nvidia-uvm's messages in the kernel log.")


def _selection(facts: Facts) -> Findings:
    if coherency.is_mixed(facts):
        service = " DGX Station's service orders them for logins." * bool(facts.has_station_service)
        yield warning(
            "coherency.mixed",
            "Coherent and other GPUs are mixed. Before driver 610 a process must not see both "
            f"kinds, and an index does not say which is which.{service}",
            "Choose by UUID with overspill select, and give no container --gpus all.",
        )
    if facts.profile_choices == []:
        yield info("profile.none", "No rule in the application profile selects a GPU.")
    for choice in facts.profile_choices or ():
        kind = "ATS" if choice.prefers_ats else "non-ATS"
        yield info("profile.rule", f"A process gets the {kind} GPU if {choice.programs}.")


@for_each_gpu
def _ecc(gpu: GpuFacts, facts: Facts) -> Findings:
    if gpu.uncorrected_errors:
        errors = counted(gpu.uncorrected_errors, "uncorrectable ECC error")
        remedy = f"{RESET} Results since then may be wrong."
        yield error("ecc.uncorrected", f"{errors} since the driver loaded.", remedy)
    elif gpu.has_ecc is False:
        yield info("ecc.off", "ECC is off or absent, so memory errors are not counted.")
    elif gpu.uncorrected_errors is None:
        yield unknown("ecc", "ECC errors", why_unread(facts, gpu, "uncorrected_errors"), _QUERY)
    else:
        yield info("ecc.clean", "No uncorrectable ECC error since the driver loaded.")


@for_each_gpu
def _repairs(gpu: GpuFacts, facts: Facts) -> Findings:
    count = gpu.remapped_rows
    rows = f"{counted(count, 'row')} remapped for uncorrectable errors. " if count else ""
    if gpu.repair_failed:
        remedy = "Take it out of service, and have it replaced."
        yield error("remap.failed", f"{rows}Its memory is beyond repair.", remedy)
    elif gpu.repair_is_pending:
        message = f"{rows}A remap or repair is pending, and needs a GPU reset."
        yield error("remap.pending", message, RESET)
    elif gpu.repair_is_pending is False and gpu.repair_failed is False:
        yield info("remap.settled", f"{rows}No remap or page retirement is pending.")
    elif gpu.has_ecc is not False:
        yield unknown("remap", "Row remapping", why_unread(facts, gpu, "repair_is_pending"), _QUERY)
    if gpu.needs_recovery:
        yield error("gpu.recovery", f"The driver asks for: {gpu.recovery_action}.", RESET)


@for_each_gpu
def _throttling(gpu: GpuFacts, facts: Facts) -> Findings:
    active = set(gpu.slowdowns or ())
    if active & {"power_brake", "hardware_heat"}:  # Either one explains a hardware slowdown.
        active.discard("hardware")
    yield from (finding for slowdown, finding in _SLOWDOWNS.items() if slowdown in active)
    if gpu.slowdowns is None:
        yield unknown("throttle", "Throttling", why_unread(facts, gpu, "slowdowns"), _QUERY)
    elif not active:
        yield info("throttle.none", "Neither heat nor power lowers the clocks.")


SETUP_CHECKS = (_driver, _paging, _addressing, _hmm, _selection)
HEALTH_CHECKS = (_ecc, _repairs, _throttling)
