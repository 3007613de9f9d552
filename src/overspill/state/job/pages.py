"""This module divides items into pages, and hashes and copies those on whichever device.

A page is dirty if its digest differs from that in an earlier `PageTable`.
"""

import contextlib
import ctypes
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from overspill._base.sizes import GRANULE, MIB, round_up
from overspill.arrays import devices
from overspill.memory.gpu import Gpu
from overspill.memory.hashing import DIGEST_WORDS, PAGE, Hasher, differing, page_count, spans_of
from overspill.state.job.items import Buffer, ByteRange, Items, StateItem
from overspill.state.job.schema import Count, ItemSpec

Rows = NDArray[np.uint64]
Runs = Sequence["PageRun"]

BATCH_BYTES = 16 * MIB
_MAX_COPY_BYTES = 32 * MIB  # This bounds the contiguous copies of strided items that exist at once.
_ONES = re.compile(b"\x01\x01*")  # A literal first byte makes the search fast.


class PageRun(NamedTuple):
    """A PageRun is `size` consecutive bytes of an item, from the start of its page `first` on."""

    name: str
    first: Count
    size: Count

    @property
    def end(self) -> int:
        return self.first * PAGE + self.size


class PageTable:
    """A PageTable has a row, which starts with a digest, for each page of some items.

    All rows are in one array, because a call into NumPy for each item is slow.
    """

    def __init__(self, specs: Sequence[ItemSpec], rows: Rows) -> None:
        self.specs, self.rows = specs, rows
        self._places: dict[str, tuple[int, int]] = {}  # This has each item's first row and size.
        first = 0
        for spec in specs:
            self._places[spec.name] = first, (nbytes := spec.nbytes)
            first += page_count(nbytes)

    def __getitem__(self, name: str) -> Rows:
        first, nbytes = self._places[name]
        return self.rows[first : first + page_count(nbytes)]

    def select(self, specs: Sequence[ItemSpec]) -> "PageTable":
        """Return a table of only these items."""
        return PageTable(specs, np.concatenate([self.rows[:0], *(self[s.name] for s in specs)]))

    def indices(self, runs: Iterable[PageRun]) -> list[int]:
        """Return the row numbers of the runs' pages."""
        starts = ((self._places[run.name][0] + run.first, run.size) for run in runs)
        return [row for first, size in starts for row in range(first, first + page_count(size))]

    def runs(self, is_chosen: NDArray[np.bool_]) -> list[PageRun]:
        """Return the pages of the chosen rows."""
        runs, flags = [], is_chosen.tobytes()
        for name, (base, nbytes) in self._places.items():
            for match in _ONES.finditer(flags, base, base + page_count(nbytes)):
                first, end = match.start() - base, match.end() - base
                runs.append(PageRun(name, first, min(nbytes, end * PAGE) - first * PAGE))
        return runs

    def rows_from(self, other: Self) -> Rows:
        """Return the other table's row for each page of this one.

        The row matches nothing if the other table lacks the page, or has it in another size,
        because the digests of pages of different sizes prove nothing.
        """
        rows = ~self.rows
        for name, (first, nbytes) in self._places.items():
            its_first, its_bytes = other._places.get(name, (0, 0))
            count = page_count(nbytes) if nbytes == its_bytes else min(nbytes, its_bytes) // PAGE
            rows[first : first + count] = other.rows[its_first : its_first + count]
        return rows

    def checksums(self) -> dict[str, str]:
        """Return the SHA-256 of each item's digests."""
        return {name: hashlib.sha256(self[name].tobytes()).hexdigest() for name in self._places}

    def dirty_since(self, other: Self) -> list[PageRun]:
        return self.runs(differing(self.rows, self.rows_from(other)))


def batches(runs: Iterable[PageRun], alignment: int = 1) -> Iterator[list[PageRun]]:
    """Yield batches that each fit one buffer, with every run at a multiple of `alignment`."""
    batch: list[PageRun] = []
    room = BATCH_BYTES
    for name, first, size in runs:
        while size:
            if part := size if size <= room else room - room % PAGE:
                batch.append(PageRun(name, first, part))
                first, size = first + part // PAGE, size - part
                room -= round_up(part, alignment)
            else:
                yield batch
                batch, room = [], BATCH_BYTES
    if batch:
        yield batch


