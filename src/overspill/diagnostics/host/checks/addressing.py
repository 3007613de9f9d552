"""How each GPU reaches the CPU's memory, and whether Overspill can page."""

from collections.abc import Iterator

from overspill.diagnostics.host.checks.finding import (
    Check,
    Finding,
    Findings,
    for_each_gpu,
    unknown,
    why,
)
from overspill.machine import wiring
from overspill.machine.facts import Facts, Gpu, release_of

_FIRST_WITH_HMM = _FIRST_TO_PAGE = (535,)
_FIRST_FOR_RUN = (555,)
_BEFORE_TURING = ("Kepler", "Maxwell", "Pascal", "Volta")
_NO_LIBRARY = "Shared Library Not Found"


def _driver(facts: Facts) -> Findings:
    problem = facts.unread.get("gpus")
    drivers = {device.driver for gpu in facts.gpus if (device := facts.device(gpu.address))}
    if not facts.gpus and facts.pci and problem:
        yield Finding(
            "gpu.none", "info", "There is no NVIDIA GPU. Overspill pages from RAM to disk."
        )
        return
    if not facts.gpus:
        yield unknown("gpu", "The GPUs and their health", problem, "nvidia-smi -q")
    if drivers == {"vfio-pci"}:  # they are all for virtual machines
        return
    if facts.gpus and problem and problem.startswith(("NVML did not", "NVML failed")):
        remedy = (
            "Install the NVIDIA driver, or start the container with its GPUs."
            if _NO_LIBRARY in problem
            else "Load the driver. If it was just upgraded, reboot."
        )
        yield Finding("driver.unusable", "error", f"There is an NVIDIA GPU, but {problem}.", remedy)
    elif facts.cuda_failure:
        remedy = "After a driver upgrade, reboot. Else look for an Xid, and check /dev/nvidia-uvm."
        yield Finding("cuda.fails", "error", f"CUDA does not start: {facts.cuda_failure}.", remedy)


@for_each_gpu
def _mode(gpu: Gpu, facts: Facts) -> Findings:
    if gpu.trouble:
        remedy = "Look for an Xid in the kernel log, then reset the GPU or reboot."
        yield Finding("gpu.lost", "error", f"It is not working: {gpu.trouble}.", remedy)
    if wiring.is_integrated(gpu):
        message = "It is integrated, and shares the CPU's memory. It reports no size of its own."
        yield Finding("gpu.integrated", "info", message)
    if gpu.has_mig:
        count = f", with {len(gpu.mig_uuids)} instances" if gpu.mig_uuids else ""
        yield Finding("gpu.mig", "info", f"MIG is on{count}. Select an instance by its own UUID.")
    if gpu.addressing is None:
        reason = why(facts, gpu, "addressing")
        yield unknown("addressing", "Addressing mode", reason, "nvidia-smi -q, from driver 535 on")
    elif gpu.addressing == "ats":
        message = "ATS: kernels reach all of a process's memory through the CPU's page tables."
        yield Finding("addressing.ats", "info", message)
    elif wiring.is_coherent(gpu, facts) or "GB10" in (gpu.name or ""):
        lacks = (facts.kernel_options or {}).get("CONFIG_ARM_SMMU_V3_SVA") is False
        cause = " The kernel lacks CONFIG_ARM_SMMU_V3_SVA." if lacks else ""
        yield Finding(
            "addressing.no_ats",
            "error" if lacks else "warning",
            f"It is built for ATS, but reports {gpu.addressing.upper()}.{cause}",
            "Use the open kernel modules, and a kernel with CONFIG_ARM_SMMU_V3_SVA.",
        )
    elif gpu.addressing == "hmm":
        message = "HMM: kernels reach all of a process's memory, by page faults."
        yield Finding("addressing.hmm", "info", message)


