"""This module is the launcher's side of run.h: it places each process's pages, and reads stats."""

import ctypes
import os
import secrets
import socket
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

from overspill.memory.interposer import MAX_DEVICES, DeviceStats
from overspill.memory.native import FAST, SLOW
from overspill.policy.paging.heat import AccessReport, HeatPolicy, MigrationCommands, PageAccess
from overspill.quota.client import peer_of

REPORT, PAGE = struct.Struct("IIQQ"), struct.Struct("QIII???x")
COMMANDS, MOVE = struct.Struct("IIII"), struct.Struct("QQ")
_MAX_PAGES = 1 << 22
_HANDSHAKE_SECONDS = 2
_PAUSE_PER_CPU_SECOND = 9  # The policy takes at most a tenth of a core for each process.
_MAX_PAUSE_SECONDS = 5
# These are the kinds of `enum diagnostic` in run.h, in order, each with its text in the summary.
DIAGNOSTICS = {
    "managed": "{size} of managed memory passed through, outside the budget",
    "communication": "{size} for NCCL or the like stayed resident",
    "array": "{size} of CUDA arrays stayed resident",
    "graph_memory": "{size} that graphs allocate themselves stayed resident",
    "special_memory": "{size} of exportable, compressed or sparse memory stayed resident",
    "sharing_refused": "sharing paged memory (CUDA IPC) was refused {times}",
    "host_full": "host RAM or its limit ran out {times}",
    "cannot_page": "a GPU could not page",
    "ungated_call": "nothing could move: the driver has calls that this Overspill cannot gate",
    "move_failed": "a move failed {times}",
    "unknown_write": "copies of weights were dropped {times}, since a graph or a kernel from "
    "outside PyTorch could have written to them",
}
_CURRENT_VALUES = ("allocated_bytes", "spilled_bytes", "unpaged_bytes", "claimed_bytes")
_GPU_KEYS = [field[0] for field in DeviceStats._fields_ if field[0] not in _CURRENT_VALUES]


class SharedStats(ctypes.Structure):
    _fields_ = (
        ("diagnostics", ctypes.c_uint64 * 2 * len(DIAGNOSTICS)),
        ("devices", DeviceStats * MAX_DEVICES),
    )


class ProcessStats:
    """A ProcessStats reads one process's statistics from shared memory, even after `kill -9`."""

    def __init__(self, pid: int, fd: int) -> None:
        self._pid = pid
        self._fd = fd
        self._final: SharedStats | None = None
        self._lock = threading.Lock()

    def freeze(self) -> SharedStats:
        """Take the final reading, and close the descriptor, of which a long run has too many."""
        size = ctypes.sizeof(SharedStats)
        with self._lock:
            if self._final is None:
                data = os.pread(self._fd, size, 0).ljust(size, b"\0")
                self._final = SharedStats.from_buffer_copy(data)
                os.close(self._fd)
            return self._final

    def as_json(self) -> dict[str, Any]:
        shared = self.freeze()
        gpus = [
            {"ordinal": ordinal} | {key: getattr(device, key) for key in _GPU_KEYS}
            for ordinal, device in enumerate(shared.devices)
            if device.card_bytes
        ]
        diagnostics = [
            {"kind": kind, "count": count, "bytes": nbytes}
            for kind, (count, nbytes) in zip(DIAGNOSTICS, shared.diagnostics, strict=True)
            if count
        ]
        return {"pid": self._pid, "gpus": gpus, "remarks": diagnostics}


def listen() -> tuple[socket.socket, str]:
    """Return a listening abstract socket, and its random name."""
    name = f"overspill-{secrets.token_hex(12)}"
    return socket.create_server("\0" + name, family=socket.AF_UNIX, backlog=socket.SOMAXCONN), name


class PlacementServer:
    """A placement server answers each process's access reports with migration commands."""

    def __init__(
        self, listener: socket.socket, on_connect: Callable[[ProcessStats], None] = lambda _: None
    ) -> None:
        self._listener = listener
        self._on_connect = on_connect
        self._acceptor = threading.Thread(target=self._accept, name="overspill", daemon=True)

    def start(self) -> None:
        self._acceptor.start()

    def stop(self) -> None:
        """Accept the processes that have already connected, and no others."""
        self._listener.shutdown(socket.SHUT_RD)
        self._acceptor.join()
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                if stats := _handshake(connection):
                    self._on_connect(stats)
                    threading.Thread(target=_serve, args=(connection, stats), daemon=True).start()
                else:
                    connection.close()


def _handshake(connection: socket.socket) -> ProcessStats | None:
    """Receive the descriptor of a process's statistics, or return None to refuse the process."""
    pid, user = peer_of(connection)
    # An abstract socket, whose name is in bytes, has no file permissions to keep other users out.
    if isinstance(connection.getsockname(), bytes) and user != os.geteuid():
        return None
    try:
        connection.settimeout(_HANDSHAKE_SECONDS)
        _, [fd], _, _ = socket.recv_fds(connection, 1, 1)
        connection.settimeout(None)
    except (OSError, ValueError):
        return None
    os.set_inheritable(fd, False)
    return ProcessStats(pid, fd)


def _serve(connection: socket.socket, stats: ProcessStats) -> None:
    policies: defaultdict[int, HeatPolicy] = defaultdict(HeatPolicy)
    with connection, connection.makefile("rb") as stream, suppress(OSError, struct.error):
        while True:
            device, report = _receive_report(stream)
            start = time.thread_time()
            commands = policies[device].decide(report, time.monotonic())
            pause = min(_PAUSE_PER_CPU_SECOND * (time.thread_time() - start), _MAX_PAUSE_SECONDS)
            connection.sendall(_encode(commands, pause), socket.MSG_NOSIGNAL)
    stats.freeze()


def _receive_report(stream: BinaryIO) -> tuple[int, AccessReport]:
    """Read one GPU's report. At the end of the stream this raises `struct.error`."""
    device, count, room, dropped_moves = REPORT.unpack(stream.read(REPORT.size))
    if device >= MAX_DEVICES or count > _MAX_PAGES:
        raise struct.error("the report is out of range")
    pages = list(map(PageAccess._make, PAGE.iter_unpack(stream.read(count * PAGE.size))))
    return device, AccessReport(pages, room, dropped_moves)


def _encode(commands: MigrationCommands, min_pause: float) -> bytes:
    moves = [MOVE.pack(address, FAST) for address in commands.promote]
    moves += [MOVE.pack(address, SLOW) for address in commands.evict]
    drain_ms = round(commands.drain_seconds * 1e3)
    pause_us = round(max(commands.pause_seconds, min_pause) * 1e6)
    return COMMANDS.pack(len(moves), drain_ms, pause_us, commands.eager) + b"".join(moves)
