"""This module finds the daemon's socket, and sends requests to it."""

import contextlib
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from overspill._base.errors import ArgumentError, OverspillError, warn
from overspill.memory import spill
from overspill.quota import messages
from overspill.quota.protocol import LONGEST_REPLY, LONGEST_REQUEST

Expected = TypeVar("Expected")
SocketPath = str | os.PathLike[str] | None

LONGEST_PATH = 107

_SYSTEM_SOCKET = Path("/run/overspill/daemon.sock")
_TIMEOUT_SECONDS, _RETRY_SECONDS = 10.0, 0.2
_CREDENTIALS = struct.Struct("iII")


class NoDaemonError(OverspillError):
    """No daemon listens at the socket, or it ended before it answered."""


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """Return the process and the user at the other end of a Unix socket, as the kernel says."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(credentials)
    return pid, user


def socket_paths(given: SocketPath) -> list[Path]:
    """Return where a daemon may listen, the machine's own first. A new daemon takes the last."""
    if chosen := given or os.environ.get("OVERSPILL_SOCKET"):
        path = Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111
        if len(bytes(path)) > LONGEST_PATH:
            raise ArgumentError(
                f"The socket's path {path} is over the {LONGEST_PATH} bytes that Linux allows. "
                "Choose a shorter one."
            )
        return [path]
    if os.geteuid() != 0:
        with contextlib.suppress(RuntimeError):  # A container's user may have no home folder.
            runtime = Path(os.environ.get("XDG_RUNTIME_DIR", ""))
            folder = runtime / "overspill" if runtime.is_absolute() else spill.cache_folder()
            return [_SYSTEM_SOCKET, folder / _SYSTEM_SOCKET.name]
    return [_SYSTEM_SOCKET]


class DaemonClient(contextlib.AbstractContextManager["DaemonClient"]):
    def __init__(self, path: SocketPath = None, note: Callable[[str], None] = warn) -> None:
        self._note, self._is_queued = note, False
        self._connect(socket_paths(path))

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def ask(self, request: messages.Request, expected: type[Expected]) -> Expected:
        self.send(request)
        while isinstance(reply := self.receive(), messages.QueuedReply):
            if isinstance(request, messages.JoinRequest):
                if not self._is_queued:
                    self._note(f"{reply.message} Waiting.")
                self._is_queued = True
                self.connection.settimeout(None)
        if not isinstance(reply, expected):
            raise messages.ProtocolError(f"The daemon at {self.path} gave an unexpected answer.")
        return reply

    def join(self, request: messages.JoinRequest) -> messages.AdmittedReply:
        """Wait to be admitted. Once queued, a request also waits for a restarted daemon."""
        while True:
            try:
                if self._is_queued:
                    self.connection.close()
                    time.sleep(_RETRY_SECONDS)
                    self._connect([self.path])
                return self.ask(request, messages.AdmittedReply)
            except NoDaemonError:
                if not self._is_queued:
                    raise

    def send(self, request: messages.Request) -> None:
        if len(line := messages.encode(request)) > LONGEST_REQUEST:
            raise ArgumentError("The request is too long for the daemon. Shorten its arguments.")
        # A daemon that closes the connection at once has left its reason to be read.
        with self._explaining_failures(), contextlib.suppress(BrokenPipeError):
            self.connection.sendall(line, socket.MSG_NOSIGNAL)

    def receive(self) -> object:
        """Return one reply. Nothing past its line is read, since an agent may take the socket."""
        line = bytearray()
        with self._explaining_failures():
            while not line.endswith(b"\n") and len(line) <= LONGEST_REPLY:
                if not (waiting := self.connection.recv(1 << 16, socket.MSG_PEEK)):
                    raise ConnectionError
                line += self.connection.recv(waiting.find(b"\n") + 1 or len(waiting))
        if isinstance(reply := messages.decode(bytes(line), messages.REPLIES), messages.ErrorReply):
            raise reply.exception()
        return reply

    def _connect(self, paths: list[Path]) -> None:
        barred = ""
        for self.path in paths:
            self.connection = socket.socket(socket.AF_UNIX)
            self.connection.settimeout(_TIMEOUT_SECONDS)
            try:
                return self.connection.connect(bytes(self.path))
            except OSError as error:
                self.connection.close()
                if isinstance(error, PermissionError | BlockingIOError):
                    barred = f"Cannot reach the daemon at {self.path}: {error.strerror}."
        if barred:
            raise OverspillError(f"{barred} Ask its administrator.")
        raise NoDaemonError(
            f"No daemon is running at {' or '.join(map(str, paths))}. Start one with overspill "
            "daemon, or name its socket with --socket or OVERSPILL_SOCKET."
        )

    @contextlib.contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise OverspillError(
                f"The daemon at {self.path} gave no answer within {_TIMEOUT_SECONDS:g} s. See "
                "whether it is stopped."
            ) from None
        except ConnectionError:
            raise NoDaemonError(
                f"The daemon at {self.path} ended before it answered. Try again."
            ) from None
