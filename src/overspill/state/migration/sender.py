"""This module is the source's copy pipeline: a page producer fills buffers for a sender thread."""

import queue
import threading
import time
from collections import deque
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import numpy as np

from overspill._base.errors import MigrationError
from overspill.state.job.items import Buffer, Items
from overspill.state.job.pages import DeviceIO, PageRun, PageTable, batches
from overspill.state.job.schema import MalformedError, Schema, expect
from overspill.state.migration.protocol import NO_PAYLOAD, VERSION, MessageChannel
from overspill.state.migration.transport import MigrationEndpoint

Reply = Future[float]  # Its result is when the reply arrived, by the monotonic clock.

_KEEPALIVE_SECONDS, _FAREWELL_SECONDS = 1.0, 0.5
_MAX_BUFFERS = 16
_STAYS = "The job stays here."


class _SendRequest(NamedTuple):
    kind: str
    reply: Reply
    fields: dict[str, Any]
    payload: Buffer = NO_PAYLOAD
    into: Buffer = NO_PAYLOAD


class MigrationSender:
    """This thread owns the connection, and never touches the job or a GPU.

    It sends requests in order. Once one has failed, every later one fails in the same way.
    """

    def __init__(self, endpoint: MigrationEndpoint, seed: bytes) -> None:
        self.round_trip, self.sent_bytes, self._sending_seconds = 0.0, 0, 0.0
        self.seconds: dict[str, float] = {}  # The last request of each kind took so long.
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
        seconds = self.seconds[request.kind] = time.monotonic() - began
        if request.kind == "ping":
            self.round_trip = min(self.round_trip or seconds, seconds)
        elif request.kind == "pages":
            self.sent_bytes += len(request.payload)
            self._sending_seconds += max(seconds - self.round_trip, seconds / 2)
        request.reply.set_result(began + seconds)


class PageProducer:
    """This copies dirty pages out of the job between its steps, and hands them to the sender."""

    def __init__(self, endpoint: MigrationEndpoint) -> None:
        self.io = DeviceIO()
        self.sender = MigrationSender(endpoint, self.io.hasher.seed)
        self.pending: deque[list[PageRun]] = deque()  # These batches of the round are still to go.
        self.local = self.io.scan({})  # This has the job's digests at the start of the round.
        self._remote = self.local  # This has the digests of what the destination holds.
        self.refreshed: Reply | None = None  # It is None until the first schema has been sent.
        self._buffers: deque[tuple[Reply, Buffer]] = deque()  # The first was used longest ago.

    @property
    def has_buffer(self) -> bool:
        return len(self._buffers) < _MAX_BUFFERS or self._buffers[0][0].done()

    def send_schema(self, schema: Schema, pages: PageTable) -> None:
        """Tell the destination the state's new shape. It keeps the pages that still fit."""
        if self.refreshed:
            self.refreshed.result()
        self.local, self._remote = pages, PageTable(pages.specs, pages.rows_from(self._remote))
        self.sender.send("layout", state=schema)
        if not self.refreshed:
            self.refresh()

    def refresh(self) -> None:
        """Ask the destination for the digests of what it holds."""
        self.refreshed = self.sender.send("digests", into=self._remote.rows.ravel().view(np.uint8))

    def begin_round(self) -> int:
        """Queue the pages that the destination lacks, and return their size."""
        if self.refreshed:
            self.refreshed.result()
        runs = self.local.dirty_since(self._remote)
        self.pending = deque(batches(runs))
        return sum(run.size for run in runs)

    def produce(self, items: Items, *, waits_until: float, ends_at: float) -> None:
        """Send batches until `ends_at`, and wait for a free buffer only until `waits_until`."""
        while self.pending and not self.sender.failure:
            if not (self.has_buffer or arrives_by(self._buffers[0][0], waits_until)):
                return
            # An item that has shrunk or gone since the round began is left to the next round.
            present = (run for run in self.pending.popleft() if run.name in items)
            runs = [run for run in present if run.end <= items[run.name].spec.nbytes]
            is_free = self._buffers and self._buffers[0][0].done()
            buffer = self._buffers.popleft()[1] if is_free else self.io.new_buffer()
            self._remote.rows[self._remote.indices(runs)] = self.io.hash(items, runs)
            size = self.io.copy(items, runs, buffer, to_items=False)[-1]
            self._buffers.append((self.sender.send("pages", buffer[:size], runs=runs), buffer))
            if time.monotonic() >= ends_at:
                return

    def close(self, reason: str | None) -> None:
        self.sender.close(reason)
        self.io.close()


def arrives_by(reply: Reply, deadline: float) -> bool:
    """Wait for the reply until a time of the monotonic clock, which may be infinite."""
    left = max(0.0, deadline - time.monotonic())
    return bool(wait([reply], left if left < 1e6 else None).done)
