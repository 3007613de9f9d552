"""This module creates the journal that a traced program writes, and reads it afterwards."""

import importlib.metadata
import os
import tempfile
import time
from collections.abc import Sequence

from overspill._base.errors import UnsupportedError
from overspill.diagnostics.trace import journal
from overspill.diagnostics.trace.model import Trace
from overspill.memory.tracing import JOURNAL, NVTX

_NVTX_LIBRARIES = {
    "nvidia-nvtx": "nvidia/cu13/lib/libnvtx3interop.so.1",
    "nvidia-nvtx-cu12": "nvidia/nvtx/lib/libnvToolsExt.so.1",
}


class Recording:
    """A Recording owns the journal of one run, which `environment` makes a program write."""

    def __init__(self) -> None:
        try:
            fd, self._path = tempfile.mkstemp(prefix="overspill-journal-")
        except OSError as error:
            raise UnsupportedError(
                f"Cannot make the trace's journal: {error.strerror}. Set TMPDIR to a folder that "
                "you can write."
            ) from None
        self._file = os.fdopen(fd, "rb")  # It stays open, as the program may clear the folder.
        self._start_ns = time.monotonic_ns()

    def environment(self) -> dict[str, str]:
        library = nvtx_library()
        return {JOURNAL: self._path} | ({NVTX: library} if library else {})

    def trace(self, command: Sequence[str]) -> Trace:
        data = self._file.read()
        spaces, is_whole = journal.convert(data, self._start_ns)
        disk = os.fstatvfs(self._file.fileno())
        is_full = len(data) >= journal.LARGEST or (disk.f_blocks > 0 and not disk.f_bavail)
        was_removed = not os.fstat(self._file.fileno()).st_nlink
        return Trace(spaces, list(command), truncated=is_full or was_removed or not is_whole)

    def close(self) -> None:
        """Remove the journal, which makes processes that are still running stop recording."""
        if os.fstat(self._file.fileno()).st_nlink:
            os.unlink(self._path)  # noqa: PTH108
        self._file.close()


def nvtx_library() -> str | None:
    for package, file in _NVTX_LIBRARIES.items():
        try:
            path = str(importlib.metadata.distribution(package).locate_file(file))
        except importlib.metadata.PackageNotFoundError:
            continue
        if os.access(path, os.R_OK):
            return path
    return None
