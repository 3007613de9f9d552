"""The source's thread that owns the connection. It never touches the job's memory or the GPU."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from overspill._base.errors import MigrationError
from overspill.state.job.device_io import Buffer
from overspill.state.job.schema import MalformedError, require
from overspill.state.migration.transport import Endpoint
from overspill.state.migration.wire import NOTHING, VERSION, Wire

_LONGEST_SILENCE, _LAST_WORDS_SECONDS = 1.0, 0.5


class Answer(NamedTuple):
    payload: Buffer
    seconds: float
    """From the start of the request."""
    time: float


class _Request(NamedTuple):
    kind: str
    fields: dict[str, Any]
    payload: Buffer
    room: Buffer
    answer: Future[Answer]


class Sender:
    """Once a request has failed, every later one fails alike."""

    def __init__(self, endpoint: Endpoint, seed: bytes) -> None:
        self.round_trip = 0.0
        self.sent_bytes = 0
        self.failure: MigrationError | None = None
        self._sending_seconds = 0.0
        self._endpoint = endpoint
        self._wire: Wire | None = None
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._is_closing = threading.Event()
        self._reason: str | None = None
        self.ask("hello", version=VERSION, seed=seed.hex())
        self.ask("ping")
        self._thread = threading.Thread(target=self._serve, name="overspill", daemon=True)
        self._thread.start()

    @property
    def bytes_per_second(self) -> float | None:
        return self.sent_bytes / self._sending_seconds if self._sending_seconds else None

    def ask(
        self, kind: str, payload: Buffer = NOTHING, room: Buffer = NOTHING, **fields: Any
    ) -> Future[Answer]:
        """`room` is for the answer's payload."""
        self._requests.put(request := _Request(kind, fields, payload, room, Future()))
        return request.answer

    def close(self, reason: str | None) -> None:
        """Tell the destination the reason, if that is quick. Then no payload is in use."""
        self._reason = reason
        self._is_closing.set()
        self._requests.put(None)
        self._thread.join(_LAST_WORDS_SECONDS)
        if (wire := self._wire) is not None:
            wire.interrupt()
            self._thread.join()

    def _serve(self) -> None:
        with self._noting_failure():
            self._wire = Wire(self._endpoint.connect(self._is_closing), "destination")
        while request := self._next():
            if self._wire and not (self.failure or self._is_closing.is_set()):
                with self._noting_failure():
                    self._carry_out(self._wire, request)
            if not request.answer.done():
                request.answer.set_exception(self.failure or MigrationError("It was closed."))
        if self._wire:
            if self._reason and not self.failure:
                self._wire.give_up(self._reason)
            self._wire.close()

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """The thread must outlive any error, since the job waits for its answers."""
        try:
            yield
        except MigrationError as error:
            self.failure = error
        except Exception as error:
            self.failure = MigrationError(f"Sending failed: {error!r:.200}. The job stays here.")
            self.failure.__cause__ = error

    def _next(self) -> _Request | None:
        try:
            return self._requests.get(timeout=min(_LONGEST_SILENCE, self._endpoint.timeout / 4))
        except queue.Empty:  # the job is in a long step
            return _Request("ping", {}, NOTHING, NOTHING, Future())

    def _carry_out(self, wire: Wire, request: _Request) -> None:
        kind, fields, payload, room, answer = request
        began = time.monotonic()
        try:
            wire.send(kind, payload, **fields)
            message, received = wire.receive(room)
            require(message["type"] == "done" and len(received) == len(room), "an answer")
        except (OSError, MalformedError) as error:
            self.failure = MigrationError(f"{wire.broken(error)}. The job stays here.")
        else:
            seconds = (now := time.monotonic()) - began
            if kind == "ping":
                self.round_trip = min(self.round_trip or seconds, seconds)
            elif kind == "pages":
                self.sent_bytes += len(payload)
                self._sending_seconds += max(seconds - self.round_trip, seconds / 2)
            answer.set_result(Answer(received, seconds, now))
