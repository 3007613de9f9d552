"""This module runs a function in a helper process that the terminal's signals do not reach.

The function is named as `"module:function"`. It is called with the file descriptors `fds`, which
are all that the helper keeps, and with `arguments`, which JSON must be able to hold.
"""

import contextlib
import gc
import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from subprocess import DEVNULL

from overspill._base import package

_NVML_TIMEOUT_SECONDS = 10.0
_BOOTSTRAP = (
    "import json, pkgutil, sys; sys.path[:], function, arguments = json.loads(sys.argv[1]); "
    "pkgutil.resolve_name(function)(*arguments)"
)


class SpawnedHelper(subprocess.Popen[bytes]):
    """A SpawnedHelper is a new Python with our import path and without the interposer."""

    def __init__(self, function: str, fds: list[int], *arguments: object) -> None:
        path = [*filter(None, sys.path), Path(str(package.__file__)).parents[1]]
        call = json.dumps([path, function, [fds, *arguments]], default=str)
        super().__init__(
            [sys.executable, "-P", "-c", _BOOTSTRAP, call],
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=DEVNULL,
            env={k: v for k, v in os.environ.items() if k not in ("LD_PRELOAD", "PYTHONPATH")},
            start_new_session=True,
            pass_fds=fds,
        )


class ForkedHelper:
    """A forked helper saves Python's start-up, but the parent must have no threads.

    It has the parent's command line, so it blocks the signals that `pkill -f` means for that.
    """

    def __init__(self, function: str, fds: list[int], *arguments: object) -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._pid = os.fork()
            if not self._pid:
                try:
                    _detach(fds)
                    pkgutil.resolve_name(function)(fds, *arguments)
                finally:
                    os._exit(0)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)

    def wait(self) -> None:
        with contextlib.suppress(ChildProcessError):  # We may have inherited an ignored SIGCHLD.
            os.waitpid(self._pid, 0)


Helper = type[SpawnedHelper] | type[ForkedHelper]


def gpu_uuids(helper: Helper) -> list[str]:
    """Return the GPUs' UUIDs in NVML's order, or none if NVML does not answer.

    A helper asks, since NVML may hang, or load the CUDA driver before `enable` can interpose it.
    """
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            process = helper(f"{__name__}:_write_uuids", [theirs.fileno()], _NVML_TIMEOUT_SECONDS)
        ours.settimeout(_NVML_TIMEOUT_SECONDS)
        try:
            uuids = ours.recv(1 << 16).decode().split()
        except TimeoutError:
            return []
        finally:
            process.kill()
    process.wait()
    return uuids


def _write_uuids(fds: list[int], seconds: float) -> None:
    # The alarm ends a hung helper even if its parent has been killed.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, seconds)
    import pynvml

    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    os.write(fds[0], " ".join(map(pynvml.nvmlDeviceGetUUID, handles)).encode())


def _detach(kept: list[int]) -> None:
    gc.freeze()  # Garbage that owns a file would close whichever file has its number by then.
    os.setsid()
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in {0, 1, 2}.difference(kept):
        os.dup2(nothing, fd)
    for fd in set(map(int, os.listdir("/proc/self/fd"))).difference(kept, range(3)):  # noqa: PTH208
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed already.
            os.close(fd)
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text("overspill-agent")
