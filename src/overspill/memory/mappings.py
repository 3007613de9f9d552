"""This module finds where the process has files mapped, and drops their pages from RAM."""

import ctypes
import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_ENTRY = re.compile(rb"^(\w+)-(\w+) \S+ (\w+) \S+ \d+ +(/.*)\n((?:[A-Z].*\n)*)", re.M)
_WRITTEN = re.compile(rb"^(?:Anonymous|Swap): +[1-9]", re.M)


class FileMapping(NamedTuple):
    start: int
    end: int
    path: bytes
    offset: int


def file_mappings(*, only_clean: bool = False) -> list[FileMapping]:
    """List the mappings. Leaving out the private ones that were written to is slow."""
    table = Path("/proc/self", "smaps" if only_clean else "maps").read_bytes()
    return [
        FileMapping(int(start, 16), int(end, 16), path, int(offset, 16))
        for start, end, offset, path, detail in _ENTRY.findall(table)
        if not _WRITTEN.search(detail)
    ]


class MappedFiles:
    """This keeps files that a library maps and reads from piling up in resident memory."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = {os.fsencode(path.resolve()): path for path in paths}
        # Another model may have mapped the same files, and written to its private pages.
        self._spared = self.mappings()

    def mappings(self, *, only_clean: bool = False) -> set[FileMapping]:
        return {each for each in file_mappings(only_clean=only_clean) if each.path in self.paths}

    def spare_written(self) -> None:
        """Never drop the mappings that have been written to by now, which would undo the writes."""
        self._spared |= self.mappings() - self.mappings(only_clean=True)

    def drop_pages(self) -> None:
        for start, end, *_ in self.mappings() - self._spared:
            address, size = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)
