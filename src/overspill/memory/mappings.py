"""Where this process has files mapped."""

import re
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

_ENTRY = re.compile(rb"^(\w+)-(\w+) \S+ (\w+) \S+ \d+ *(.*)\n((?:[A-Z].*\n)*)", re.M)
_WRITTEN = re.compile(rb"^(?:Anonymous|Swap): +[1-9]", re.M)


class Mapping(NamedTuple):
    start: int
    end: int
    path: bytes
    offset: int


def mappings_of(paths: Container[bytes], *, unwritten: bool = False) -> set[Mapping]:
    """A private mapping that was written to differs from its file. Finding that out is slow."""
    table = Path("/proc/self", "smaps" if unwritten else "maps").read_bytes()
    return {
        Mapping(int(start, 16), int(end, 16), path, int(offset, 16))
        for start, end, offset, path, detail in _ENTRY.findall(table)
        if path in paths and not _WRITTEN.search(detail)
    }
