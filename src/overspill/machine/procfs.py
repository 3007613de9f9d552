"""This module parses the files of /proc, read live or pasted. Other text gives None."""

import re

from overspill.machine.facts import Facts

_DRIVER_VERSION = re.compile(
    r"NVRM version: +NVIDIA UNIX (Open )?(?:(\w+) )?Kernel Module(?: for (\w+))?\s+([0-9.]{3,20})\s"
)


def value_of(name: str, pattern: str, text: str) -> str | None:
    """Return the first group of `pattern` where it follows the whole word `name` and a colon."""
    match = re.search(rf"{name}(?<!\w{name}):[ \t]*{pattern}", text)
    return match[1] if match else None


def size_of(name: str, meminfo: str) -> int | None:
    kibibytes = value_of(name, r"([0-9]{1,15})[ \t]+kB", meminfo)
    return None if kibibytes is None else int(kibibytes) * 1024


def parse_meminfo(text: str) -> Facts | None:
    if (total := size_of("MemTotal", text)) is None or re.search(r"Node [0-9]+ MemTotal:", text):
        return None
    reserved = value_of("HugePages_Total", "([0-9]{1,15})", text)
    return Facts(
        ram_bytes=total,
        swap_bytes=size_of("SwapTotal", text),
        huge_page_bytes=size_of("Hugepagesize", text),
        reserved_huge_pages=None if reserved is None else int(reserved),
    )


def parse_driver_parameters(text: str) -> Facts | None:
    mode = value_of("CoherentGPUMemoryMode", r'"([^"\n]{0,40})"', text)
    names = ("EnableUserNUMAManagement", "EnableNUMA")
    onlines = next(filter(None, (value_of(name, "([01])", text) for name in names)), None)
    if mode is None and onlines is None and "ResmanDebugLevel:" not in text:
        return None
    return Facts(mode_parameter=mode, onlines_gpu_memory=onlines == "1" if onlines else None)


def parse_driver_version(text: str) -> Facts | None:
    if not (match := _DRIVER_VERSION.search(text)):
        return None
    return Facts(driver=match[4], has_open_modules=bool(match[1]), processor=match[2] or match[3])
