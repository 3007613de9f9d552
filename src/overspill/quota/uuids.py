"""The GPUs' UUIDs, asked in a helper: NVML may hang, or load the CUDA driver before `enable`."""

import os
import signal
import socket
from collections.abc import Mapping
from typing import Any

from overspill.quota.helpers import Helper

_PATIENCE = 10.0


def gpu_uuids(helper: Helper) -> list[str]:
    """By NVML's indices. Empty if it does not answer."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            process = helper(f"{__name__}:tell", {"fds": [theirs.fileno()], "seconds": _PATIENCE})
        ours.settimeout(_PATIENCE)
        try:
            uuids = ours.recv(1 << 16).decode().split()
        except TimeoutError:
            return []
        finally:
            process.kill()
    process.wait()
    return uuids


def tell(brief: Mapping[str, Any]) -> None:
    """It ends itself in time, in case whoever asked has been killed."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, brief["seconds"])
    import pynvml

    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    os.write(brief["fds"][0], " ".join(map(pynvml.nvmlDeviceGetUUID, handles)).encode())
