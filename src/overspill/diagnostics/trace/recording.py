"""A journal for one run of a program, and the environment that makes the program keep it."""

import importlib.metadata
import os
import tempfile
import time
from collections.abc import Sequence

from overspill._base.errors import UnsupportedError
from overspill.diagnostics.trace import journal
from overspill.diagnostics.trace.conversion import convert
from overspill.diagnostics.trace.model import Trace
from overspill.memory.tracing import JOURNAL, NVTX

_NVTX_LIBRARIES = {
    "nvidia-nvtx": "nvidia/cu13/lib/libnvtx3interop.so.1",
    "nvidia-nvtx-cu12": "nvidia/nvtx/lib/libnvToolsExt.so.1",
}


class Recording:
    def __init__(self) -> None:
        try:
            fd, self._path = tempfile.mkstemp(prefix="overspill-journal-")
        except OSError as error:
            raise UnsupportedError(
                f"Cannot make the trace's journal: {error.strerror}. Set TMPDIR to a folder that "
                "you can write."
            ) from None
        self._file = os.fdopen(fd, "rb")  # the program may clear the folder
        self._start_ns = time.monotonic_ns()

    def environment(self) -> dict[str, str]:
        library = nvtx_library()
        return {JOURNAL: self._path} | ({NVTX: library} if library else {})

    def trace(self, command: Sequence[str]) -> Trace:
        data = self._file.read()
        spaces, is_whole = convert(data, self._start_ns)
        was_removed = not os.fstat(self._file.fileno()).st_nlink
        truncated = len(data) >= journal.LARGEST or was_removed or not is_whole or self._is_full()
        return Trace(spaces, list(command), truncated)

    def close(self) -> None:
        """Processes that are still running then stop recording."""
        if os.fstat(self._file.fileno()).st_nlink:
            os.unlink(self._path)  # noqa: PTH108
        self._file.close()

    def _is_full(self) -> bool:
        disk = os.fstatvfs(self._file.fileno())
        return bool(disk.f_blocks) and not disk.f_bavail


def nvtx_library() -> str | None:
    for package, file in _NVTX_LIBRARIES.items():
        try:
            path = str(importlib.metadata.distribution(package).locate_file(file))
        except importlib.metadata.PackageNotFoundError:
            continue
        if os.access(path, os.R_OK):
            return path
    return None
