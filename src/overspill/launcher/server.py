"""This server tells each process which pages to evict and promote. run.h defines the protocol."""

import os
import secrets
import socket
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from overspill.launcher.stats import ProcessStats
from overspill.memory.interposer import MAX_DEVICES
from overspill.memory.native import FAST, SLOW
from overspill.policy.paging.heat import AccessReport, HeatPolicy, MigrationCommands, PageAccess
from overspill.quota.client import peer_of

REPORT, PAGE = struct.Struct("IIQQ"), struct.Struct("QIII???x")
COMMANDS, MOVE = struct.Struct("IIII"), struct.Struct("QQ")
_MAX_PAGES = 1 << 22
_HANDSHAKE_SECONDS = 2
_PAUSE_PER_CPU_SECOND = 9  # The policy takes at most a tenth of a core for each process.
_MAX_PAUSE_SECONDS = 5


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
