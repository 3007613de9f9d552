"""A tenant's agent: it sums up its processes for the daemon, and divides the terms among them.

It keeps the terms while there is no daemon, and rejoins the next one.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from overspill.policy.quotas.lease import Terms, Usage
from overspill.policy.quotas.tenant import PATIENCE
from overspill.quota import protocol
from overspill.quota.processes import AT_ONCE, Processes
from overspill.quota.protocol import Admitted, Error, Offer, ProtocolError, Rejoin, Report

_TICK, _HEARTBEAT, _AFTER_A_REFUSAL = 0.1, 0.25, 2.0


class Agent:
    def __init__(self, brief: Mapping[str, Any]) -> None:
        daemon, listener, self._lifeline = (socket.socket(fileno=n) for n in brief["fds"])
        self._path, self._first_pid = brief["path"], brief["pid"]
        self._standing = Rejoin(**brief["standing"], is_suspended=False, usage=Usage())
        self._selector = selectors.DefaultSelector()
        self._processes = Processes(listener, self._watch, self._selector.unregister, _is_ours)
        self._household = self._processes.household
        self._daemon: socket.socket | None = None
        self._unread = self._unsent = b""
        self._sent: Report | None = None
        self._sent_at = self._tried_at = 0.0
        self._asked_at: float | None = None
        self._is_wanted = True
        self._watch(self._lifeline, self._be_dismissed)
        self._link(daemon)

    def run(self) -> None:
        while self._is_wanted or self._processes:
            for key, _ in self._selector.select(_TICK):
                key.data()
            now = time.monotonic()
            if self._daemon is None and now - self._tried_at >= _TICK:
                self._rejoin(now)
            self._answer_if_the_daemon_does_not(now)
            self._processes.pass_terms_on(now)
            self._report(now)
        self._unlink()
        self._lifeline.close()

    def _watch(self, connection: socket.socket, on_readable: Callable[[], None]) -> None:
        self._selector.register(connection, selectors.EVENT_READ, on_readable)

    def _be_dismissed(self) -> None:
        """Whoever started us waits for a byte, or for our end."""
        self._selector.unregister(self._lifeline)
        self._is_wanted = False
        self._processes.catch_up()
        if self._processes:
            with contextlib.suppress(OSError):
                self._lifeline.send(b"\0", AT_ONCE)

    def _link(self, daemon: socket.socket) -> None:
        daemon.setblocking(False)
        self._daemon, self._unread, self._unsent, self._sent = daemon, b"", b"", None
        self._watch(daemon, self._hear_daemon)

    def _unlink(self) -> None:
        if self._daemon is not None:
            self._selector.unregister(self._daemon)
            self._daemon.close()
            self._daemon = None
        self._household.terms = self._household.terms._replace(serial=0)

    def _rejoin(self, now: float) -> None:
        self._tried_at, daemon = now, socket.socket(socket.AF_UNIX)
        daemon.setblocking(False)
        if daemon.connect_ex(self._path):
            daemon.close()
            return
        self._link(daemon)
        self._unsent = protocol.encode(replace(self._standing, usage=self._household.usage()))

    def _hear_daemon(self) -> None:
        if self._daemon is None:
            return
        try:
            if not (received := self._daemon.recv(1 << 16)):
                raise ConnectionError
            *lines, self._unread = (self._unread + received).split(b"\n")
            for reply in map(protocol.decode_reply, lines):
                if isinstance(reply, Admitted):
                    self._standing = replace(self._standing, name=reply.name)
                elif isinstance(reply, Offer):
                    self._take(reply)
                elif isinstance(reply, Error):
                    raise ProtocolError(reply.message)
        except BlockingIOError:
            pass
        except OSError:
            self._unlink()
        except ProtocolError:  # this daemon will not have the tenant, so it cannot resume it
            self._standing = replace(self._standing, is_suspended=False)
            self._tried_at = time.monotonic() + _AFTER_A_REFUSAL
            self._unlink()

    def _take(self, offer: Offer) -> None:
        self._standing = replace(self._standing, quota=offer.quota, is_suspended=offer.is_suspended)
        self._household.terms, self._asked_at = offer.terms, None

    def _answer_if_the_daemon_does_not(self, now: float) -> None:
        """Then the tenant runs within what it has, and waits for nothing but a resume."""
        household = self._household
        terms = household.terms
        if self._asked_at is None and (terms.answered < household.asks or _awaits(terms)):
            self._asked_at = now
        is_overdue = self._asked_at is not None and now - self._asked_at > 2 * PATIENCE
        if self._daemon is None or is_overdue:
            held = int(self._standing.is_suspended)
            household.terms = terms._replace(
                answered=household.asks, promised=terms.budget, held=held
            )

    def _report(self, now: float) -> None:
        report = self._processes.report()
        report = replace(report, pids=report.pids or [self._first_pid])
        if self._daemon is None:
            return
        if not self._unsent and (report != self._sent or now - self._sent_at >= _HEARTBEAT):
            self._unsent, self._sent, self._sent_at = protocol.encode(report), report, now
        try:
            if self._unsent:
                self._unsent = self._unsent[self._daemon.send(self._unsent, AT_ONCE) :]
        except OSError:  # if the daemon has gone, reading tells of that, and perhaps why
            pass


def _is_ours(user: int) -> bool:
    """An abstract socket has no permissions."""
    return os.geteuid() in (user, 0)


def _awaits(terms: Terms) -> bool:
    """The daemon repeats itself to a tenant that waits, so silence means that it has stopped."""
    return bool(terms.held) or terms.promised > terms.budget


def main(brief: Mapping[str, Any]) -> None:
    Agent(brief).run()
