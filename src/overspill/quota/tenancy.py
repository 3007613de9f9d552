"""Becoming a tenant: being admitted, and starting the agent that speaks for it from then on."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from overspill._base.errors import ArgumentError, OverspillError, UnsupportedError, warn
from overspill._base.sizes import Size, parse_size
from overspill.launcher.settings import PREFIX, Settings
from overspill.machine.quick_facts import ROOT, VISIBLE, is_container
from overspill.quota import protocol
from overspill.quota.client import Client, NoDaemonError
from overspill.quota.helpers import Helper, Spawned
from overspill.quota.lease import CPU_AGENT, Lease
from overspill.quota.protocol import CPU, Admitted, Join, ProtocolError, Queued
from overspill.quota.uuids import gpu_uuids

_GPU_AGENT = PREFIX + "GPU_AGENT"
_LIKELY_BUDGET_IN_QUOTAS = 8
_FAREWELL_SECONDS = 5.0
_RETRY_SECONDS = 0.2


def is_tenant(*, on_cpu: bool) -> bool:
    return (CPU_AGENT if on_cpu else _GPU_AGENT) in os.environ


def gpu_environment(gpu: str, agent: str, pool: int, quota: int) -> dict[str, str]:
    return {
        VISIBLE: gpu,
        _GPU_AGENT: agent,
        PREFIX + "GPU": gpu.removeprefix("GPU-").replace("-", "").lower(),
        PREFIX + "LIKELY_BUDGET": str(min(pool, _LIKELY_BUDGET_IN_QUOTAS * quota or pool)),
    }


@dataclass(frozen=True, slots=True)
class Application:
    quota: Size | None = None
    name: str | None = None
    gpu: str | None = None
    waits: bool = False
    socket: str | os.PathLike[str] | None = None
    note: Callable[[str], None] = warn
    helper: Helper = Spawned

    def __post_init__(self) -> None:
        if self.quota is not None:
            parse_size(self.quota, name="quota")
        if self.name is not None and not isinstance(self.name, str):
            raise ArgumentError(f"name= takes a string, not {self.name!r}.")
        if self.name is not None:
            protocol.check_name(self.name)

    @property
    def needs_daemon(self) -> bool:
        return self.waits or (self.quota, self.name, self.gpu, self.socket) != (None,) * 4

    def submit(
        self, program: str, settings: Settings, environment: Mapping[str, str], has_driver: bool
    ) -> Tenancy | None:
        """For a whole program. One that asked for nothing of the daemon can do without it."""
        try:
            client = Client(self.socket)
            request = self._request(program, self._devices(environment, has_driver))
            if settings.host_limit is not None:
                request = replace(request, host_limit=settings.host_limit)
            tenancy = Tenancy(client, request, self.note, self.helper)
        except NoDaemonError:
            if self.needs_daemon:
                raise
            return None
        except UnsupportedError as error:
            if self.needs_daemon:
                raise UnsupportedError(f"{error} Choose one of those, or do without it.") from None
            self.note(f"{error} The program runs as no tenant.")
            return None
        except OverspillError as error:
            if not self.needs_daemon:
                error.args = (f"{error} With --no-daemon, the program runs as no tenant.",)
            raise
        if request.devices != [CPU] and not tenancy.is_on_gpu:
            self.note("The daemon serves no GPU, so the quota is of RAM, and binds no GPU memory.")
        return tenancy

    def lease_or_share(self, device: str) -> Lease | None:
        """For one space of the library: a tenant that ends with it, if one was asked for. Else a
        part of the tenant that the process belongs to, whose interposer has a GPU's pages."""
        if not self.needs_daemon:
            return Lease.inherited() if device == CPU else None
        if is_tenant(on_cpu=device == CPU):
            raise ArgumentError(
                "This process is a tenant already, and its quota covers this too. Drop quota= and "
                "name=."
            )
        request = replace(self._request(sys.argv[0], [device]), has_gate=device == CPU)
        with Tenancy(Client(self.socket), request, self.note, self.helper) as tenancy:
            return Lease(tenancy.agent, has_gate=request.has_gate)

    def _request(self, program: str, devices: list[str] | None) -> Join:
        return Join(
            name=self.name,
            program=Path(program).name[: protocol.LONGEST_NAME // 2],
            quota=None if self.quota is None else str(self.quota),
            devices=devices,
            waits=self.waits,
        )

    def _devices(self, environment: Mapping[str, str], has_driver: bool) -> list[str] | None:
        """By UUID where NVML can say, since a container numbers its GPUs anew."""
        if self.gpu is not None and self.gpu.strip().lower() == CPU:
            return [CPU]
        told = environment.get(VISIBLE) if self.gpu is None else self.gpu
        if self.gpu is None and (not has_driver or told in ("", "-1")):
            return [CPU]
        if told is None and not is_container(ROOT):
            return None
        uuids = {str(index): uuid for index, uuid in enumerate(gpu_uuids(self.helper))}
        if told is None:
            return [*uuids.values(), CPU] if uuids else None
        words = [word.strip() for word in told.split(",")]
        return [uuids.get(word, word) for word in words] + [CPU] * (self.gpu is None)


class Tenancy:
    """It lasts while this is open, and for as long after as a process of it holds memory."""

    def __init__(
        self, client: Client, request: Join, note: Callable[[str], None], helper: Helper
    ) -> None:
        client, self._admitted = _be_admitted(client, request, note)
        self.name, self.is_on_gpu = self._admitted.name, self._admitted.device != CPU
        self.agent = f"overspill-{secrets.token_hex(12)}"
        self._lifeline, far_end = socket.socketpair()
        with client, far_end, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind("\0" + self.agent)
            listener.listen(socket.SOMAXCONN)
            brief = {
                "fds": [client.connection.fileno(), listener.fileno(), far_end.fileno()],
                "path": str(client.path),
                "pid": os.getpid(),
                "standing": {
                    "name": self.name,
                    "device": self._admitted.device,
                    "quota": self._admitted.quota,
                    "has_gate": request.has_gate,
                    "host_limit": request.host_limit,
                },
            }
            try:  # no thread, since a held thread of ours might have the GIL
                self._process = helper("overspill.quota.agent:main", brief)
            except OSError as error:
                raise OverspillError(
                    f"Cannot start the tenant's agent: {error.strerror}."
                ) from None
        os.register_at_fork(after_in_child=self._lifeline.close)

    def __enter__(self) -> Tenancy:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def environment(self) -> dict[str, str]:
        if (device := self._admitted.device) == CPU:
            return {CPU_AGENT: self.agent}
        return gpu_environment(device, self.agent, self._admitted.pool, self._admitted.quota)

    def close(self) -> None:
        """When it returns, the quota is free again, unless a process still holds memory."""
        with self._lifeline, contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
            self._lifeline.settimeout(_FAREWELL_SECONDS)
            self._lifeline.recv(1)
        threading.Thread(target=self._process.wait, name="overspill", daemon=True).start()


def _be_admitted(
    client: Client, request: Join, note: Callable[[str], None]
) -> tuple[Client, Admitted]:
    """One who waits in the queue also waits for a new daemon."""
    is_queued = False
    while True:
        try:
            client.send(request)
            while isinstance(reply := client.receive(), Queued):
                if not is_queued:
                    note(f"{reply.message} Waiting.")
                is_queued = True
                client.connection.settimeout(None)
            if not isinstance(reply, Admitted):
                raise ProtocolError(f"The daemon at {client.path} answered out of turn.")
            return client, reply
        except BaseException as error:
            client.connection.close()
            if not (is_queued and isinstance(error, NoDaemonError)):
                raise
        while client.connection.fileno() < 0:
            time.sleep(_RETRY_SECONDS)
            with contextlib.suppress(NoDaemonError):
                client = Client(client.path)
