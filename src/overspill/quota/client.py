"""Finding the daemon, and talking to it."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from overspill._base.errors import ArgumentError, OverspillError
from overspill.memory import spill
from overspill.quota import protocol
from overspill.quota.protocol import Error, ProtocolError, Queued, Reply, Request

Expected = TypeVar("Expected")

VARIABLE = "OVERSPILL_SOCKET"
SYSTEM_SOCKET = Path("/run/overspill/daemon.sock")
PATIENCE = 10.0
LONGEST_PATH = 107

_CREDENTIALS = struct.Struct("iII")


class NoDaemonError(OverspillError):
    pass


def peer_of(connection: Any) -> tuple[int, int]:
    """The process and the user at the other end of a Unix socket, as the kernel knows them."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(credentials)
    return pid, user


def socket_paths(given: str | os.PathLike[str] | None) -> list[Path]:
    """Where a daemon may be, the machine's own first. One that starts takes the last."""
    if chosen := given or os.environ.get(VARIABLE):
        path = Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111
        if len(bytes(path)) > LONGEST_PATH:
            raise ArgumentError(
                f"The socket's path {path} is over the {LONGEST_PATH} bytes that Linux allows. "
                "Choose a shorter one."
            )
        return [path]
    paths = [SYSTEM_SOCKET]
    with contextlib.suppress(RuntimeError):  # a container's user may have no home
        runtime = Path(os.environ.get("XDG_RUNTIME_DIR", ""))
        folder = runtime / "overspill" if runtime.is_absolute() else spill.cache_folder()
        paths += [folder / SYSTEM_SOCKET.name] * (os.geteuid() != 0)
    return paths


class Client:
    def __init__(self, given: str | os.PathLike[str] | None = None) -> None:
        paths, barred = socket_paths(given), ""
        for self.path in paths:
            self.connection = socket.socket(socket.AF_UNIX)
            self.connection.settimeout(PATIENCE)
            try:
                self.connection.connect(bytes(self.path))
                return
            except OSError as error:
                self.connection.close()
                if isinstance(error, PermissionError | BlockingIOError):
                    barred = f"Cannot reach the daemon at {self.path}: {error.strerror}."
        if barred:
            raise OverspillError(f"{barred} Ask its administrator.")
        raise NoDaemonError(
            f"No daemon is running at {' or '.join(map(str, paths))}. Start one with overspill "
            f"daemon, or name its socket with --socket or {VARIABLE}."
        )

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def ask(self, request: Request, expected: type[Expected]) -> Expected:
        self.send(request)
        while isinstance(reply := self.receive(), Queued):
            pass
        if not isinstance(reply, expected):
            raise ProtocolError(f"The daemon at {self.path} gave an answer of the wrong kind.")
        return reply

    def send(self, request: Request) -> None:
        if len(line := protocol.encode(request)) > protocol.LONGEST_REQUEST:
            raise ArgumentError("The request is too long for the daemon. Shorten its arguments.")
        # A daemon that turns us away at once has left its reason to be read.
        with self._failures(), contextlib.suppress(BrokenPipeError):
            self.connection.sendall(line, socket.MSG_NOSIGNAL)

    def receive(self) -> Reply:
        """It reads no further than the line's end, since an agent may take the socket over."""
        line = bytearray()
        with self._failures():
            while not line.endswith(b"\n") and len(line) <= protocol.LONGEST_REPLY:
                if not (waiting := self.connection.recv(1 << 16, socket.MSG_PEEK)):
                    raise ConnectionError
                line += self.connection.recv(waiting.find(b"\n") + 1 or len(waiting))
        if isinstance(reply := protocol.decode_reply(bytes(line)), Error):
            raise reply.exception()
        return reply

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise OverspillError(
                f"The daemon at {self.path} gave no answer within {PATIENCE:g} s. See whether it "
                "is stopped."
            ) from None
        except ConnectionError:
            raise NoDaemonError(
                f"The daemon at {self.path} ended before it answered. Try again."
            ) from None
