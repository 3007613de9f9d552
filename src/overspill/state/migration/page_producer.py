"""The page producer copies dirty pages out of the job between its steps, for the sender."""

import time
from collections import deque

import numpy as np

from overspill.state.job.device_io import DeviceIO
from overspill.state.job.items import Buffer, Items
from overspill.state.job.page_table import PageRun, PageTable, batches
from overspill.state.job.schema import Schema
from overspill.state.migration.sender import MigrationSender, Reply, arrives_by

_MAX_BUFFERS = 16


class PageProducer:
    def __init__(self, sender: MigrationSender, io: DeviceIO) -> None:
        self.pending: deque[list[PageRun]] = deque()  # These batches of the round are still to go.
        self.local = io.scan({})  # This has the job's digests at the start of the round.
        self._remote = self.local  # This has the digests of what the destination holds.
        self._sender, self._io = sender, io
        self._refresh: Reply | None = None
        self._buffers: deque[tuple[Reply, Buffer]] = deque()  # The first was used longest ago.

    @property
    def has_buffer(self) -> bool:
        return len(self._buffers) < _MAX_BUFFERS or self._buffers[0][0].done()

    def send_schema(self, schema: Schema, pages: PageTable) -> Reply:
        """Tell the destination the state's new shape. It keeps the pages that still fit."""
        self._await_refresh()
        self.local, self._remote = pages, PageTable(pages.specs, pages.rows_from(self._remote))
        return self._sender.send("layout", state=schema)

    def refresh(self) -> None:
        """Ask the destination for the digests of what it holds."""
        self._refresh = self._sender.send("digests", into=self._remote.rows.ravel().view(np.uint8))

    def begin_round(self) -> int:
        """Queue the pages that the destination lacks, and return their size."""
        self._await_refresh()
        runs = self.local.dirty_since(self._remote)
        self.pending = deque(batches(runs))
        return sum(run.size for run in runs)

    def produce(self, items: Items, *, waits_until: float, ends_at: float) -> None:
        """Send batches until `ends_at`, and wait for a free buffer only until `waits_until`."""
        while self.pending and not self._sender.failure:
            if not (self.has_buffer or arrives_by(self._buffers[0][0], waits_until)):
                return
            # An item that has shrunk or gone since the round began is left to the next round.
            present = (run for run in self.pending.popleft() if run.name in items)
            runs = [run for run in present if run.end <= items[run.name].spec.nbytes]
            is_free = self._buffers and self._buffers[0][0].done()
            buffer = self._buffers.popleft()[1] if is_free else self._io.new_buffer()
            self._remote.rows[self._remote.indices(runs)] = self._io.hash(items, runs)
            size = self._io.copy(items, runs, buffer, to_items=False)[-1]
            self._buffers.append((self._sender.send("pages", buffer[:size], runs=runs), buffer))
            if time.monotonic() >= ends_at:
                return

    def _await_refresh(self) -> None:
        if self._refresh:
            self._refresh.result()