@for_each_gpu
def _hmm(gpu: Gpu, facts: Facts) -> Findings:
    if (
        gpu.addressing in ("ats", "hmm")
        or wiring.is_coherent(gpu, facts)
        or wiring.is_integrated(gpu)
    ):
        return
    needs = list(_hmm_needs(gpu, facts))
    if unmet := [need for need, met in needs if met is False]:
        message = (
            f"HMM is not available, for want of {', '.join(unmet)}. Overspill does not need it."
        )
        yield Finding(
            "hmm.unavailable",
            "info",
            message,
            "Provide that if kernels must read memory from malloc.",
        )
    elif unread := [need for need, met in needs if met is None]:
        yield unknown("hmm", "What HMM needs", f"could not check for {', '.join(unread)}")
    elif gpu.addressing == "none":
        message = "HMM is off, though all that it needs is there. Overspill does not need it."
        yield Finding(
            "hmm.off", "info", message, "Look for nvidia-uvm's messages in the kernel log."
        )


def _hmm_needs(gpu: Gpu, facts: Facts) -> Iterator[tuple[str, bool | None]]:
    def negated(value: bool | None) -> bool | None:
        return None if value is None else not value

    driver, kernel = release_of(facts.driver), release_of(facts.kernel)
    yield "driver 535", driver >= _FIRST_WITH_HMM if driver else None
    yield "the open kernel modules", facts.has_open_modules
    yield "Turing or newer", gpu.architecture not in _BEFORE_TURING if gpu.architecture else None
    is_recent = kernel and (kernel >= (6, 2, 11) or (6, 1, 24) <= kernel < (6, 2))
    yield "a recent Linux (6.1.24, 6.2.11, 6.3, or a backport)", bool(is_recent) if kernel else None
    for option in ("CONFIG_HMM_MIRROR", "CONFIG_DEVICE_PRIVATE"):
        yield option, (facts.kernel_options or {}).get(option)
    yield "the module nvidia-uvm", facts.has_uvm
    yield "uvm_disable_hmm=0", negated(facts.hmm_is_disabled)
    yield "confidential computing off", negated(facts.is_confidential)


def _mixed(facts: Facts) -> Findings:
    if wiring.is_mixed(facts):
        service = " DGX Station's service orders them for logins." * bool(facts.has_station_service)
        yield Finding(
            "coherency.mixed",
            "warning",
            "Coherent and other GPUs are mixed. Before driver 610 a process must not see both "
            f"kinds, and an index does not say which is which.{service}",
            "Choose by UUID with overspill select, and give no container --gpus all.",
        )


def _profiles(facts: Facts) -> Findings:
    if facts.profile_choices == []:
        yield Finding("profile.none", "info", "No rule in the application profile selects a GPU.")
    for choice in facts.profile_choices or ():
        kind = "ATS" if choice.prefers_ats else "non-ATS"
        yield Finding(
            "profile.rule", "info", f"A process gets the {kind} GPU if {choice.programs}."
        )


@for_each_gpu
def _paging(gpu: Gpu, facts: Facts) -> Findings:
    release = release_of(facts.driver)
    old = " overspill run needs driver 555." if release and release < _FIRST_FOR_RUN else ""
    if wiring.is_integrated(gpu):
        message = "Overspill has nothing to page to from an integrated GPU."
        yield Finding("paging.not_needed", "info", message)
    elif gpu.can_page:
        yield Finding("paging.works", "info", f"Overspill can page: a host page was mapped.{old}")
    elif gpu.can_page is False:
        remedy = "Use driver 535 or newer. In Docker, use 580 or newer, or --cap-add SYS_NICE."
        yield Finding(
            "paging.fails", "error", f"Overspill cannot page: {gpu.paging_problem}.", remedy
        )
    elif release and release < _FIRST_TO_PAGE:
        message = f"Overspill cannot page with driver {facts.driver}."
        yield Finding("paging.old_driver", "warning", message, "Use driver 555 or newer.")
    elif release:
        untried = facts.unread.get("can_page", "saved output cannot show more")
        message = (
            f"Driver {facts.driver} lets Overspill page, but it was not tried: {untried}.{old}"
        )
        yield Finding("paging.untried", "info", message)
    else:
        yield unknown("paging", "Whether Overspill can page", why(facts, gpu, ""), "nvidia-smi -q")


CHECKS: tuple[Check, ...] = (_driver, _paging, _mode, _hmm, _mixed, _profiles)
