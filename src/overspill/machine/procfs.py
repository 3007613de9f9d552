"""The files of /proc that people also paste: meminfo, and the NVIDIA driver's."""

import re

from overspill.machine.facts import ADDRESS, UUID, Facts, Gpu, pci_address

_VERSION = re.compile(
    r"NVRM version: +NVIDIA UNIX (Open )?(?:(\w+) )?Kernel Module(?: for (\w+))?\s+([0-9.]{3,20})\s"
)
_KERNEL = re.compile(r"Linux version ([0-9]+\.[0-9][\w.+-]{0,60}) ")
_GPU_FILE = re.compile(rf"/proc/driver/nvidia/gpus/({ADDRESS})/(\w+)")


def value_of(name: str, pattern: str, text: str) -> str | None:
    """What follows "name:" at the start of a word."""
    match = re.search(rf"{name}(?<!\w{name}):[ \t]*{pattern}", text)
    return match[1] if match else None


def parse_meminfo(text: str) -> Facts | None:
    def size(name: str) -> int | None:
        kibibytes = value_of(name, r"([0-9]{1,15})[ \t]+kB", text)
        return None if kibibytes is None else int(kibibytes) * 1024

    if (total := size("MemTotal")) is None or re.search(r"Node [0-9]+ MemTotal:", text):
        return None
    reserved = value_of("HugePages_Total", "([0-9]{1,15})", text)
    return Facts(
        ram_bytes=total,
        swap_bytes=size("SwapTotal"),
        huge_page_bytes=size("Hugepagesize"),
        reserved_huge_pages=None if reserved is None else int(reserved),
    )


def parse_parameters(text: str) -> Facts | None:
    mode = value_of("CoherentGPUMemoryMode", r'"([^"\n]{0,40})"', text)
    names = ("EnableUserNUMAManagement", "EnableNUMA")
    onlines = next(filter(None, (value_of(name, "([01])", text) for name in names)), None)
    if mode is None and onlines is None and "ResmanDebugLevel:" not in text:
        return None
    return Facts(mode_parameter=mode, onlines_gpu_memory=onlines == "1" if onlines else None)


def parse_version(text: str) -> Facts | None:
    if not (match := _VERSION.search(text)):
        return None
    return Facts(driver=match[4], has_open_modules=bool(match[1]), processor=match[2] or match[3])


def parse_kernel_version(text: str) -> Facts | None:
    return Facts(kernel=match[1]) if (match := _KERNEL.search(text)) else None


def parse_listing(text: str) -> Facts | None:
    """The output of `find /proc/driver/nvidia`. Only in NUMA mode has a GPU a numa_status."""
    files: dict[str, set[str]] = {}
    for address, name in _GPU_FILE.findall(text):
        files.setdefault(pci_address(address), set()).add(name)
    gpus = [
        Gpu(
            address=address,
            node_status="present" if "numa_status" in names else "absent",
        )
        for address, names in sorted(files.items())
        if "numa_status" in names or {"information", "power", "registry"} <= names
    ]
    return Facts(gpus=gpus) if gpus else None


def parse_information(text: str) -> Gpu:
    uuid = UUID.search(text)
    return Gpu(name=value_of("Model", r"(\S[^\n]*)", text), uuid=uuid[0] if uuid else None)


def parse_numa_status(text: str, gpu: Gpu) -> None:
    gpu.node_status = value_of("Status", r"(\w+)", text) or "present"
    if node := value_of("Node", "([0-9]+)", text):
        gpu.own_node = int(node)
    if size := value_of("Size", "(?:0x)?([0-9a-fA-F]+)", text):
        gpu.node_bytes = int(size, 16)
