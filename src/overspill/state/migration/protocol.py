"""A message is two lengths, a JSON object with a type, and a payload. See docs/migration.md."""

import contextlib
import socket
import struct
from typing import Any

import numpy as np
from msgspec import Struct

from overspill._base.errors import MigrationError
from overspill.state.job import schema
from overspill.state.job.items import Buffer
from overspill.state.job.pages import PageRun
from overspill.state.job.schema import HexSeed, MalformedError, Schema

VERSION = 1
NO_PAYLOAD: Buffer = np.empty(0, np.uint8)

_LENGTHS = struct.Struct("<IQ")
_MAX_TEXT_BYTES = 1 << 28
_SEND_BYTES = 1 << 20  # The socket's timeout applies to each piece of this size.


class PeerError(MigrationError):
    """The other side gave up, and said why."""


class MigrationMessage(Struct):
    """This is a message as it was received. It has only the fields that belong to its type."""

    type: str
    version: Any = None
    seed: HexSeed | None = None
    state: Schema | None = None
    runs: list[PageRun] | None = None
    sums: dict[str, str] | None = None
    reason: Any = None


class MessageChannel:
    def __init__(self, connection: socket.socket, peer: str) -> None:
        self._connection, self._peer = connection, peer

    def send(self, kind: str, payload: Buffer = NO_PAYLOAD, **fields: Any) -> None:
        text = schema.to_json({"type": kind, **fields})
        for data in (memoryview(_LENGTHS.pack(len(text), len(payload)) + text), payload.data):
            for start in range(0, len(data), _SEND_BYTES):
                self._connection.sendall(data[start : start + _SEND_BYTES])

    def receive(self, buffer: Buffer = NO_PAYLOAD) -> tuple[MigrationMessage, Buffer]:
        """Return a message and its payload, which is read into the start of the buffer."""
        text_bytes, size = _LENGTHS.unpack(self._fill(np.empty(_LENGTHS.size, np.uint8)).data)
        schema.expect(text_bytes <= _MAX_TEXT_BYTES and size <= len(buffer), "a message's length")
        text = self._fill(np.empty(text_bytes, np.uint8)).tobytes()
        if (message := schema.from_json(text, MigrationMessage)).type == "error":
            raise PeerError(f"The {self._peer} gave up: {message.reason!s:.2000}")
        return message, self._fill(buffer[:size])

    def give_up(self, reason: str) -> None:
        with contextlib.suppress(OSError):
            self._connection.settimeout(1)
            self.send("error", reason=reason)

    def interrupt(self) -> None:
        """End a blocked call from any thread, by shutting down the socket beneath TLS."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._connection, socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()

    def explain(self, error: OSError | MalformedError) -> str:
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
