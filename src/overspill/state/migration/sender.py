"""The sender is the source's thread that owns the connection. It never touches the job or a GPU."""

import queue
import threading
import time
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from overspill._base.errors import MigrationError
from overspill.state.job.items import Buffer
from overspill.state.job.schema import MalformedError, expect
from overspill.state.migration.protocol import NO_PAYLOAD, VERSION, MessageChannel
from overspill.state.migration.transport import MigrationEndpoint

_KEEPALIVE_SECONDS, _FAREWELL_SECONDS = 1.0, 0.5
_STAYS = "The job stays here."


class RequestTiming(NamedTuple):
    seconds: float
    ended: float


Reply = Future[RequestTiming]


class _SendRequest(NamedTuple):
    kind: str
    reply: Reply
    fields: dict[str, Any]
    payload: Buffer = NO_PAYLOAD
    into: Buffer = NO_PAYLOAD


class MigrationSender:
    """This sends requests in order. Once one has failed, every later one fails in the same way."""

    def __init__(self, endpoint: MigrationEndpoint, seed: bytes) -> None:
        self.round_trip, self.sent_bytes, self._sending_seconds = 0.0, 0, 0.0
        self.failure: MigrationError | None = None
        self._endpoint = endpoint
        self._channel: MessageChannel | None = None
        self._requests: queue.SimpleQueue[_SendRequest | None] = queue.SimpleQueue()
        self._is_closing = threading.Event()
        self._reason: str | None = None
        self.send("hello", version=VERSION, seed=seed.hex())
        self.send("ping")
        self._thread = threading.Thread(target=self._serve, name="overspill", daemon=True)
        self._thread.start()

    @property
    def bytes_per_second(self) -> float | None:
        return self.sent_bytes / self._sending_seconds if self._sending_seconds else None

    def send(
        self, kind: str, payload: Buffer = NO_PAYLOAD, into: Buffer = NO_PAYLOAD, **fields: Any
    ) -> Reply:
        """Queue a request, whose reply becomes `last_reply`. The reply's payload fills `into`."""
        self.last_reply: Reply = Future()
        self._requests.put(_SendRequest(kind, self.last_reply, fields, payload, into))
        return self.last_reply

    def close(self, reason: str | None) -> None:
        """Tell the destination the reason, if that is quick. Afterwards no payload is in use."""
        self._reason = reason
        self._is_closing.set()
        self._requests.put(None)
        self._thread.join(_FAREWELL_SECONDS)
        if (channel := self._channel) is not None:
            channel.interrupt()
            self._thread.join()

    def _serve(self) -> None:
        while request := self._next_request():
            try:
                if not self.failure:
                    self._exchange(request)
            except MigrationError as error:
                self.failure = error
            except Exception as error:  # The thread must go on, because the job awaits replies.
                self.failure = MigrationError(f"Sending failed: {error!r:.200}. {_STAYS}")
                self.failure.__cause__ = error
            if not request.reply.done():
                request.reply.set_exception(self.failure or MigrationError("It was closed."))
        if self._channel:
            if self._reason and not self.failure:
                self._channel.give_up(self._reason)
            self._channel.close()

    def _next_request(self) -> _SendRequest | None:
        try:
            return self._requests.get(timeout=min(_KEEPALIVE_SECONDS, self._endpoint.timeout / 4))
        except queue.Empty:  # The job is in a long step.
            return _SendRequest("ping", Future(), {})

    def _exchange(self, request: _SendRequest) -> None:
        if self._channel is None:
            self._channel = MessageChannel(self._endpoint.connect(self._is_closing), "destination")
        if self._is_closing.is_set():
            return
        began = time.monotonic()
        try:
            self._channel.send(request.kind, request.payload, **request.fields)
            message, received = self._channel.receive(request.into)
            expect(message.type == "done" and len(received) == len(request.into), "a reply")
        except (OSError, MalformedError) as error:
            raise MigrationError(f"{self._channel.explain(error)}. {_STAYS}") from None
        seconds = (ended := time.monotonic()) - began
        if request.kind == "ping":
            self.round_trip = min(self.round_trip or seconds, seconds)
        elif request.kind == "pages":
            self.sent_bytes += len(request.payload)
            self._sending_seconds += max(seconds - self.round_trip, seconds / 2)
        request.reply.set_result(RequestTiming(seconds, ended))


def arrives_by(reply: Reply, deadline: float) -> bool:
    """Wait for the reply until a time of the monotonic clock, which may be infinite."""
    left = max(0.0, deadline - time.monotonic())
    return bool(wait([reply], left if left < 1e6 else None).done)
