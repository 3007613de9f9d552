"""The side that a job moves to. It answers each message, and runs only once it is told to."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from overspill._base.errors import HandoverError, MigrationError, OverspillError
from overspill.memory.hashing import PAGE, SEED_BYTES, Digests
from overspill.state.job import schema
from overspill.state.job.device_io import Buffer, Reach, Run, offsets_of
from overspill.state.job.job import Job
from overspill.state.job.ledger import joined
from overspill.state.job.restore_target import Landing
from overspill.state.job.schema import MalformedError, Outline, is_count, require
from overspill.state.migration.transport import Endpoint
from overspill.state.migration.wire import VERSION, Message, PeerError, Wire

_STAYS = "The job stays with the source."


def sum_of(digests: Digests) -> str:
    return hashlib.sha256(digests.data if digests.size else b"").hexdigest()


def receive_job(endpoint: Endpoint, job: Job) -> dict[str, Any]:
    with contextlib.closing(Wire(endpoint.accept(), "source")) as wire:
        destination = _Destination(wire, Landing(job, may_skip=False))
        try:
            return destination.serve()
        except PeerError:
            raise
        except (OSError, MalformedError) as error:
            if destination.verified is None:
                raise MigrationError(f"{wire.broken(error)}. {_STAYS}") from None
            raise HandoverError(
                f"{wire.broken(error)}, after all had arrived. If the source is not running the "
                "job, go on with this error's `state`.",
                destination.verified,
            ) from None
        except BaseException as error:
            wire.give_up(str(error) if isinstance(error, OverspillError) else repr(error))
            raise


class _Destination:
    def __init__(self, wire: Wire, landing: Landing) -> None:
        self._wire, self._landing = wire, landing
        self.verified: dict[str, Any] | None = None
        """The state, from when it is whole until the source sends more."""

    def serve(self) -> dict[str, Any]:
        wire, buffer, layout = self._wire, None, None
        with Reach(self._greet()) as reach:
            while True:
                message, payload = wire.receive() if buffer is None else wire.receive(buffer)
                if message["type"] not in ("ping", "commit"):
                    self.verified = None
                match message:
                    case {"type": "ping" | "stay"}:
                        wire.send("done")
                    case {"type": "layout", "state": state}:
                        layout = self._landing.check(schema.from_json(state))
                        self._landing.prepare(layout, reach)
                        wire.send("done")
                    case {"type": "digests"} if layout is not None:
                        table = joined(reach.digests(self._landing.items.values()))
                        wire.send("done", table.reshape(-1).view(np.uint8))
                        buffer = reach.buffer() if buffer is None else buffer
                    case {"type": "pages", "runs": list(runs)}:
                        self._write(runs, payload, reach)
                        wire.send("done")
                    case {"type": "finish", "sums": dict(sums)} if layout is not None:
                        self._verify(layout, sums, reach)
                        self.verified = self._landing.finish()
                        wire.send("done")
                    case {"type": "commit"} if self.verified is not None:
                        with contextlib.suppress(OSError):  # the source has let go either way
                            wire.send("done")
                        return self.verified
                    case _:
                        raise MalformedError("a message is out of turn")

    def _greet(self) -> bytes:
        hello, _ = self._wire.receive()
        require(hello["type"] == "hello", "the first message")
        if hello.get("version") != VERSION:
            raise MigrationError(
                f"The source speaks version {hello.get('version')!r:.20} of the protocol, and the "
                f"destination version {VERSION}. Install the same Overspill on both."
            )
        seed = _seed_in(hello)
        self._wire.send("done")
        return seed

    def _write(self, given: list[Any], payload: Buffer, reach: Reach) -> None:
        items, runs = self._landing.items, []
        for each in given:
            match each:
                case [str(name), first, size] if (
                    name in items and is_count(first) and is_count(size)
                ):
                    require(first * PAGE + size <= items[name].spec.nbytes, "a page's place")
                    runs.append(Run(name, first, size))
                case _:
                    raise MalformedError("a page belongs to nothing")
        require((starts := offsets_of(runs))[-1] == len(payload), "the pages' length")
        reach.carry([(items[run.name], run) for run in runs], payload, starts, into=True)

    def _verify(self, layout: Outline, sums: Mapping[str, Any], reach: Reach) -> None:
        self._landing.require_agreement(layout, lambda spec: sums.get(spec.name), read=None)
        for name, digests in reach.digests(self._landing.items.values()).items():
            if sum_of(digests) != sums.get(name):
                raise MigrationError(
                    f"{name!r} is not on the destination what it is on the source. No other thread "
                    "may write to either state, and tensors must share memory alike on both."
                )


def _seed_in(hello: Message) -> bytes:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        if len(seed := bytes.fromhex(hello["seed"])) == SEED_BYTES:
            return seed
    raise MalformedError("the key cannot be read")
