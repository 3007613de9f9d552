"""This module holds a container's agent, which runs in the daemon as the image may lack Python.

Its sockets are in a folder that only that container mounts, so whoever connects is that tenant.
They carry usage and grants, and nothing that names a tenant or a quota.
"""

import asyncio
import os
import socket
import time
from pathlib import Path

from overspill.daemon.kubernetes.state_folder import (
    AGENT_SOCKET,
    PLACEMENT_SOCKET,
    ContainerAllocation,
)
from overspill.daemon.service import DaemonService, open_listener
from overspill.launcher.server import PlacementServer
from overspill.policy.quotas.lease import UNLIMITED, Grant
from overspill.quota import messages
from overspill.quota.agent import LeaseServer


class ContainerAgent:
    """An agent listens while its allocation exists, but holds a quota only once it is admitted."""

    def __init__(
        self, allocation: ContainerAllocation, folder: Path, service: DaemonService
    ) -> None:
        self.pid, self.user = 0, os.geteuid()
        self.allocation, self.number = allocation, allocation.number
        self.units = frozenset(allocation.units)
        self.is_expected = True  # Its container may yet start, or start again.
        self.is_admitted = self._has_grant = False
        self.admission: asyncio.Future[None] | None = None  # This is set while it waits to join.
        self.created_at = self.needed_at = time.monotonic()
        self._service = service
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
        self._server = LeaseServer(
            open_listener(folder / AGENT_SOCKET, socket.SOCK_SEQPACKET), None
        )
        self._placer = PlacementServer(open_listener(folder / PLACEMENT_SOCKET, socket.SOCK_STREAM))
        self._placer.start()
        service.loop.add_reader(self._server.selector, self._on_readable)

    @property
    def is_running(self) -> bool:
        return bool(self._server.processes)

    async def join(self) -> None:
        """Join as any new tenant does, or raise the refusal."""
        name, gpu, quota = self.allocation.name, self.allocation.gpu, self.allocation.quota
        self.admission = self._service.loop.create_future()
        try:
            self._service.handle(self, messages.JoinRequest(None, name, str(quota), [gpu]))
            await self.admission
        finally:
            self.admission = None

    def rejoin(self) -> None:
        """Join as a tenant that was promised its quota before."""
        name, gpu, quota = self.allocation.name, self.allocation.gpu, self.allocation.quota
        usage = self._server.group.usage()
        request = messages.RejoinRequest(name, gpu, quota, True, UNLIMITED, False, usage)
        self._service.handle(self, request)
        self.exchange()

    def leave(self) -> None:
        self._service.remove(self)
        self.is_admitted = self._has_grant = False
        self._server.group.grant, self._server.last_report = Grant(), None

    def close(self) -> None:
        self.leave()
        self._service.loop.remove_reader(self._server.selector)
        self._server.close()
        self._placer.stop()

    def exchange(self) -> None:
        """Pass the grant on to the processes, and their usage on to the request handler."""
        if self.is_admitted:
            now = time.monotonic()
            if self._has_grant:
                self._server.send_grants(now)
            if report := self._server.due_report(now, []):
                self._service.handle(self, report)

    def send(self, reply: messages.Reply) -> None:
        if isinstance(reply, messages.GrantReply):
            self._server.group.grant, self._has_grant = reply.grant, True
            self._service.loop.call_soon(self.exchange)
        self.is_admitted |= isinstance(reply, messages.AdmittedReply)
        if self.admission and not self.admission.done():
            if isinstance(reply, messages.ErrorReply):
                self.admission.set_exception(reply.exception())
            elif self.is_admitted:
                self.admission.set_result(None)

    def is_congested(self) -> bool:
        return False

    def _on_readable(self) -> None:
        self._server.poll()
        self.exchange()
