"""Running a function of ours in another process, out of reach of the terminal's signals.

A helper's `work` is `"module:function"`. It is given the brief, which JSON must be able to hold,
and keeps only the files that the brief lists under `"fds"`.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import pkgutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

import overspill

_BEGIN = (
    "import json, pkgutil, sys; sys.path[:], work, brief = json.loads(sys.argv[1]); "
    "pkgutil.resolve_name(work)(brief)"
)


class Spawned(subprocess.Popen[bytes]):
    """A new Python, with our import path and without the interposer. Any program can start one."""

    def __init__(self, work: str, brief: Mapping[str, Any]) -> None:
        path = [*(entry for entry in sys.path if entry), str(Path(overspill.__file__).parents[1])]
        super().__init__(
            [sys.executable, "-P", "-c", _BEGIN, json.dumps([path, work, brief], default=str)],
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=DEVNULL,
            env={k: v for k, v in os.environ.items() if k not in ("LD_PRELOAD", "PYTHONPATH")},
            start_new_session=True,
            pass_fds=brief["fds"],
        )


class Forked:
    """A copy of this process, which must have no threads. It spares a Python's start.

    It has our command line, so it blocks the signals that `pkill -f` means for the program.
    """

    def __init__(self, work: str, brief: Mapping[str, Any]) -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._pid = os.fork()
            if not self._pid:
                try:
                    _detach(brief["fds"])
                    pkgutil.resolve_name(work)(brief)
                finally:
                    os._exit(0)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)

    def wait(self) -> None:
        with contextlib.suppress(ChildProcessError):  # whoever started us may ignore SIGCHLD
            os.waitpid(self._pid, 0)


Helper = type[Spawned] | type[Forked]


def _detach(kept: list[int]) -> None:
    gc.freeze()  # garbage that owns a file would close whichever has its number by then
    os.setsid()
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in {0, 1, 2}.difference(kept):
        os.dup2(nothing, fd)
    for fd in set(map(int, os.listdir("/proc/self/fd"))).difference(kept, range(3)):  # noqa: PTH208
        with contextlib.suppress(OSError):  # the listing's own
            os.close(fd)
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text("overspill-agent")
