"""Hashing, reading and writing items' pages, on whichever devices they are."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from overspill._base.sizes import GRANULE, MIB, round_up
from overspill.arrays import devices
from overspill.memory.gpu import Gpu
from overspill.memory.hashing import PAGE, Digests, Hasher, page_count, spans_of
from overspill.state.job.items import Item, Stretch

Buffer = NDArray[np.uint8]

BATCH = 16 * MIB
_MOST_IN_COPIES = 32 * MIB
_CHOSEN = re.compile(b"\x01\x01*")  # a plain first byte makes the search fast


class Run(NamedTuple):
    """Bytes of an item, from the start of a page on."""

    name: str
    first: int
    size: int

    @property
    def pages(self) -> slice:
        return slice(self.first, self.first + page_count(self.size))


def runs_of(name: str, nbytes: int, is_chosen: NDArray[np.bool_]) -> Iterator[Run]:
    for chosen in _CHOSEN.finditer(is_chosen.tobytes()):
        first, end = chosen.span()
        yield Run(name, first, min(nbytes, end * PAGE) - first * PAGE)


def by_run(digests: Digests, runs: Iterable[Run]) -> list[Digests]:
    ends = itertools.accumulate((page_count(run.size) for run in runs), initial=0)
    return [digests[first:end] for first, end in itertools.pairwise(ends)]


def batches(runs: Iterable[Run], alignment: int = 1) -> Iterator[list[Run]]:
    """Each fits a buffer, with its runs starting on multiples of `alignment`."""
    batch: list[Run] = []
    room = BATCH
    for name, first, size in runs:
        while size:
            if part := size if size <= room else room - room % PAGE:
                batch.append(Run(name, first, part))
                first, size, room = (
                    first + part // PAGE,
                    size - part,
                    room - round_up(part, alignment),
                )
            else:
                yield batch
                batch, room = [], BATCH
    if batch:
        yield batch


def offsets_of(batch: Sequence[Run], alignment: int = 1) -> list[int]:
    """Where each run starts in the buffer, and where the last one ends."""
    return [0, *itertools.accumulate(round_up(run.size, alignment) for run in batch)]


class Reach:
    """For one thread. Every call first waits for the work that is queued on the items' GPUs."""

    def __init__(self, seed: bytes | None = None) -> None:
        self.hasher = Hasher(seed)
        self._gpus: dict[int, Gpu] = {}

    def __enter__(self) -> Reach:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """The buffers end too."""
        self.hasher.close()
        while self._gpus:
            self._gpus.popitem()[1].close()

    def buffer(self) -> Buffer:
        """It is pinned if a GPU has been reached."""
        for gpu in self._gpus.values():
            address = gpu.pinned(BATCH)
            return np.ctypeslib.as_array((ctypes.c_uint8 * BATCH).from_address(address))
        return np.empty(BATCH, np.uint8)

    def digests(self, items: Iterable[Item]) -> dict[str, Digests]:
        items = list(items)
        whole = [(item, Run(item.spec.name, 0, item.spec.nbytes)) for item in items]
        return {i.spec.name: each for i, each in zip(items, self.digests_of(whole), strict=True)}

    def digests_of(self, runs: Sequence[tuple[Item, Run]]) -> list[Digests]:
        found: dict[int, Digests] = {}
        for group in _groups(runs):
            chosen = [runs[index] for index in group]
            with self._opened(chosen, writes=False) as addresses:
                ranges = [(addresses[item] + run.first * PAGE, run.size) for item, run in chosen]
                digests = self.hasher.digests(spans_of(ranges), self._gpu(chosen[0][0]))
            found |= zip(group, by_run(digests, (run for _, run in chosen)), strict=True)
        return [found[index] for index in range(len(runs))]

    def carry(
        self,
        runs: Sequence[tuple[Item, Run]],
        buffer: Buffer,
        offsets: Sequence[int],
        *,
        into: bool,
    ) -> None:
        """Copy the runs to those places in a buffer, or from there `into` the items."""
        for group in _groups(runs):
            with self._opened([runs[index] for index in group], writes=into) as addresses:
                for index in group:
                    (item, run), staged = runs[index], buffer.ctypes.data + offsets[index]
                    home = addresses[item] + run.first * PAGE
                    to, source = (home, staged) if into else (staged, home)
                    _copy(self._gpu(item), to, source, run.size, [home])

    def copy_start(self, to: Item, source: Item) -> None:
        """As many bytes as both have."""
        size, gpu = min(to.spec.nbytes, source.spec.nbytes), self._gpu(to) or self._gpu(source)
        run = Run(to.spec.name, 0, size)
        with (
            self._opened([(source, run)], writes=False) as a,
            self._opened([(to, run)], writes=True) as b,
        ):
            _copy(gpu, b[to], a[source], size, [b[to], a[source]])
            if gpu is not None:
                gpu.finish(0)

    @contextlib.contextmanager
    def _opened(
        self, runs: Sequence[tuple[Item, Run]], *, writes: bool
    ) -> Iterator[dict[Item, int]]:
        gpu, copied = self._gpu(runs[0][0]), _stretches_to_copy(runs)
        with contextlib.ExitStack() as stack:
            if gpu is not None and copied:
                gpu.call("cuCtxSynchronize")  # the copies follow only one stream
            addresses = {
                item: stack.enter_context(item.opened(copied.get(item), writes=writes))
                for item in dict(runs)
            }
            if gpu is not None:
                gpu.call("cuCtxSynchronize")
                stack.callback(gpu.finish, 0)
            yield addresses

    def _gpu(self, item: Item) -> Gpu | None:
        if item.ordinal is not None and item.ordinal not in self._gpus:
            self._gpus[item.ordinal] = Gpu(devices.driver(), item.ordinal)
        return None if item.ordinal is None else self._gpus[item.ordinal]


def _stretches_to_copy(runs: Iterable[tuple[Item, Run]]) -> dict[Item, Stretch]:
    """Copying all of an item for each batch would take quadratic time."""
    stretches: dict[Item, Stretch] = {}
    for item, run in runs:
        if item.needs_copy:
            start, end = run.first * PAGE, run.first * PAGE + run.size
            earlier = stretches.get(item, (start, end))
            stretches[item] = min(start, earlier[0]), max(end, earlier[1])
    return stretches


def _groups(runs: Sequence[tuple[Item, Run]]) -> Iterator[list[int]]:
    """The indices of runs on one device, whose items' copies take a bounded amount of memory."""
    for ordinal in {item.ordinal for item, _ in runs}:
        group: list[int] = []
        copied: set[Item] = set()
        room = _MOST_IN_COPIES
        for index, (item, _) in enumerate(runs):
            if item.ordinal != ordinal:
                continue
            if item.needs_copy and item not in copied:
                if copied and item.spec.nbytes > room:
                    yield group
                    group, copied, room = [], set(), _MOST_IN_COPIES
                copied.add(item)
                room -= item.spec.nbytes
            group.append(index)
        yield group


def _copy(gpu: Gpu | None, to: int, source: int, size: int, paged: Sequence[int]) -> None:
    """The driver judges a copy by its first byte, so none may cross from one page to the next."""
    if gpu is None:
        ctypes.memmove(to, source, size)
        return
    cuts = {0, size}.union(*(range(-start % GRANULE, size, GRANULE) for start in paged))
    for start, end in itertools.pairwise(sorted(cuts)):
        gpu.copy(to + start, source + start, end - start, 0)
