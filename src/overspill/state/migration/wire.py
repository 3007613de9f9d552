"""Messages: two lengths, a JSON object with a type, and bytes. See docs/migration.md."""

from __future__ import annotations

import contextlib
import json
import socket
import struct
from typing import Any

import numpy as np

from overspill._base.errors import MigrationError
from overspill.state.job.device_io import Buffer
from overspill.state.job.schema import MalformedError, require

VERSION = 1
NOTHING: Buffer = np.empty(0, np.uint8)

Message = dict[str, Any]

_LENGTHS = struct.Struct("<IQ")
_LONGEST_TEXT = 1 << 28
_PIECE = 1 << 20  # the timeout is for each


class PeerError(MigrationError):
    """The other side gave up, and said why."""


class Wire:
    def __init__(self, connection: socket.socket, peer: str) -> None:
        self._connection, self._peer = connection, peer

    def send(self, kind: str, payload: Buffer = NOTHING, **fields: Any) -> None:
        text = json.dumps({"type": kind, **fields}).encode()
        for data in (memoryview(_LENGTHS.pack(len(text), len(payload)) + text), payload.data):
            for start in range(0, len(data), _PIECE):
                self._connection.sendall(data[start : start + _PIECE])

    def receive(self, buffer: Buffer = NOTHING) -> tuple[Message, Buffer]:
        """The payload is the start of the buffer, and must fit it."""
        text_bytes, size = _LENGTHS.unpack(self._fill(np.empty(_LENGTHS.size, np.uint8)).data)
        require(text_bytes <= _LONGEST_TEXT and size <= len(buffer), "a message's length")
        try:
            message = json.loads(self._fill(np.empty(text_bytes, np.uint8)).tobytes())
            kind = message["type"]
        except (KeyError, RecursionError, TypeError, ValueError):
            raise MalformedError("a message cannot be read") from None
        if kind == "error":
            raise PeerError(f"The {self._peer} gave up: {message.get('reason')!s:.2000}")
        return message, self._fill(buffer[:size])

    def give_up(self, reason: str) -> None:
        with contextlib.suppress(OSError):
            self._connection.settimeout(1)
            self.send("error", reason=reason)

    def interrupt(self) -> None:
        """From any thread."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._connection, socket.SHUT_RDWR)  # beneath TLS

    def close(self) -> None:
        self._connection.close()

    def broken(self, error: OSError | MalformedError) -> str:
        if isinstance(error, MalformedError):
            return f"The {self._peer} does not speak Overspill's protocol: {error}"
        if isinstance(error, TimeoutError):
            return f"The {self._peer} was silent for {self._connection.gettimeout():g} s"
        return f"The connection to the {self._peer} broke: {error.strerror or error}"

    def _fill(self, buffer: Buffer) -> Buffer:
        rest = buffer.data
        while rest:
            if not (count := self._connection.recv_into(rest)):
                raise ConnectionError("it was closed")
            rest = rest[count:]
        return buffer
