"""The destination receives a job. It answers each message, and runs only once it is told to."""

import contextlib
from typing import Any

import numpy as np

from overspill._base.errors import HandoverError, MigrationError, OverspillError
from overspill.state.job.items import Buffer
from overspill.state.job.job import JobState
from overspill.state.job.pages import DeviceIO, PageRun
from overspill.state.job.restore_target import RestoreTarget
from overspill.state.job.schema import MalformedError, Schema, expect, validated
from overspill.state.migration.protocol import NO_PAYLOAD, VERSION, MessageChannel, PeerError
from overspill.state.migration.transport import MigrationEndpoint


def receive_job(endpoint: MigrationEndpoint, job: JobState) -> dict[str, Any]:
    target, loaded = RestoreTarget(job, may_skip=False), None
    with contextlib.ExitStack() as stack:
        stack.callback((channel := MessageChannel(endpoint.accept(), "source")).close)
        try:
            stack.callback((io := DeviceIO(_greet(channel))).close)
            buffer, wanted = NO_PAYLOAD, None
            while True:
                (message, payload), reply = channel.receive(buffer), NO_PAYLOAD
                if message.type not in ("ping", "commit"):
                    loaded = None  # The source has gone on since the state was verified.
                match message.type:
                    case "layout" if message.state is not None:
                        target.prepare(wanted := target.check(validated(message.state)), io)
                    case "digests" if wanted is not None:
                        reply = io.scan(target.items).rows.ravel().view(np.uint8)
                        buffer = buffer if len(buffer) else io.new_buffer()
                    case "pages" if message.runs is not None:
                        _write(target, io, message.runs, payload)
                    case "finish" if wanted is not None and message.sums is not None:
                        _verify(target, io, wanted, message.sums)
                        loaded = target.finish(io)
                    case "commit" if loaded is not None:
                        with contextlib.suppress(OSError):  # The source has let go either way.
                            channel.send("done")
                        return loaded
                    case other:
                        expect(other in ("ping", "stay"), "the order of the messages")
                channel.send("done", reply)
        except PeerError:
            raise
        except (OSError, MalformedError) as error:
            cause = channel.explain(error)
            if loaded is None:
                raise MigrationError(f"{cause}. The job stays with the source.") from None
            raise HandoverError(
                f"{cause}, after all had arrived. If the source is not running the job, go on with "
                "this error's `state`.",
                loaded,
            ) from None
        except BaseException as error:
            channel.give_up(str(error) if isinstance(error, OverspillError) else repr(error))
            raise


def _greet(channel: MessageChannel) -> bytes:
    """Answer the source's first message, and return the seed of its hash."""
    hello, _ = channel.receive()
    expect(hello.type == "hello", "the first message")
    if hello.version != VERSION:
        raise MigrationError(
            f"The source speaks version {hello.version!r:.20} of the protocol, and the "
            f"destination version {VERSION}. Install the same Overspill on both."
        )
    expect(seed := bytes.fromhex(hello.seed or ""), "the hash's seed")
    channel.send("done")
    return seed


def _write(target: RestoreTarget, io: DeviceIO, runs: list[PageRun], payload: Buffer) -> None:
    items = target.items
    for run in runs:
        expect(run.name in items and run.end <= items[run.name].spec.nbytes, "a page's place")
    expect(sum(run.size for run in runs) == len(payload), "the pages' length")
    io.copy(items, runs, payload, to_items=True)


def _verify(target: RestoreTarget, io: DeviceIO, wanted: Schema, sums: dict[str, str]) -> None:
    target.require_ties_agree(wanted, sums.get, read=None)
    for name, checksum in io.scan(target.items).checksums().items():
        if checksum != sums.get(name):
            raise MigrationError(
                f"{name!r} is not on the destination what it is on the source. No other thread "
                "may write to either state, and tensors must share memory alike on both."
            )
