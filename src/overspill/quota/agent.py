"""A tenant's agent sums its processes' usage for the daemon, and splits the grant among them.

`native/interposer/lease.c` and `lease.py` are the processes' side.
"""

import contextlib
import os
import selectors
import socket
import struct
import time
from functools import partial

from overspill.policy.quotas.grants import STUCK_SECONDS, GroupMember, ProcessGroup
from overspill.policy.quotas.lease import QuotaUsage
from overspill.quota import messages
from overspill.quota.client import peer_of
from overspill.quota.lease import GRANT, NONBLOCKING, USAGE
from overspill.quota.protocol import HEARTBEAT_SECONDS, MOST_PIDS

_TICK_SECONDS, _RETRY_AFTER_REFUSAL_SECONDS = 0.1, 2.0


class LeaseServer:
    """A LeaseServer exchanges usage and grants with one tenant's processes, and never blocks.

    Only `user` may connect, unless that is None. Each key of `selector` has a callback as its data.
    """

    def __init__(self, listener: socket.socket, user: int | None) -> None:
        self.group = ProcessGroup()
        self.processes: dict[socket.socket, GroupMember] = {}
        self.last_report: messages.UsageReport | None = None
        self._listener, self._user, self._reported_at = listener, user, 0.0
        listener.setblocking(False)
        self.selector = selectors.EpollSelector()
        self.selector.register(listener, selectors.EVENT_READ, self._accept)

    def poll(self, timeout: float = 0) -> None:
        for key, _ in self.selector.select(timeout):
            key.data()

    def catch_up(self) -> None:
        """Accept every process that has connected by now, and drop every one that has exited."""
        self._accept()
        for connection in list(self.processes):
            self._read(connection)

    def send_grants(self, now: float) -> None:
        grants = self.group.split(now)
        for connection, member in self.processes.items():
            if (grant := grants.get(member)) and grant != member.sent:
                with contextlib.suppress(OSError):
                    connection.send(GRANT.pack(*grant), NONBLOCKING)
                    member.sent = grant

    def due_report(self, now: float, default_pids: list[int]) -> messages.UsageReport | None:
        """Return a report for the daemon if the usage has changed, or a heartbeat is due."""
        pids = {member.pid for member in self.processes.values()} - {0}  # 0 is another namespace's.
        report = messages.UsageReport(
            usage=self.group.usage(),
            pids=sorted(pids)[:MOST_PIDS] or default_pids,
            has_started=bool(self.processes),
            is_silent=any(member.ledger.is_stuck for member in self.group.members),
        )
        if report == self.last_report and now - self._reported_at < HEARTBEAT_SECONDS:
            return None
        self.last_report, self._reported_at = report, now
        return report

    def close(self) -> None:
        self.selector.close()
        for connection in (self._listener, *self.processes):
            connection.close()
        self.processes.clear()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                pid, user = peer_of(connection)
                if self._user not in (None, user):
                    connection.close()
                    continue
                self.processes[connection] = GroupMember(pid)
                read = partial(self._read, connection)
                self.selector.register(connection, selectors.EVENT_READ, read)

    def _read(self, connection: socket.socket) -> None:
        try:
            while member := self.processes.get(connection):
                figures = USAGE.unpack(connection.recv(USAGE.size, socket.MSG_DONTWAIT))
                self.group.record(member, QuotaUsage(*figures), time.monotonic())
        except BlockingIOError:
            pass
        except (OSError, struct.error):
            self.selector.unregister(connection)
            self.group.discard(self.processes.pop(connection))
            connection.close()


