"""An agent's side of each process's lease. `native/interposer/lease.c` is the other."""

from __future__ import annotations

import contextlib
import socket
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from overspill.policy.quotas.lease import Terms, Usage
from overspill.policy.quotas.per_process import Household, Member
from overspill.quota import protocol
from overspill.quota.client import peer_of
from overspill.quota.lease import TERMS, USAGE
from overspill.quota.protocol import Report

AT_ONCE = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL


@dataclass(slots=True)
class _Process:
    pid: int
    member: Member | None = None
    """From its first report. Terms made without that would take away what it holds."""
    sent: Terms | None = None


class Processes:
    """It never blocks. Its owner says how to watch a socket for input, and whom to let in."""

    def __init__(
        self,
        listener: socket.socket,
        watch: Callable[[socket.socket, Callable[[], None]], object],
        unwatch: Callable[[socket.socket], object],
        admits: Callable[[int], bool],
    ) -> None:
        self.household = Household()
        self._listener, self._watch, self._unwatch, self._admits = listener, watch, unwatch, admits
        self._processes: dict[socket.socket, _Process] = {}
        listener.setblocking(False)
        watch(listener, self._accept)

    def __len__(self) -> int:
        return len(self._processes)

    def catch_up(self) -> None:
        self._accept()
        for connection in list(self._processes):
            self._hear(connection)

    def pass_terms_on(self, now: float) -> None:
        divided = self.household.divide(now)
        for connection, process in self._processes.items():
            if process.member and (terms := divided[process.member]) != process.sent:
                with contextlib.suppress(OSError):
                    connection.send(TERMS.pack(*terms), AT_ONCE)
                    process.sent = terms

    def report(self) -> Report:
        """A process in another PID namespace has no id here."""
        members = self.household.members
        return Report(
            usage=self.household.usage(),
            pids=sorted({p.pid for p in self._processes.values() if p.pid})[: protocol.MOST_PIDS],
            has_started=bool(self._processes),
            is_silent=any(member.grant.is_stuck for member in members),
        )

    def close(self) -> None:
        for connection in (self._listener, *self._processes):
            self._unwatch(connection)
            connection.close()
        self._processes.clear()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                pid, user = peer_of(connection)
                if not self._admits(user):
                    connection.close()
                    continue
                self._processes[connection] = _Process(pid)
                self._watch(connection, partial(self._hear, connection))

    def _hear(self, connection: socket.socket) -> None:
        while process := self._processes.get(connection):
            try:
                usage = Usage._make(USAGE.unpack(connection.recv(USAGE.size, socket.MSG_DONTWAIT)))
            except BlockingIOError:
                return
            except (OSError, struct.error):
                self._drop(connection)
            else:
                if process.member is None:
                    process.member = Member(time.monotonic())
                    self.household.members.append(process.member)
                self.household.hear(process.member, usage, time.monotonic())

    def _drop(self, connection: socket.socket) -> None:
        self._unwatch(connection)
        if member := self._processes.pop(connection).member:
            self.household.remove(member)
        connection.close()
