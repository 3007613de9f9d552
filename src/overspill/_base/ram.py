"""How much RAM this process can have: the machine's, or its container's if that is less."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

MEMINFO = "proc/meminfo"
DEFAULT_PINNED_SHARE = 0.75
"""Of the RAM that is available, where no host limit is given."""


@dataclass(frozen=True, slots=True)
class Ram:
    total: int
    available: int
    """What can be taken without swapping. Page cache counts as available."""
    limited_by_container: bool = False


@dataclass(frozen=True, slots=True)
class _Files:
    limits: tuple[str, ...]
    usage: str
    cache: tuple[str, ...]


_VERSION_1 = _Files(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_VERSION_2 = _Files(
    ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")
)


@dataclass(frozen=True, slots=True)
class Group:
    """A control group that allows less RAM than the machine has."""

    limit: int
    left: int
    usage_file: Path
    stat_file: Path


def read_ram(root: Path = Path("/")) -> Ram:
    machine = read_table(root / MEMINFO)
    ram = Ram(machine["MemTotal"] * 1024, machine["MemAvailable"] * 1024)
    for group in limiting_groups(root):
        ram = Ram(
            min(ram.total, group.limit),
            min(ram.available, group.left),
            ram.limited_by_container or group.left < ram.available,
        )
    return ram


def machine_total(root: Path = Path("/")) -> int:
    return read_table(root / MEMINFO)["MemTotal"] * 1024


def limiting_groups(root: Path = Path("/")) -> Iterator[Group]:
    total = machine_total(root)
    for folder, files in _control_groups(root):
        limits = [limit for name in files.limits if (limit := _number(folder / name)) is not None]
        if not limits or min(limits) >= total:
            continue
        usage_file, stat_file = folder / files.usage, folder / "memory.stat"
        detail = read_table(stat_file)
        used = (_number(usage_file) or 0) - sum(detail.get(key, 0) for key in files.cache)
        yield Group(min(limits), max(0, min(limits) - max(0, used)), usage_file, stat_file)


def own_usage_file(root: Path = Path("/")) -> Path | None:
    """Of the nearest control group that counts our memory, whether or not it limits it."""
    files = (folder / names.usage for folder, names in _control_groups(root))
    return next((file for file in files if _number(file) is not None), None)


def process_resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _control_groups(root: Path) -> Iterator[tuple[Path, _Files]]:
    """Our memory group and all above it. A container may mount its own group as the top one."""
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, name = line.split(":", 2)
        if "memory" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/memory", _VERSION_1
        elif not controllers:
            mount, files = root / "sys/fs/cgroup", _VERSION_2
        else:
            continue
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):
            yield mount / level, files


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def read_table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _lines(path))
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1}


def _number(path: Path) -> int | None:
    text = "".join(_lines(path))
    return int(text) if text.isdigit() else None
