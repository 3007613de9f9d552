"""These checks cover the host's memory settings and limits, and its other devices."""

from overspill._base.sizes import GIB, counted, format_size
from overspill.diagnostics.host.checks import Findings, info, unknown, warning
from overspill.machine.facts import Facts

_DEFAULT_SWAPPINESS = 60


def _huge_pages(facts: Facts) -> Findings:
    if (size := facts.huge_page_bytes) is None:
        yield unknown(
            "huge_pages", "Huge pages", facts.unread.get("huge_page_bytes"), "/proc/meminfo"
        )
        return
    message = f"The default huge page is {format_size(size)}."
    if facts.transparent_huge_pages:
        message += f" Transparent huge pages: {facts.transparent_huge_pages}."
    if facts.reserved_huge_pages:
        pool = format_size(facts.reserved_huge_pages * size)
        message += f" {pool} is reserved for them, which neither malloc nor Overspill can use."
        remedy = "Unless a program maps that pool, set vm.nr_hugepages=0."
        yield info("huge_pages.reserved", message, remedy)
    else:
        yield info("huge_pages.size", message)


def _swap(facts: Facts) -> Findings:
    if facts.swap_bytes == 0:
        yield info("swap.none", "There is no swap, so swappiness does not matter.")
    elif (level := facts.swappiness) is None:
        yield unknown("swap", "Swappiness", facts.unread.get("swappiness"))
    elif level > _DEFAULT_SWAPPINESS:
        message = f"Swappiness is {level}, so pinning RAM soon swaps programs out."
        yield warning("swap.eager", message, "Lower vm.swappiness, unless swap is zram.")
    else:
        yield info("swap.swappiness", f"Swappiness is {level}. Pinned memory is never swapped.")


def _memlock(facts: Facts) -> Findings:
    if (limit := facts.memlock_bytes) is None:
        yield unknown("memlock", "The memlock limit", None)
    elif limit < 0:
        yield info("memlock.unlimited", "Locked memory has no limit.")
    else:
        message = f"Locked memory is limited to {format_size(limit)}."
        message += " That binds RDMA and VFIO, and not what CUDA pins."
        remedy = "For those, use ulimit -l unlimited, or Docker's --ulimit memlock=-1."
        matters = limit < GIB and (facts.rdma_ports or _vfio_groups(facts))
        yield (warning if matters else info)("memlock.limited", message, remedy if matters else "")


def _container(facts: Facts) -> Findings:
    if (limit := facts.container_bytes) is None:
        yield unknown("container", "The container's limit", facts.unread.get("container_bytes"))
    elif limit < 0:
        yield info("container.unlimited", "No cgroup limits this process's RAM.")
    else:
        message = f"A cgroup limits RAM to {format_size(limit)}, and what spills must fit in it."
        if is_tight := any(limit < (gpu.memory_bytes or 0) for gpu in facts.gpus):
            message += " That is less than one GPU holds."
        remedy = "Raise the container's memory limit to spill more."
        yield (warning if is_tight else info)("container.limited", message, remedy)


def _vfio_groups(facts: Facts) -> list[str]:
    return [name for name in facts.vfio_is_usable or () if name != "vfio"]


def _vfio(facts: Facts) -> Findings:
    if (usable := facts.vfio_is_usable) is None:
        yield unknown("vfio", "Access to /dev/vfio", facts.unread.get("vfio_is_usable"))
    elif not (groups := _vfio_groups(facts)):
        yield info("vfio.unused", "No device is bound to VFIO.")
    elif closed := ", ".join(f"/dev/vfio/{name}" for name in usable if not usable[name]):
        message = f"This user cannot open {closed}, which passing a device through needs."
        remedy = "Give the virtual machine's user those files with a udev rule, not with chmod 666."
        yield warning("vfio.denied", message, remedy)
    else:
        yield info("vfio.usable", f"This user can open {counted(len(groups), 'VFIO group')}.")


def _rdma(facts: Facts) -> Findings:
    if facts.rdma_ports is None:
        yield unknown("rdma", "RDMA devices", facts.unread.get("rdma_ports"))
    elif ports := ", ".join(f"{port} ({state})" for port, state in facts.rdma_ports.items()):
        yield info("rdma.ports", f"RDMA ports: {ports}.")
    else:
        yield info("rdma.none", "There is no RDMA device.")


def _amd(facts: Facts) -> Findings:
    if not facts.amd_gpus:
        return
    gpus = ", ".join(
        gpu.address + (f" ({format_size(gpu.memory_bytes)})" if gpu.memory_bytes else "")
        for gpu in facts.amd_gpus
    )
    yield info("amd.gpus", f"AMD GPUs, on which Overspill does not page: {gpus}.")
    if not facts.kfd_is_usable:
        message = "/dev/kfd is missing or closed to this user, so ROCm cannot run."
        remedy = "Load amdgpu, which contains KFD. Join the group render, or pass /dev/kfd in."
        yield warning("amd.no_kfd", message, remedy)
    if facts.kfd_shares_memory is None:
        yield unknown("amd", "AMD's shared virtual memory", facts.unread.get("kfd_shares_memory"))
    elif not facts.kfd_shares_memory:
        yield info("amd.no_svm", "KFD offers no shared virtual memory, so no XNACK.")
    else:
        xnack = "1" if facts.xnack == "1" else "not 1"
        message = f"KFD offers shared virtual memory, and HSA_XNACK is {xnack}."
        remedy = "Pages migrate on faults with HSA_XNACK=1, where rocminfo then shows xnack+."
        yield info("amd.xnack", message, remedy)


CHECKS = (_huge_pages, _swap, _memlock, _container, _vfio, _rdma, _amd)
