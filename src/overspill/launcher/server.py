"""The launcher's side of the conversation with each process. See `native/interposer/run.h`."""

from __future__ import annotations

import contextlib
import ctypes
import os
import secrets
import socket
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

from overspill.memory.interposer import MOST_DEVICES, Ledger
from overspill.memory.native import FAST, SLOW
from overspill.policy.paging.heat import HeatPolicy, Orders, Page, Survey
from overspill.quota.client import peer_of

SURVEY, PAGE = struct.Struct("IIQQ"), struct.Struct("QIII???x")
ORDERS, MOVE = struct.Struct("IIII"), struct.Struct("QQ")
_MOST_PAGES = 1 << 22
_GREETING_SECONDS = 2
_REST_PER_THOUGHT = 9  # the policy takes at most a tenth of a core for each process
_LONGEST_REST_SECONDS = 5


class Policy(Protocol):
    def decide(self, survey: Survey, now: float) -> Orders: ...


class Process:
    """One process that has used CUDA."""

    def __init__(self, pid: int, ledger_fd: int) -> None:
        self.pid = pid
        self._fd: int | None = ledger_fd
        self._lock = threading.Lock()
        self._ledger = Ledger()

    def ledger(self, *, for_the_last_time: bool = False) -> Ledger:
        with self._lock:
            if self._fd is not None:
                size = ctypes.sizeof(Ledger)
                self._ledger = Ledger.from_buffer_copy(
                    os.pread(self._fd, size, 0).ljust(size, b"\0")
                )
                if for_the_last_time:
                    os.close(self._fd)
                    self._fd = None
            return self._ledger


class Placer:
    """Places the pages of each process that calls, in a thread for each."""

    def __init__(
        self, listener: socket.socket, make_policy: Callable[[], Policy] = HeatPolicy
    ) -> None:
        self._make_policy = make_policy
        self._listener = listener
        self._acceptor = threading.Thread(target=self._accept, name="overspill", daemon=True)

    def start(self) -> None:
        self._acceptor.start()

    def stop(self) -> None:
        """Take in whoever has already called, and no one else."""
        self._listener.shutdown(socket.SHUT_RD)
        self._acceptor.join()
        self._listener.close()

    def _admit(self, connection: socket.socket) -> Process | None:
        return _greet(connection)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                if (process := self._admit(connection)) is None:
                    connection.close()
                    continue
                arguments = (connection, process)
                threading.Thread(target=self._serve, args=arguments, daemon=True).start()

    def _serve(self, connection: socket.socket, process: Process) -> None:
        policies: defaultdict[int, Policy] = defaultdict(self._make_policy)
        with connection, contextlib.suppress(OSError, EOFError):
            while True:
                device, survey = _receive_survey(connection)
                start = time.thread_time()
                orders = policies[device].decide(survey, time.monotonic())
                rest = min(_REST_PER_THOUGHT * (time.thread_time() - start), _LONGEST_REST_SECONDS)
                connection.sendall(_encode(orders, rest), socket.MSG_NOSIGNAL)
        process.ledger(for_the_last_time=True)


class Server(Placer):
    """For one program's processes, whose ledgers it keeps."""

    def __init__(self, make_policy: Callable[[], Policy] = HeatPolicy) -> None:
        self.name = f"overspill-{secrets.token_hex(12)}"
        self.processes: list[Process] = []
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("\0" + self.name)
        listener.listen(socket.SOMAXCONN)
        super().__init__(listener, make_policy)

    def _admit(self, connection: socket.socket) -> Process | None:
        """An abstract socket has no permissions, so ask who is calling."""
        if peer_of(connection)[1] != os.geteuid() or (process := _greet(connection)) is None:
            return None
        self.processes.append(process)
        return process


def _greet(connection: socket.socket) -> Process | None:
    try:
        connection.settimeout(_GREETING_SECONDS)
        _, fds, _, _ = socket.recv_fds(connection, 1, 1)
        connection.settimeout(None)
    except OSError:
        return None
    for fd in fds:
        os.set_inheritable(fd, False)
    return Process(peer_of(connection)[0], fds[0]) if fds else None


def _receive(connection: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (part := connection.recv(size - len(data))):
            raise EOFError
        data += part
    return data


def _receive_survey(connection: socket.socket) -> tuple[int, Survey]:
    device, count, room, dropped_moves = SURVEY.unpack(_receive(connection, SURVEY.size))
    if device >= MOST_DEVICES or count > _MOST_PAGES:
        raise EOFError
    pages = list(map(Page._make, PAGE.iter_unpack(_receive(connection, count * PAGE.size))))
    return device, Survey(pages, room, dropped_moves)


def _encode(orders: Orders, least_pause: float) -> bytes:
    moves = [MOVE.pack(address, FAST) for address in orders.promote]
    moves += [MOVE.pack(address, SLOW) for address in orders.demote]
    drain_ms = round(orders.drain_seconds * 1e3)
    pause_us = round(max(orders.pause_seconds, least_pause) * 1e6)
    return ORDERS.pack(len(moves), drain_ms, pause_us, orders.eager) + b"".join(moves)
