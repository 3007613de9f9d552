"""Taking a round's pages out of the job, between its steps, and handing them to the sender."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, wait

from overspill.memory.hashing import PAGE
from overspill.state.job.device_io import Buffer, Reach, Run, batches, offsets_of
from overspill.state.job.items import Item
from overspill.state.job.ledger import Ledger
from overspill.state.migration.sender import Answer, Sender

_MOST_BUFFERS = 16


class Feed:
    def __init__(self, sender: Sender, reach: Reach, ledger: Ledger) -> None:
        self._sender, self._reach, self._ledger = sender, reach, ledger
        self._batches: deque[list[Run]] = deque()
        self._buffers: deque[tuple[Future[Answer], Buffer]] = deque()
        """Each with the request that last used it, the oldest first."""

    @property
    def is_empty(self) -> bool:
        return not self._batches

    @property
    def has_arrived(self) -> bool:
        return self.is_empty and (not self._buffers or self._buffers[-1][0].done())

    @property
    def has_room(self) -> bool:
        return len(self._buffers) < _MOST_BUFFERS or self._buffers[0][0].done()

    def begin(self, runs: Iterable[Run]) -> None:
        self._batches = deque(batches(runs))

    def fill(self, items: Mapping[str, Item], *, waits_until: float, ends_at: float) -> None:
        """At least one buffer, if one is free. The times are the monotonic clock's."""
        while self._batches and not self._sender.failure:
            if not self.has_room and not finishes(self._buffers[0][0], waits_until):
                return
            self._send(self._batches[0], items)
            self._batches.popleft()
            if time.monotonic() >= ends_at:
                return

    def _send(self, batch: list[Run], items: Mapping[str, Item]) -> None:
        """What has shrunk or gone since the round began is left to the next one."""
        runs = [
            (item, run)
            for run in batch
            if (item := items.get(run.name)) and run.first * PAGE + run.size <= item.spec.nbytes
        ]
        is_reused = bool(self._buffers) and self._buffers[0][0].done()
        buffer = self._buffers.popleft()[1] if is_reused else self._reach.buffer()
        starts = offsets_of(batch := [run for _, run in runs])
        digests = self._reach.digests_of(runs)
        self._reach.carry(runs, buffer, starts, into=False)
        self._buffers.append((self._sender.ask("pages", buffer[: starts[-1]], runs=batch), buffer))
        for run, each in zip(batch, digests, strict=True):
            self._ledger.note(run, each)


def finishes(request: Future[Answer], deadline: float) -> bool:
    """Wait for it. The deadline may be infinite."""
    left = max(0.0, deadline - time.monotonic())
    return bool(wait([request], left if left < 1e6 else None).done)
