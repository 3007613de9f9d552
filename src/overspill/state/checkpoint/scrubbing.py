"""Reading the pages that checkpoints share, so that damage is found while it can be healed.

The pages are divided into slices. After each save a thread reads one slice from the disk, and
records how far it got. The next save, in whichever process, reads what is left of that slice.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import itertools
import mmap
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from overspill._base.sizes import MIB
from overspill.memory.hashing import PAGE, Hasher, differing
from overspill.state.checkpoint.folder import DAMAGED, PAGES, SCRUBBED, Folder
from overspill.state.checkpoint.manifest import ALIGNMENT, DIGEST, FILE, OFFSET, Manifest, Rows

_MOST_SAVES = 10
"""Damage is healed within so many saves, if `keep` is larger or not given."""
_SMALL = 32 * MIB
"""A save reads so much from the disk itself. More may come from the page cache."""
_STRIPE = 16 * MIB
_BATCH_PAGES = 32
"""The hasher starts no threads for so few, which it could not do while Python exits."""
_MOST_THREADS = 8
_SIZE = -1
"""The column that `pages_of` adds."""


class _DamageError(Exception):
    """Its argument is the number of a file of pages."""


def pages_of(manifest: Manifest) -> Rows:
    """Its rows, each with the page's size, in the order in which they lie on the disk."""
    rows = np.column_stack((manifest.table, manifest.sizes))
    return rows[np.lexsort((rows[:, OFFSET], rows[:, FILE]))]


def find_damage(folder: Folder, seed: bytes, pages: Rows) -> int | None:
    """Read the pages. If one is damaged, mark its file and return that file's number."""
    hasher, is_small = Hasher(seed), bool(pages[:, _SIZE].sum() <= _SMALL)
    count = 1 if is_small else min(_MOST_THREADS, len(os.sched_getaffinity(0)))

    def read(share: Rows) -> None:
        for _ in _read(folder, hasher, share, direct=is_small):
            pass

    try:
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(read, np.array_split(pages, count)))
    except _DamageError as damage:
        folder.file(damage.args[0], DAMAGED).touch()
        return int(damage.args[0])
    return None


def finish(folder: Folder, base: Manifest, manifest: Manifest, keep: int | None) -> int | None:
    """Read what is due of the pages that `manifest` takes from `base`, as `find_damage` does."""
    due = pages_of(base)
    if keep != 1 and base.total_bytes > _SMALL:
        due = _slice_of(base, keep)
        with contextlib.suppress(OSError, ValueError):
            name, count = folder.file(base.number, SCRUBBED).read_bytes().split()
            due = due[int(count) :] if name == _name_of(due) else due
    stop(folder)
    return find_damage(folder, base.seed, due[np.isin(_places(due), _places(manifest.table))])


def stop(folder: Folder) -> None:
    """A thread ends once its record is gone."""
    for number in folder.numbers(SCRUBBED):
        folder.file(number, SCRUBBED).unlink()


def begin(folder: Folder, manifest: Manifest, keep: int | None) -> None:
    """The process waits for the thread when it exits. If it is killed, the next save goes on."""
    if manifest.total_bytes <= _SMALL:
        return
    folder, due = Folder(folder.path.absolute()), _slice_of(manifest, keep)
    record = folder.file(manifest.number, SCRUBBED)
    with contextlib.suppress(OSError):
        record.touch()
        arguments = (folder, Hasher(manifest.seed), due, record)
        threading.Thread(target=_scrub, args=arguments, name="overspill-scrub").start()


def _scrub(folder: Folder, hasher: Hasher, due: Rows, record: Path) -> None:
    name = _name_of(due)
    with contextlib.suppress(OSError):
        try:
            for count in _read(folder, hasher, due, direct=True):
                with record.open("r+b") as file:
                    file.write(b"%s %d\n" % (name, count))
        except _DamageError as damage:
            # Otherwise a later save may have pruned the page, or the folder is being removed.
            if record.exists() and folder.file(damage.args[0], PAGES).exists():
                folder.file(damage.args[0], DAMAGED).touch()


def _slice_of(manifest: Manifest, keep: int | None) -> Rows:
    """A page stays in its slice. What is read after one save is healed by the next, so healing
    within `keep` saves takes one slice fewer than that."""
    slices = (min(keep, _MOST_SAVES) if keep and keep > 1 else _MOST_SAVES) - 1
    pages = pages_of(manifest)
    due: Rows = pages[
        (pages[:, FILE] + pages[:, OFFSET] // _STRIPE) % slices == manifest.number % slices
    ]
    return due


def _name_of(due: Rows) -> bytes:
    return hashlib.sha256(due.tobytes()).hexdigest().encode()


def _places(rows: Rows) -> Rows:
    return rows[:, FILE] << np.uint64(43) | rows[:, OFFSET]


def _read(folder: Folder, hasher: Hasher, pages: Rows, *, direct: bool) -> Iterator[int]:
    """Yield how many pages have been found whole so far."""
    buffer = np.frombuffer(mmap.mmap(-1, _BATCH_PAGES * PAGE, mmap.MAP_PRIVATE), np.uint8)
    for done in range(0, len(pages), _BATCH_PAGES):
        batch = pages[done : done + _BATCH_PAGES]
        files, offsets, sizes = batch[:, [FILE, OFFSET, _SIZE]].astype(np.int64).T
        padded = -(-sizes // ALIGNMENT) * ALIGNMENT
        starts = padded.cumsum() - padded
        breaks = (np.diff(files) != 0) | (np.diff(offsets) != padded[:-1])
        for first, end in itertools.pairwise([0, *(np.flatnonzero(breaks) + 1), len(batch)]):
            to = buffer[starts[first] : starts[end - 1] + padded[end - 1]]
            count = _read_into(to.data, folder.file(files[first], PAGES), offsets[first], direct)
            if starts[first] + count < starts[end - 1] + sizes[end - 1]:
                raise _DamageError(files[first])
        spans = np.column_stack((starts + buffer.ctypes.data, sizes)).astype(np.uint64)
        for file in files[differing(hasher.digests(spans), batch[:, DIGEST])]:
            raise _DamageError(file)
        yield done + len(batch)


def _read_into(to: memoryview, path: Path, offset: int, direct: bool) -> int:
    """The page cache can hold a good copy of what is bad on the disk, so `direct` bypasses it."""
    try:
        fd = os.open(path, os.O_RDONLY | (os.O_DIRECT if direct else 0))
        try:
            return os.preadv(fd, [to], offset)
        finally:
            os.close(fd)
    except OSError as error:
        is_unsupported = direct and error.errno == errno.EINVAL
        return _read_into(to, path, offset, direct=False) if is_unsupported else 0
