"""The host's memory settings and limits, and its other devices."""

from overspill._base.sizes import GIB, counted, format_size
from overspill.diagnostics.host.checks.finding import Check, Finding, Findings, unknown
from overspill.machine.facts import Facts

_EAGER_SWAPPINESS = 60  # above Linux's default


def _huge_pages(facts: Facts) -> Findings:
    if facts.huge_page_bytes is None:
        reason = facts.unread.get("huge_page_bytes")
        yield unknown("huge_pages", "Huge pages", reason, "/proc/meminfo")
        return
    message = f"The default huge page is {format_size(facts.huge_page_bytes)}."
    if facts.transparent_huge_pages:
        message += f" Transparent huge pages: {facts.transparent_huge_pages}."
    if facts.reserved_huge_pages:
        pool = format_size(facts.reserved_huge_pages * facts.huge_page_bytes)
        message += f" {pool} is reserved for them, which neither malloc nor Overspill can use."
        remedy = "Unless a program maps that pool, set vm.nr_hugepages=0."
        yield Finding("huge_pages.reserved", "info", message, remedy)
    else:
        yield Finding("huge_pages.size", "info", message)


def _swap(facts: Facts) -> Findings:
    if facts.swap_bytes == 0:
        yield Finding("swap.none", "info", "There is no swap, so swappiness does not matter.")
    elif facts.swappiness is None:
        yield unknown("swap", "Swappiness", facts.unread.get("swappiness"))
    elif facts.swappiness > _EAGER_SWAPPINESS:
        message = f"Swappiness is {facts.swappiness}, so pinning RAM soon swaps programs out."
        yield Finding("swap.eager", "warning", message, "Lower vm.swappiness, unless swap is zram.")
    else:
        message = f"Swappiness is {facts.swappiness}. Pinned memory is never swapped."
        yield Finding("swap.swappiness", "info", message)


def _memlock(facts: Facts) -> Findings:
    limit = facts.memlock_bytes
    if limit is None:
        yield unknown("memlock", "The memlock limit", None)
    elif limit < 0:
        yield Finding("memlock.unlimited", "info", "Locked memory has no limit.")
    else:
        matters = limit < GIB and bool(facts.rdma_ports or _vfio_groups(facts))
        yield Finding(
            "memlock.limited",
            "warning" if matters else "info",
            f"Locked memory is limited to {format_size(limit)}. That binds RDMA and VFIO, and not "
            "what CUDA pins.",
            "For those, use ulimit -l unlimited, or Docker's --ulimit memlock=-1." * matters,
        )


def _container(facts: Facts) -> Findings:
    limit = facts.container_bytes
    if limit is None:
        yield unknown("container", "The container's limit", facts.unread.get("container_bytes"))
    elif limit < 0:
        yield Finding("container.unlimited", "info", "No control group limits this process's RAM.")
    else:
        is_tight = limit < max((gpu.memory_bytes or 0 for gpu in facts.gpus), default=0)
        yield Finding(
            "container.limited",
            "warning" if is_tight else "info",
            f"A control group limits RAM to {format_size(limit)}, and what spills must fit in it."
            + " That is less than one GPU holds." * is_tight,
            "Raise the container's memory limit to spill more.",
        )


def _vfio_groups(facts: Facts) -> list[str]:
    return [name for name in facts.vfio_is_usable or () if name != "vfio"]


def _vfio(facts: Facts) -> Findings:
    usable = facts.vfio_is_usable
    if usable is None:
        yield unknown("vfio", "Access to /dev/vfio", facts.unread.get("vfio_is_usable"))
    elif not (groups := _vfio_groups(facts)):
        yield Finding("vfio.unused", "info", "No device is bound to VFIO.")
    elif closed := [f"/dev/vfio/{name}" for name in usable if not usable[name]]:
        yield Finding(
            "vfio.denied",
            "warning",
            f"This user cannot open {', '.join(closed)}, which passing a device through needs.",
            "Give the virtual machine's user those files with a udev rule, not with chmod 666.",
        )
    else:
        yield Finding(
            "vfio.usable", "info", f"This user can open {counted(len(groups), 'VFIO group')}."
        )


def _rdma(facts: Facts) -> Findings:
    if facts.rdma_ports is None:
        yield unknown("rdma", "RDMA devices", facts.unread.get("rdma_ports"))
    elif facts.rdma_ports:
        ports = ", ".join(f"{port} ({state})" for port, state in facts.rdma_ports.items())
        yield Finding("rdma.ports", "info", f"RDMA ports: {ports}.")
    else:
        yield Finding("rdma.none", "info", "There is no RDMA device.")


def _amd(facts: Facts) -> Findings:
    if not facts.amd_gpus:
        return
    gpus = ", ".join(
        gpu.address + (f" ({format_size(gpu.memory_bytes)})" if gpu.memory_bytes else "")
        for gpu in facts.amd_gpus
    )
    yield Finding("amd.gpus", "info", f"AMD GPUs, on which Overspill does not page: {gpus}.")
    if not facts.kfd_is_usable:
        yield Finding(
            "amd.no_kfd",
            "warning",
            "/dev/kfd is missing or closed to this user, so ROCm cannot run.",
            "Load amdgpu, which contains KFD. Join the group render, or pass /dev/kfd in.",
        )
    if facts.kfd_shares_memory is None:
        yield unknown("amd", "AMD's shared virtual memory", facts.unread.get("kfd_shares_memory"))
    elif not facts.kfd_shares_memory:
        yield Finding("amd.no_svm", "info", "KFD offers no shared virtual memory, so no XNACK.")
    else:
        is_asked = facts.xnack == "1"
        yield Finding(
            "amd.xnack",
            "info",
            f"KFD offers shared virtual memory, and HSA_XNACK is {'1' if is_asked else 'not 1'}.",
            "Pages migrate on faults with HSA_XNACK=1, where rocminfo then shows xnack+.",
        )


CHECKS: tuple[Check, ...] = (_huge_pages, _swap, _memlock, _container, _vfio, _rdma, _amd)
