"""This module reads a checkpoint's pages from the disk, and compares them with their digests."""

import errno
import itertools
import mmap
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from overspill.memory.hashing import PAGE, Digests, Hasher, Spans, differing
from overspill.state.checkpoint.folder import PAGES, CheckpointFolder, DamagedPageError
from overspill.state.checkpoint.manifest import ALIGNMENT, DIGEST, FILE, Manifest, in_disk_order
from overspill.state.job.items import Buffer
from overspill.state.job.page_table import Rows

_BATCH_PAGES = 32  # The hasher starts no threads for so few, which it could not while Python exits.
_MAX_THREADS, _MIN_PAGES_PER_THREAD = 8, 128


class PageReader:
    """A PageReader takes rows of a manifest, and raises `DamagedPageError` for a bad page."""

    def __init__(self, folder: CheckpointFolder, manifest: Manifest, direct: bool = False) -> None:
        """`direct` bypasses the page cache, which can hold a good copy of a rotted page."""
        self._folder, self._pages, self._direct = folder, manifest.pages, direct
        self._hasher = Hasher(manifest.seed)

    def read(self, rows: Rows, buffer: Buffer) -> Spans:
        """Read the pages into the buffer, aligned as in a file, and return where they are."""
        files, offsets, sizes = rows[:, FILE:].astype(np.int64).T
        padded = sizes + -sizes % ALIGNMENT
        starts = padded.cumsum() - padded
        breaks = (np.diff(files) != 0) | (np.diff(offsets) != padded[:-1])
        for first, end in itertools.pairwise([0, *(np.flatnonzero(breaks) + 1), len(rows)]):
            path = self._folder.file(files[first], PAGES)
            to = buffer[starts[first] : starts[end - 1] + padded[end - 1]]
            try:
                count = _read_into(to.data, path, offsets[first], self._direct)
            except OSError as error:
                raise DamagedPageError(files[first], f"{path}: {error.strerror}") from None
            if starts[first] + count < starts[end - 1] + sizes[end - 1]:
                raise DamagedPageError(files[first], f"{path} is cut off")
        return np.column_stack((starts + buffer.ctypes.data, sizes)).astype(np.uint64)

    def compare(self, rows: Rows, digests: Digests) -> None:
        for row in rows[differing(digests, rows[:, DIGEST])]:
            file, offset, _ = row[FILE:].tolist()
            name = self._pages.runs((self._pages.rows == row).all(axis=1))[0].name
            raise DamagedPageError(
                file,
                f"the page at byte {offset:,} of {self._folder.file(file, PAGES)}, which is part "
                f"of {name!r}, does not match its digest",
            )

    def stream(self, rows: Rows) -> Iterator[list[Buffer]]:
        """Yield batches of verified pages. Each batch is overwritten by the next."""
        buffer = np.frombuffer(mmap.mmap(-1, _BATCH_PAGES * PAGE, mmap.MAP_PRIVATE), np.uint8)
        for first in range(0, len(rows), _BATCH_PAGES):
            spans = self.read(batch := rows[first : first + _BATCH_PAGES], buffer)
            self.compare(batch, self._hasher.digests(spans))
            origin = buffer.ctypes.data
            yield [buffer[address - origin :][:size] for address, size in spans.tolist()]

    def contents(self, name: str) -> Buffer:
        """Return the verified bytes of an item that is not empty."""
        return np.concatenate([np.concatenate(pages) for pages in self.stream(self._pages[name])])

    def verify(self, rows: Rows) -> None:
        def verify_share(share: Rows) -> None:
            for _ in self.stream(share):
                if is_over.is_set():  # Another share is damaged, or the user has interrupted.
                    return

        is_over, most = threading.Event(), min(_MAX_THREADS, len(os.sched_getaffinity(0)))
        with ThreadPoolExecutor(count := min(most, 1 + len(rows) // _MIN_PAGES_PER_THREAD)) as pool:
            try:
                list(pool.map(verify_share, np.array_split(in_disk_order(rows), count)))
            finally:
                is_over.set()


def verify_checkpoint(folder: CheckpointFolder, number: int | None) -> Manifest:
    manifest = folder.open(number)
    with folder.reporting_damage(manifest.number):
        PageReader(folder, manifest).verify(manifest.pages.rows)
    return manifest


def _read_into(to: memoryview, path: Path, offset: int, direct: bool) -> int:
    flags = os.O_RDONLY | (os.O_DIRECT if direct else 0)
    try:
        with open(path, "rb", 0 if direct else -1, opener=lambda *_: os.open(path, flags)) as file:
            file.seek(offset)
            return int(file.readinto(to))  # type: ignore[attr-defined]
    except OSError as error:
        if direct and error.errno == errno.EINVAL:  # The file system has no direct I/O.
            return _read_into(to, path, offset, direct=False)
        raise