class TenantAgent:
    """A TenantAgent keeps the last grant while there is no daemon, and rejoins the next one.

    Its parent closes the lifeline when it no longer needs the tenant. The agent then answers with a
    byte if processes still hold memory, and ends when none does.
    """

    def __init__(self, fds: list[int], path: str, parent: int, rejoin: str) -> None:
        daemon, listener, self._lifeline = (socket.socket(fileno=fd) for fd in fds)
        self._path, self._parent = path, parent
        self._rejoin: messages.RejoinRequest = messages.decode(rejoin.encode(), messages.REQUESTS)
        # An abstract socket has no permissions, so the server checks the user. Root serves anyone.
        self._server = LeaseServer(listener, os.geteuid() or None)
        self._group, self._selector = self._server.group, self._server.selector
        self._daemon: socket.socket | None = None
        self._retry_at = 0.0
        self._waiting_since: float | None = None
        self._is_needed = True
        self._selector.register(self._lifeline, selectors.EVENT_READ, self._dismiss)
        self._attach(daemon)

    def run(self) -> None:
        while self._is_needed or self._server.processes:
            self._server.poll(_TICK_SECONDS)
            now = time.monotonic()
            if self._daemon is None and now >= self._retry_at:
                self._reconnect(now)
            self._answer_for_absent_daemon(now)
            self._server.send_grants(now)
            self._report(now)
        self._detach()
        self._lifeline.close()

    def _dismiss(self) -> None:
        self._selector.unregister(self._lifeline)
        self._is_needed = False
        self._server.catch_up()
        if self._server.processes:
            with contextlib.suppress(OSError):
                self._lifeline.send(b"\0", NONBLOCKING)

    def _attach(self, daemon: socket.socket, greeting: bytes = b"") -> None:
        daemon.setblocking(False)
        self._daemon, self._unread, self._unsent = daemon, b"", greeting
        self._server.last_report = None
        self._selector.register(daemon, selectors.EVENT_READ, partial(self._read, daemon))

    def _detach(self) -> None:
        if self._daemon is not None:
            self._selector.unregister(self._daemon)
            self._daemon.close()
            self._daemon = None
        self._group.grant = self._group.grant._replace(serial=0)

    def _reconnect(self, now: float) -> None:
        self._retry_at, daemon = now + _TICK_SECONDS, socket.socket(socket.AF_UNIX)
        daemon.setblocking(False)
        if daemon.connect_ex(self._path):
            daemon.close()
        else:
            self._rejoin.usage = self._group.usage()
            self._attach(daemon, messages.encode(self._rejoin))

    def _read(self, daemon: socket.socket) -> None:
        try:
            if not (received := daemon.recv(1 << 16)):
                raise ConnectionError
            *lines, self._unread = (self._unread + received).split(b"\n")
            for line in lines:
                match messages.decode(line, messages.REPLIES):
                    case messages.AdmittedReply(name):
                        self._rejoin.name = name
                    case messages.GrantReply(grant, quota, is_suspended):
                        self._rejoin.quota, self._rejoin.is_suspended = quota, is_suspended
                        self._group.grant, self._waiting_since = grant, None
                    case messages.ErrorReply(_, message):
                        raise messages.ProtocolError(message)
        except BlockingIOError:
            pass
        except OSError:
            self._detach()
        except messages.ProtocolError:  # A daemon that refuses the tenant can never resume it.
            self._rejoin.is_suspended = False
            self._retry_at = time.monotonic() + _RETRY_AFTER_REFUSAL_SECONDS
            self._detach()

    def _answer_for_absent_daemon(self, now: float) -> None:
        """Let the tenant run within what it has if the daemon is gone, unless it is suspended.

        The daemon repeats a pending grant, so silence means that it has stopped.
        """
        grant, asks = self._group.grant, self._group.asks
        if self._waiting_since is None and (grant.answered < asks or grant.is_pending):
            self._waiting_since = now
        if self._daemon is None or now - (self._waiting_since or now) > 2 * STUCK_SECONDS:
            held = int(self._rejoin.is_suspended)
            self._group.grant = grant._replace(answered=asks, promised=grant.budget, held=held)

    def _report(self, now: float) -> None:
        if self._daemon is None:
            return
        if not self._unsent and (report := self._server.due_report(now, [self._parent])):
            self._unsent = messages.encode(report)
        if self._unsent:
            with contextlib.suppress(OSError):  # If the daemon has gone, reading finds out why.
                self._unsent = self._unsent[self._daemon.send(self._unsent, NONBLOCKING) :]


def main(fds: list[int], path: str, parent: int, rejoin: str) -> None:
    TenantAgent(fds, path, parent, rejoin).run()
