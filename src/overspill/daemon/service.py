"""The daemon's socket and its clock."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import resource
import signal
import socket
import stat
import threading
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, cast

from overspill._base.errors import ArgumentError, OverspillError
from overspill.daemon.devices import Device
from overspill.daemon.requests import Desk
from overspill.quota import protocol
from overspill.quota.client import peer_of
from overspill.quota.protocol import Error, ProtocolError, Reply

_TICK, _SAMPLE_SECONDS = 0.05, 0.25
_SILENT_STRANGER_SECONDS = 10.0
_MOST_CONNECTIONS_OF_A_USER = 1024
_PAUSE_PER_THOUGHT = 2  # deciding takes at most a third of the daemon's time


@contextlib.contextmanager
def listening_at(path: Path) -> Iterator[socket.socket]:
    """Any user may connect. The folder's permissions say who can reach it."""
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            stack.callback(os.close, lock := os.open(f"{path}.lock", flags, 0o600))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove_stale(path)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(bytes(path))
            stack.callback(path.unlink, missing_ok=True)
            path.chmod(0o666)
            listener.listen(socket.SOMAXCONN)
        except BlockingIOError:
            raise OverspillError(
                f"A daemon is running at {path} already. Stop it, or give another --socket."
            ) from None
        except OSError as error:
            raise ArgumentError(
                f"Cannot listen at {path}: {error.strerror or error}. Give --socket a path in a "
                "folder that you can write to."
            ) from None
        yield listener


def _remove_stale(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise OSError("something that is no socket is there")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        with contextlib.suppress(ConnectionRefusedError):
            probe.connect(bytes(path))
            raise BlockingIOError
    path.unlink()


class Service:
    def __init__(self, desk: Desk) -> None:
        self.desk = desk
        self.connections: Counter[int] = Counter()
        self.loop = asyncio.new_event_loop()
        self._is_due = False
        self._rests_until = 0.0

    def run(
        self,
        listener: socket.socket,
        on_ready: Callable[[], None],
        beside: Coroutine[None, None, object] | None = None,
    ) -> None:
        """Until SIGINT or SIGTERM, or until what runs `beside` it fails."""
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        loop = self.loop
        life = loop.create_task(beside or asyncio.Event().wait())
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, life.cancel)
        server = loop.create_unix_server(lambda: _Connection(self), sock=listener, backlog=4096)
        loop.run_until_complete(server)
        for device in self.desk.devices:
            threading.Thread(target=self._watch_card, args=(device,), daemon=True).start()
        loop.call_soon(self._tick)
        on_ready()
        with contextlib.suppress(asyncio.CancelledError):
            loop.run_until_complete(life)

    def status(self) -> dict[str, Any]:
        """For another thread."""

        async def read() -> dict[str, Any]:
            return self.desk.status(time.monotonic())

        return asyncio.run_coroutine_threadsafe(read(), self.loop).result()

    def decide_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            rest = self._rests_until - time.monotonic()
            self.loop.call_later(rest if rest > 1e-3 else 0, self._decide)

    def _decide(self) -> None:
        self._is_due, start = False, time.thread_time()
        self.desk.decide(time.monotonic())
        self._rests_until = time.monotonic() + _PAUSE_PER_THOUGHT * (time.thread_time() - start)

    def _tick(self) -> None:
        self.loop.call_later(_TICK, self._tick)
        self.decide_soon()

    def _watch_card(self, device: Device) -> None:
        """In a thread, since a sick GPU makes NVML hang."""
        while read_used := device.hardware.read_used:
            if (used := read_used()) is not None:
                self.loop.call_soon_threadsafe(device.pool.note_used, used)
            time.sleep(_SAMPLE_SECONDS)


class _Connection(asyncio.Protocol):
    def __init__(self, service: Service) -> None:
        self.pid = self.user = -1
        self._service = service
        self._unread = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.pid, self.user = peer_of(transport.get_extra_info("socket"))
        self._service.connections[self.user] += 1
        self._timer = self._service.loop.call_later(_SILENT_STRANGER_SECONDS, self._check_purpose)
        if self._service.connections[self.user] > _MOST_CONNECTIONS_OF_A_USER:
            most = f"{_MOST_CONNECTIONS_OF_A_USER:,}"
            self._refuse(OverspillError(f"A user may have {most} connections. End some tenants."))

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._service.connections[self.user] -= 1
        self._service.desk.leave(self, time.monotonic())
        self._service.decide_soon()

    def data_received(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        if len(self._unread) >= protocol.LONGEST_REQUEST:
            lines.append(self._unread)
        try:
            for line in lines:
                if len(line) >= protocol.LONGEST_REQUEST:
                    raise ProtocolError(f"A message may have {protocol.LONGEST_REQUEST:,} bytes.")
                request = protocol.decode_request(line)
                if self.is_congested() and not isinstance(request, protocol.Report):
                    raise ProtocolError("Read each answer before you ask again.")
                self._service.desk.handle(self, request, time.monotonic())
        except OverspillError as error:
            self._refuse(error)
        self._service.decide_soon()

    def send(self, reply: Reply) -> None:
        if not self._transport.is_closing():
            self._transport.write(protocol.encode(reply))
        if isinstance(reply, Error):
            self._transport.close()

    def is_congested(self) -> bool:
        return self._transport.get_write_buffer_size() > 0

    def _refuse(self, error: OverspillError) -> None:
        self.send(Error.of(error))
        self._service.desk.leave(self, time.monotonic())

    def _check_purpose(self) -> None:
        if self._service.desk.knows(self):
            self._timer = self._service.loop.call_later(
                _SILENT_STRANGER_SECONDS, self._check_purpose
            )
        else:
            self._transport.abort()
