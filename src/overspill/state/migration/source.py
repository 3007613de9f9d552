"""This module has `overspill.Migration`, which runs on the side that a job leaves."""

import contextlib
import logging
import math
import os
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self

from overspill._base.errors import HandoverError, MigrationError, OverspillError, PauseError
from overspill._base.sizes import format_size
from overspill.policy.paging.precopy import STEPS_SAMPLED, PrecopyDecision, PrecopyPolicy
from overspill.state.job.items import Items
from overspill.state.job.job import JobState
from overspill.state.job.pages import PageTable
from overspill.state.migration.sender import PageProducer, Reply, arrives_by
from overspill.state.migration.transport import MigrationEndpoint, seconds
from overspill.state.results import MigrationProgress

_log = logging.getLogger(__name__)
_CLOSED = "The migration was closed."


class Migration:
    """A Migration moves a job's state to an `overspill.receive`, while the job goes on.

    Call `step` between the job's steps, always from one thread, until it returns True.

    Args:
        address: Where the destination listens: the path of a Unix socket, or `"HOST:PORT"`.
        max_pause: The most seconds that the job may stand still at the end.
        secret: The destination's secret, of at least 16 characters. TCP needs one. By default
            it is taken from `OVERSPILL_SECRET`.
        timeout: How many seconds to wait for the destination to listen, or to answer.
    """

    def __init__(
        self,
        address: str | os.PathLike[str],
        *,
        max_pause: float = 1.0,
        secret: str | bytes | None = None,
        timeout: float = 60.0,
    ) -> None:
        endpoint = MigrationEndpoint(address, secret, timeout)
        self._policy = PrecopyPolicy(seconds("max_pause", max_pause))
        self._producer = PageProducer(endpoint)
        self._sender = self._producer.sender
        self._end = weakref.finalize(self, self._producer.close, _CLOSED)
        self._end.atexit = False
        self._sample: PageTable | None = None  # This is the last scan, while steps are sampled.
        self._overrun: tuple[float, Reply] | None = None  # An abandoned stop began and ended so.
        self._left_at = time.monotonic()
        self._pause: float | None = None
        self._error: OverspillError | None = None

    @property
    def progress(self) -> MigrationProgress:
        return MigrationProgress(
            total_bytes=sum(spec.nbytes for spec in self._producer.local.specs),
            sent_bytes=self._sender.sent_bytes,
            dirty_bytes=tuple(self._policy.rounds),
            bytes_per_second=self._sender.bytes_per_second,
            pause_seconds=self._pause,
        )

    def step(self, state: Mapping[str, Any]) -> bool:
        """Send some of the state, which is given as for `overspill.checkpoint`.

        Return True if it has moved. The destination then runs the job, and this process must not.

        Raises:
            PauseError: The job cannot move within `max_pause`. Call `stop_and_copy` or `close`.
            MigrationError: The job stays here, unharmed.
            HandoverError: The destination may be running.
        """
        began, job = time.monotonic(), JobState(state)
        with self._guarded():
            if self._pause is None:
                self._advance(job, began)
        self._left_at = time.monotonic()
        return self._pause is not None

    def stop_and_copy(self, state: Mapping[str, Any]) -> None:
        """Move the rest now, however long that takes. It raises as `step` does."""
        began, job = time.monotonic(), JobState(state)
        if isinstance(self._error, PauseError) and self._end.alive:
            self._error = None
        with self._guarded():
            if self._pause is None:
                if self._producer.refreshed and not self._policy.rounds:
                    self._policy.rounds.append(self._producer.begin_round())
                items = self._scan(job, sends_schema=True)
                self._policy.rounds.append(self._producer.begin_round())
                self._stop(items, began, math.inf)

    def close(self) -> None:
        """End the migration. If the job has not moved, it stays, and the destination is told."""
        if self._end.detach():
            has_let_go = self._pause is not None or isinstance(self._error, HandoverError)
            self._producer.close(None if has_let_go else str(self._error or _CLOSED))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Remember any error for later calls. All but a `PauseError` end the migration."""
        if self._pause is None and (self._error or not self._end.alive):
            raise self._error or MigrationError("This migration is closed. Make another.")
        try:
            yield
        except PauseError as error:
            self._error = error
            raise
        except BaseException as error:
            known = error if isinstance(error, OverspillError) else None
            self._error = self._error or known or MigrationError(f"It was ended by {error!r}.")
            self.close()
            raise

    def _advance(self, job: JobState, began: float) -> None:
        policy, producer, items = self._policy, self._producer, None
        if self._sender.failure:
            raise self._sender.failure
        if producer.refreshed is None:
            self._scan(job, sends_schema=True)
            return
        if self._sender.last_reply.done() and not policy.rounds:
            policy.rounds.append(producer.begin_round())
        elif self._sender.last_reply.done() and not producer.pending:
            items = self._end_round(job, began)
        if self._pause is not None:
            return
        if items is None and len(policy.steps) < STEPS_SAMPLED:
            items = self._scan(job, sends_schema=False)
        sent, rate = self._sender.sent_bytes, self._sender.bytes_per_second
        if rate and policy.judge_steps(rate, sent) is PrecopyDecision.REFUSE:
            raise self._refusal(f"each of its steps changes {format_size(min(policy.steps))}")
        waits_until = began + policy.producing_seconds(began - self._left_at)
        if producer.pending and (producer.has_buffer or time.monotonic() < waits_until):
            items = items or job.capture(checks_spaces=False).items
            producer.produce(items, waits_until=waits_until, ends_at=began + policy.max_pause / 2)

    def _scan(self, job: JobState, *, sends_schema: bool) -> Items:
        """Hash the state. The first few scans also measure how much one step changes."""
        pages = self._producer.io.scan((capture := job.capture()).items)
        if self._sample is not None:
            self._policy.steps.append(sum(run.size for run in pages.dirty_since(self._sample)))
        self._sample = pages if len(self._policy.steps) < STEPS_SAMPLED else None
        if sends_schema:
            self._producer.send_schema(capture.schema, pages)
        return capture.items

    def _end_round(self, job: JobState, began: float) -> Items:
        """Find the next round's pages, and decide whether to stop the job and send them now."""
        policy, sender = self._policy, self._sender
        if self._overrun:
            policy.overruns.append(self._overrun[1].result() - self._overrun[0])
            self._overrun = None
        # The first schema takes far longer than later ones, and so predicts nothing.
        preparing = sender.seconds["layout"] if len(policy.rounds) > 1 else sender.round_trip
        items, dirty = self._scan(job, sends_schema=True), self._producer.begin_round()
        scanning = time.monotonic() - began  # The destination does the same, to verify.
        fixed, rate = 2 * scanning + preparing + 3 * sender.round_trip, sender.bytes_per_second
        decision = policy.judge_round(dirty, rate or math.inf, fixed, sender.sent_bytes)
        _log.info("%d dirty bytes need a pause of %.3g s: %s", dirty, policy.needed, decision.name)
        if decision is PrecopyDecision.REFUSE:
            left = f"{format_size(dirty)} is left to send after each round"
            raise self._refusal(f"{left}, and finding and checking pages takes {fixed:.3g} s")
        if decision is PrecopyDecision.STOP and (rate or not dirty):  # The link's speed is known.
            self._stop(items, began, began + policy.max_pause - sender.round_trip)
        return items

    def _stop(self, items: Items, began: float, deadline: float) -> None:
        """Send the rest and hand over. If the deadline passes, this was only one more round."""
        producer, sender = self._producer, self._sender
        producer.produce(items, waits_until=deadline, ends_at=deadline)
        if is_sent := not producer.pending:
            last = sender.send("finish", sums=producer.local.checksums())
        else:
            last = sender.send("ping")
        if sender.failure:
            raise sender.failure
        if is_sent and arrives_by(last, deadline) and time.monotonic() < deadline:
            last.result()
            self._hand_over(began)
            return
        self._overrun = began, last
        sender.send("stay")
        if is_sent:  # The destination's loading code has run, and may have written to the state.
            producer.refresh()

    def _hand_over(self, began: float) -> None:
        """Let go of the job before saying so. Then at most one side runs, whatever is lost."""
        self._error = HandoverError(
            "The destination had verified everything, and did not answer when it was told to run. "
            "It may be running. The state is whole here too: go on with it only if it is not."
        )
        try:
            self._pause = self._sender.send("commit").result() - began
        except MigrationError:
            raise self._error from None
        self._error = None
        self.close()

    def _refusal(self, cause: str) -> PauseError:
        needed, rate = self._policy.needed, self._sender.bytes_per_second
        link = f", at {format_size(int(rate))} a second" if rate else ""
        return PauseError(
            f"The job would have to pause for about {needed:.3g} s, and max_pause is "
            f"{self._policy.max_pause:g} s: {cause}{link}. It stays here. Raise max_pause, or "
            "call stop_and_copy().",
            needed,
        )
