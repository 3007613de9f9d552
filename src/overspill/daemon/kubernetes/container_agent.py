"""A container's agent, which lives in the daemon since the container may have no Python.

Its sockets are in a folder that only that container has, so whoever calls is that tenant. They
carry usage and terms, and nothing that names a tenant or a quota.
"""

from __future__ import annotations

import asyncio
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

from overspill.daemon.kubernetes.container_spec import AGENT, HEAT
from overspill.daemon.kubernetes.records import Allocation
from overspill.daemon.service import Service
from overspill.launcher.server import Placer
from overspill.policy.quotas.lease import UNLIMITED, Terms
from overspill.quota.processes import Processes
from overspill.quota.protocol import Admitted, Error, Join, Offer, Rejoin, Reply, Report, Request

_HEARTBEAT = 0.25


class Lodger:
    """It always listens, but is a tenant only while it is seated. To the desk it is a caller."""

    def __init__(self, allocation: Allocation, folder: Path, service: Service) -> None:
        self.pid, self.user = 0, os.geteuid()
        self.allocation = allocation
        self.units = frozenset(allocation.units)
        self.is_expected = True
        """Whether its container may yet start, or start again."""
        self.made_at = self.needed_at = time.monotonic()
        self._service = service
        self._admission: asyncio.Future[None] | None = None
        self._is_admitted = self._has_terms = False
        self._sent: Report | None = None
        self._sent_at = 0.0
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
        agent = _listen(folder / AGENT, socket.SOCK_SEQPACKET)
        self._placer = Placer(_listen(folder / HEAT, socket.SOCK_STREAM))
        self._placer.start()
        self._processes = Processes(agent, self._watch, service.loop.remove_reader, lambda _: True)

    @property
    def is_running(self) -> bool:
        return bool(self._processes)

    @property
    def is_applying(self) -> bool:
        return self._admission is not None

    @property
    def is_seated(self) -> bool:
        return self._is_admitted or self.is_applying

    async def apply(self) -> None:
        """As any new tenant does. It raises the refusal."""
        allocation = self.allocation
        self._admission = self._service.loop.create_future()
        try:
            self._tell(Join(None, allocation.name, str(allocation.quota), [allocation.gpu]))
            await self._admission
        finally:
            self._admission = None

    def seat(self) -> None:
        """As a tenant that was promised its quota before."""
        allocation, usage = self.allocation, self._processes.household.usage()
        name, gpu, quota = allocation.name, allocation.gpu, allocation.quota
        self._tell(Rejoin(name, gpu, quota, True, UNLIMITED, is_suspended=False, usage=usage))
        self.exchange()

    def unseat(self) -> None:
        self._service.desk.leave(self, time.monotonic())
        self._service.decide_soon()
        self._is_admitted = self._has_terms = False
        self._processes.household.terms, self._sent = Terms(), None

    def close(self) -> None:
        self.unseat()
        self._processes.close()
        self._placer.stop()

    def exchange(self) -> None:
        """Terms go to the processes, and their usage to the desk."""
        if not self._is_admitted:
            return
        now = time.monotonic()
        if self._has_terms:
            self._processes.pass_terms_on(now)
        if (report := self._processes.report()) != self._sent or now - self._sent_at >= _HEARTBEAT:
            self._sent, self._sent_at = report, now
            self._tell(report)

    def send(self, reply: Reply) -> None:
        is_awaited = self._admission is not None and not self._admission.done()
        if isinstance(reply, Offer):
            self._processes.household.terms, self._has_terms = reply.terms, True
            self._service.loop.call_soon(self.exchange)
        elif isinstance(reply, Admitted):
            self._is_admitted = True
            if self._admission and is_awaited:
                self._admission.set_result(None)
        elif isinstance(reply, Error) and self._admission and is_awaited:
            self._admission.set_exception(reply.exception())

    def is_congested(self) -> bool:
        return False

    def _tell(self, request: Request) -> None:
        self._service.desk.handle(self, request, time.monotonic())
        self._service.decide_soon()

    def _watch(self, connection: socket.socket, on_readable: Callable[[], None]) -> None:
        def hear() -> None:
            on_readable()
            self.exchange()

        self._service.loop.add_reader(connection, hear)


def _listen(path: Path, kind: int) -> socket.socket:
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX, kind)
    listener.bind(bytes(path))
    path.chmod(0o666)
    listener.listen(socket.SOMAXCONN)
    return listener
