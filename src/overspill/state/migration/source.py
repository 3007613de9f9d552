"""`overspill.Migration`, the side that a job leaves."""

from __future__ import annotations

import contextlib
import math
import os
import time
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from overspill._base.errors import HandoverError, MigrationError, OverspillError, PauseError
from overspill._base.sizes import format_size
from overspill.memory.hashing import DIGEST_WORDS, Digests
from overspill.policy.paging.precopy import STEPS_SAMPLED, Precopy, Verdict
from overspill.state.job import schema
from overspill.state.job.device_io import Reach, Run
from overspill.state.job.job import Capture, Job
from overspill.state.job.ledger import Ledger, divided
from overspill.state.job.schema import Spec
from overspill.state.migration.destination import sum_of
from overspill.state.migration.page_producer import Feed, finishes
from overspill.state.migration.sender import Answer, Sender
from overspill.state.migration.transport import Endpoint, seconds
from overspill.state.results import MigrationProgress


class _Scan(NamedTuple):
    capture: Capture
    specs: list[Spec]
    digests: dict[str, Digests]


class Migration:
    """Moves a job's state to an `overspill.receive`, while the job goes on.

    Call `step` between the job's steps, always from one thread, until it returns True.

    Args:
        address: The destination's: the path of a Unix socket, or `"HOST:PORT"`.
        max_pause: The most seconds that the job may stand still at the end.
        secret: The destination's, of at least 16 characters. TCP needs one. By default that in
            `OVERSPILL_SECRET`.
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
        endpoint = Endpoint(address, secret, timeout)
        self._policy = Precopy(seconds("max_pause", max_pause))
        self._reach, self._ledger = Reach(), Ledger()
        self._sender = Sender(endpoint, self._reach.hasher.seed)
        self._feed = Feed(self._sender, self._reach, self._ledger)
        self._end = weakref.finalize(self, _end, self._sender, self._reach)
        self._end.atexit = False
        self._specs: list[Spec] = []
        self._sample: tuple[list[Spec], dict[str, Digests]] | None = None
        self._inventory: Future[Answer] | None = None
        """What the destination holds at the start."""
        self._layout: Future[Answer] | None = None
        self._given_up: tuple[Future[Answer], float] | None = None
        """The last request of a stop that took too long, and when that began."""
        self._recount: Future[Answer] | None = None
        """What the destination holds after such a stop, since its loading code may have written."""
        self._left_at = time.monotonic()
        self._pause: float | None = None
        self._error: OverspillError | None = None

    @property
    def progress(self) -> MigrationProgress:
        return MigrationProgress(
            total_bytes=sum(spec.nbytes for spec in self._specs),
            sent_bytes=self._sender.sent_bytes,
            dirty_bytes=tuple(self._policy.rounds),
            bytes_per_second=self._sender.bytes_per_second,
            pause_seconds=self._pause,
        )

    def step(self, state: Mapping[str, Any]) -> bool:
        """Send some of the state, which is as for `overspill.checkpoint`. Return True if it has
        moved: the destination then runs the job, and this process must not.

        Raises:
            PauseError: The job cannot move within `max_pause`. Go on with `stop_and_copy`, or
                `close`.
            MigrationError: The job stays here, unharmed.
            HandoverError: The destination may be running.
        """
        began = time.monotonic()
        job = Job(state)
        with self._guarded():
            if self._pause is None:
                self._advance(job, began)
        self._left_at = time.monotonic()
        return self._pause is not None

    def stop_and_copy(self, state: Mapping[str, Any]) -> None:
        """Move the rest now, however long that takes. It raises as `step` does."""
        began = time.monotonic()
        job = Job(state)
        if isinstance(self._error, PauseError) and self._end.alive:
            self._error = None
        with self._guarded():
            if self._pause is None:
                scan = self._scan(job)
                is_new, inventory = not self._inventory, self._inventory or self._introduce(scan)
                if not self._policy.rounds:
                    self._begin_first_round(inventory)
                if not is_new:
                    self._policy.rounds.append(self._begin_round(scan))
                self._stop(scan, began, math.inf)

    def close(self) -> None:
        """If the job has not moved, it stays, and the destination is told."""
        if self._end.detach():
            _end(self._sender, self._reach, self._error, has_moved=self._pause is not None)

    def __enter__(self) -> Migration:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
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

    def _advance(self, job: Job, began: float) -> None:
        policy, feed, capture = self._policy, self._feed, None
        if self._sender.failure:
            raise self._sender.failure
        if self._inventory is None:
            self._introduce(self._scan(job))
            return
        if not policy.rounds and self._inventory.done():
            self._begin_first_round(self._inventory)
        elif policy.rounds and feed.has_arrived and self._is_answered():
            capture = self._end_round(job, began)
        if self._pause is not None:
            return
        if capture is None and len(policy.steps) < STEPS_SAMPLED:
            capture = self._scan(job).capture
        sent, rate = self._sender.sent_bytes, self._sender.bytes_per_second
        if rate and policy.judge_steps(rate, sent) is Verdict.REFUSE:
            raise self._refusal(f"each of its steps changes {format_size(min(policy.steps))}")
        ends_at = began + policy.max_pause / 2
        waits_until = began + policy.feeding_seconds(began - self._left_at)
        if not feed.is_empty and (feed.has_room or time.monotonic() < waits_until):
            feed.fill((capture or job.capture()).items, waits_until=waits_until, ends_at=ends_at)

    def _scan(self, job: Job) -> _Scan:
        job.require_complete(capture := job.capture())
        specs = [item.spec for item in capture.items.values()]
        digests = self._reach.digests(capture.items.values())
        if self._sample is not None:
            self._policy.steps.append(_changed_bytes(specs, digests, *self._sample))
        self._sample = (specs, digests) if len(self._policy.steps) < STEPS_SAMPLED else None
        return _Scan(capture, specs, digests)

    def _introduce(self, scan: _Scan) -> Future[Answer]:
        self._begin_round(scan)
        self._feed.begin([])
        self._inventory = self._ask_for_digests()
        return self._inventory

    def _ask_for_digests(self) -> Future[Answer]:
        room = np.empty(8 * DIGEST_WORDS * sum(spec.pages for spec in self._specs), np.uint8)
        return self._sender.ask("digests", room=room)

    def _compare(self, digests: Future[Answer]) -> list[Run]:
        table = digests.result().payload.view(np.uint64).reshape(-1, DIGEST_WORDS)
        return self._ledger.compare(divided(table, self._specs))

    def _begin_first_round(self, inventory: Future[Answer]) -> None:
        self._feed.begin(runs := self._compare(inventory))
        self._policy.rounds.append(sum(run.size for run in runs))
        self._layout = None  # the first one's time says nothing of the later ones'

    def _begin_round(self, scan: _Scan) -> int:
        """Return how many bytes it has to send."""
        if self._recount:
            self._compare(self._recount)
            self._recount = None
        self._specs = scan.specs
        self._feed.begin(runs := self._ledger.renew(scan.specs, scan.digests))
        self._layout = self._sender.ask("layout", state=schema.to_json(scan.capture.outline))
        return sum(run.size for run in runs)

    def _is_answered(self) -> bool:
        requests = (self._layout, self._recount, self._given_up and self._given_up[0])
        return all(request.done() for request in requests if request)

    def _end_round(self, job: Job, began: float) -> Capture:
        policy, sender = self._policy, self._sender
        if self._given_up:
            policy.overran(self._given_up[0].result().time - self._given_up[1])
            self._given_up = None
        preparing = self._layout.result().seconds if self._layout else sender.round_trip
        dirty = self._begin_round(scan := self._scan(job))
        scanning = time.monotonic() - began  # the destination does the same, to verify
        fixed = 2 * scanning + preparing + 3 * sender.round_trip
        sent, rate = sender.sent_bytes, sender.bytes_per_second
        match policy.judge_round(dirty, rate or math.inf, fixed, sent):
            case Verdict.STOP if dirty and not rate:
                pass  # the link's speed is not known yet
            case Verdict.STOP:
                self._stop(scan, began, began + policy.max_pause - sender.round_trip)
            case Verdict.REFUSE:
                left = f"{format_size(dirty)} is left to send after each round"
                raise self._refusal(f"{left}, and finding and checking pages takes {fixed:.3g} s")
        return scan.capture

    def _stop(self, scan: _Scan, began: float, deadline: float) -> None:
        """If the deadline passes, the job goes on, and this was one more round."""
        self._feed.fill(scan.capture.items, waits_until=deadline, ends_at=deadline)
        if self._feed.is_empty:
            sums = {name: sum_of(digests) for name, digests in scan.digests.items()}
            last = self._sender.ask("finish", sums=sums)
        else:
            last = self._sender.ask("ping")
        if self._sender.failure:
            raise self._sender.failure
        if not (self._feed.is_empty and finishes(last, deadline) and time.monotonic() < deadline):
            self._given_up = last, began
            self._sender.ask("stay")
            self._recount = self._ask_for_digests() if self._feed.is_empty else None
            return
        last.result()
        self._hand_over(began)

    def _hand_over(self, began: float) -> None:
        """It lets go before it says so. So at most one side runs, whatever is lost."""
        self._error = HandoverError(
            "The destination had verified everything, and did not answer when it was told to run. "
            "It may be running. The state is whole here too: go on with it only if it is not."
        )
        try:
            self._pause = self._sender.ask("commit").result().time - began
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


def _end(
    sender: Sender, reach: Reach, error: OverspillError | None = None, *, has_moved: bool = False
) -> None:
    is_silent = has_moved or isinstance(error, HandoverError)
    sender.close(None if is_silent else str(error or "The migration was closed."))
    reach.close()


def _changed_bytes(
    specs: list[Spec], now: dict[str, Digests], earlier: list[Spec], before: dict[str, Digests]
) -> int:
    ledger = Ledger()
    ledger.renew(earlier, before)
    ledger.compare(before)
    return sum(run.size for run in ledger.renew(specs, now))