class DeviceIO:
    """A DeviceIO serves one thread. Each call waits for the work queued on the items' GPUs."""

    def __init__(self, seed: bytes | None = None) -> None:
        self.hasher = Hasher(seed)
        self._gpus: dict[int, Gpu] = {}

    def close(self) -> None:
        """Free what it holds on the GPUs, and its pinned buffers."""
        self.hasher.close()
        while self._gpus:
            self._gpus.popitem()[1].close()

    def new_buffer(self) -> Buffer:
        """Return a buffer for one batch. It is pinned if a GPU has been used."""
        for gpu in self._gpus.values():
            memory = (ctypes.c_uint8 * BATCH_BYTES).from_address(gpu.pinned(BATCH_BYTES))
            return np.ctypeslib.as_array(memory)
        return np.empty(BATCH_BYTES, np.uint8)

    def scan(self, items: Items) -> PageTable:
        """Hash every page of the items."""
        runs = [PageRun(name, 0, item.spec.nbytes) for name, item in items.items()]
        return PageTable([item.spec for item in items.values()], self.hash(items, runs))

    def hash(self, items: Items, runs: Runs) -> Rows:
        """Return the digests of the runs' pages, in order."""
        firsts = [0, *itertools.accumulate(page_count(run.size) for run in runs)]
        digests = np.empty((firsts[-1], DIGEST_WORDS), np.uint64)
        for group in _groups(items, runs):
            with self._opened(items, [runs[i] for i in group], writes=False) as (gpu, ranges):
                found = self.hasher.digests(spans_of(ranges), gpu)
            if len(group) == len(runs):
                return found
            for index in group:
                first, end = firsts[index : index + 2]
                digests[first:end], found = found[: end - first], found[end - first :]
        return digests

    def copy(
        self, items: Items, batch: Runs, buffer: Buffer, *, to_items: bool, alignment: int = 1
    ) -> list[int]:
        """Copy a batch into a buffer, or from there `to_items`. Return the runs' bounds in it."""
        offsets = [0, *itertools.accumulate(round_up(run.size, alignment) for run in batch)]
        for group in _groups(items, batch):
            with self._opened(items, [batch[i] for i in group], writes=to_items) as (gpu, ranges):
                for index, (address, size) in zip(group, ranges, strict=True):
                    staged = buffer.ctypes.data + offsets[index]
                    to, source = (address, staged) if to_items else (staged, address)
                    _copy(gpu, to, source, size, [address])
        return offsets

    def copy_item(self, to: StateItem, source: StateItem) -> None:
        """Copy as many leading bytes as both items have."""
        runs = [PageRun("", 0, min(to.spec.nbytes, source.spec.nbytes))]
        with (
            self._opened({"": source}, runs, writes=False) as (source_gpu, [(start, size)]),
            self._opened({"": to}, runs, writes=True) as (gpu, [(address, _)]),
        ):
            _copy(gpu := gpu or source_gpu, address, start, size, [address, start])
            if gpu is not None:
                gpu.finish(0)

    @contextlib.contextmanager
    def _opened(
        self, items: Items, runs: Runs, *, writes: bool
    ) -> Iterator[tuple[Gpu | None, list[tuple[int, int]]]]:
        """Yield the GPU of runs that are on one device, and each run's address and size."""
        # A strided item is copied only where the runs lie. Else batches would take quadratic time.
        copied: dict[str, ByteRange] = {}
        for run in (run for run in runs if items[run.name].needs_copy):
            start, end = copied.get(run.name, (run.first * PAGE, run.end))
            copied[run.name] = min(start, run.first * PAGE), max(end, run.end)
        gpu = self._gpu(items[runs[0].name].ordinal)
        with contextlib.ExitStack() as stack:
            if gpu is not None and copied:
                gpu.call("cuCtxSynchronize")  # The copies are ordered after only one stream.
            addresses = {
                name: stack.enter_context(items[name].opened(copied.get(name), writes=writes))
                for name in dict.fromkeys(run.name for run in runs)
            }
            if gpu is not None:
                gpu.call("cuCtxSynchronize")
                stack.callback(gpu.finish, 0)
            yield gpu, [(addresses[name] + first * PAGE, size) for name, first, size in runs]

    def _gpu(self, ordinal: int | None) -> Gpu | None:
        if ordinal is not None and ordinal not in self._gpus:
            self._gpus[ordinal] = Gpu(devices.driver(), ordinal)
        return None if ordinal is None else self._gpus[ordinal]


def _groups(items: Items, runs: Runs) -> Iterator[list[int]]:
    """Yield the indices of runs that are on one device, and whose copies take bounded memory."""
    for ordinal in {items[run.name].ordinal for run in runs}:
        group: list[int] = []
        copied: set[StateItem] = set()
        room = _MAX_COPY_BYTES
        for index, run in enumerate(runs):
            if (item := items[run.name]).ordinal != ordinal:
                continue
            if item.needs_copy and item not in copied:
                if copied and item.spec.nbytes > room:
                    yield group
                    group, copied, room = [], set(), _MAX_COPY_BYTES
                copied.add(item)
                room -= item.spec.nbytes
            group.append(index)
        yield group


def _copy(gpu: Gpu | None, to: int, source: int, size: int, paged: Sequence[int]) -> None:
    """Copy in pieces that each stay within one GPU page after each of the addresses in `paged`.

    The driver decides by a copy's first byte whether its memory is on the GPU or the host.
    """
    if gpu is None:
        ctypes.memmove(to, source, size)
        return
    cuts = {0, size}.union(*(range(-start % GRANULE, size, GRANULE) for start in paged))
    for start, end in itertools.pairwise(sorted(cuts)):
        gpu.copy(to + start, source + start, end - start, 0)
