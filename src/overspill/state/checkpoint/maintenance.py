"""This module maintains a folder between saves, so that it stays small and can be restored.

Pruning removes old checkpoints, and the pages that no later one uses. Scrubbing reads the pages
that checkpoints share, to find damage while it can still be healed. After each save a thread reads
one slice of them, and records how far it got. The next save, in whichever process, reads the rest.
"""

import contextlib
import ctypes
import hashlib
import threading
from pathlib import Path
from typing import Any

import numpy as np

from overspill._base.errors import ArgumentError, CheckpointError
from overspill._base.sizes import MIB
from overspill.state.checkpoint.folder import CheckpointFolder, DamagedPageError, PageReader
from overspill.state.checkpoint.manifest import FILE, OFFSET, SIZE, Manifest, in_disk_order
from overspill.state.job.pages import Rows

Keep = int | None  # So many checkpoints are kept, or else all.

_MAX_SAVES = 10  # Damage is healed within so many saves, if `keep` is larger or is not given.
_SMALL = 32 * MIB  # A save reads up to so much from the disk. More may come from the page cache.
_STRIPE = 16 * MIB
_PUNCH_HOLE_AND_KEEP_SIZE = 3


def check_keep(keep: Any) -> None:
    if type(keep) is not int or keep < 1:
        raise ArgumentError(f"Cannot keep {keep!r:.80} checkpoints. Give a whole number from 1 up.")


def prune(path: Path, keep: int) -> list[int]:
    """Remove all but the last checkpoints, if those are intact. Return the numbers removed."""
    check_keep(keep)
    (folder := CheckpointFolder(path)).checkpoints()  # It raises before a stray lock file is made.
    with folder.locked():
        try:
            for number in folder.checkpoints()[-keep:]:
                folder.verify(number)
        except CheckpointError as error:
            raise CheckpointError(f"Nothing was pruned. {error}") from None
        return _remove_old(folder, keep)


def prune_after_save(folder: CheckpointFolder, keep: int) -> None:
    """Prune the locked folder, unless that might remove its last intact checkpoint.

    A page is in every checkpoint from the one that wrote it to the last that has it. So only pages
    that are newer than the oldest checkpoint need to be read, and not those just written.
    """
    if len(numbers := folder.checkpoints()) > keep:
        candidates = []
        for manifest in map(folder.open, numbers[-keep:]):
            files = (rows := manifest.pages.rows)[:, FILE]
            if not folder.marked_files(manifest):
                candidates.append((manifest, rows[(files > numbers[0]) & (files < numbers[-1])]))
        candidates.sort(key=lambda each: len(each[1]))
        if all(find_damage(folder, *each) is not None for each in candidates):
            raise CheckpointError(
                f"The last {keep} in {folder.path} are damaged. Take another checkpoint."
            )
    _remove_old(folder, keep)


def _remove_old(folder: CheckpointFolder, keep: int) -> list[int]:
    """Remove the manifests first, so that whichever are left at any moment are intact."""
    numbers = folder.checkpoints()
    used = np.concatenate([folder.open(number).pages.rows for number in numbers[-keep:]])
    for number in numbers[:-keep]:
        folder.file(number, "manifest").unlink()
    folder.sync()
    for number in folder.numbers("unfinished"):
        folder.file(number, "unfinished").unlink()
    for number in folder.numbers("pages"):
        if not (is_here := used[:, FILE] == number).any():
            folder.file(number, "pages").unlink()
        elif number not in numbers[-keep:]:
            _punch_holes(folder.file(number, "pages"), used[is_here])
    for number in set(folder.numbers("damaged")) - set(folder.numbers("pages")):
        folder.file(number, "damaged").unlink()
    return numbers[:-keep]


def _punch_holes(path: Path, used: Rows) -> None:
    """Free all of a file but the pages in use, if its file system can make holes."""
    if (status := path.stat()).st_nlink > 1 or path.is_symlink():
        return  # Its other name may belong to a copy of the folder.
    starts, first = np.unique(used[:, OFFSET], return_index=True)
    ends = starts + used[first, SIZE]
    fallocate = ctypes.CDLL(None).fallocate
    fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    with path.open("r+b") as file:
        for start, end in zip([0, *ends.tolist()], [*starts.tolist(), status.st_size], strict=True):
            if end - start >= status.st_blksize:
                fallocate(file.fileno(), _PUNCH_HOLE_AND_KEEP_SIZE, start, end - start)


def find_damage(folder: CheckpointFolder, manifest: Manifest, rows: Rows) -> int | None:
    """Read the pages. If one is damaged, mark its file and return that file's number."""
    try:
        PageReader(folder, manifest, direct=bool(rows[:, SIZE].sum() <= _SMALL)).verify(rows)
    except DamagedPageError as damage:
        folder.file(damage.file, "damaged").touch()
        return damage.file
    return None


def scrub_due(folder: CheckpointFolder, base: Manifest, shared: Rows, keep: Keep) -> int | None:
    """Call `find_damage` on those of the pages that a save shares with `base` that are due."""
    due = base.pages.rows
    if keep != 1 and base.total_bytes > _SMALL:
        due = _slice_of(base, keep)
        with contextlib.suppress(OSError, ValueError):
            name, count = folder.file(base.number, "scrubbed").read_bytes().split()
            due = due[int(count) :] if name == _name_of(due) else due
    stop_scrubbing(folder)
    ours, theirs = (rows[:, FILE] << np.uint64(43) | rows[:, OFFSET] for rows in (due, shared))
    return find_damage(folder, base, due[np.isin(ours, theirs)])


def stop_scrubbing(folder: CheckpointFolder) -> None:
    """End the folder's scrubbing threads, in any process, by removing their records."""
    for number in folder.numbers("scrubbed"):
        folder.file(number, "scrubbed").unlink()


def start_scrubbing(folder: CheckpointFolder, manifest: Manifest, keep: Keep) -> None:
    """Start the thread that reads a slice. The process waits for it at exit."""
    if manifest.total_bytes > _SMALL:
        with contextlib.suppress(OSError):
            folder.file(manifest.number, "scrubbed").touch()
            arguments = (CheckpointFolder(folder.path.absolute()), manifest, keep)
            threading.Thread(target=_scrub, args=arguments, name="overspill-scrub").start()


def _scrub(folder: CheckpointFolder, manifest: Manifest, keep: Keep) -> None:
    due, record = _slice_of(manifest, keep), folder.file(manifest.number, "scrubbed")
    name, count = _name_of(due), 0
    with contextlib.suppress(OSError):
        try:
            for pages in PageReader(folder, manifest, direct=True).stream(due):
                count += len(pages)
                with record.open("r+b") as file:
                    file.write(b"%s %d\n" % (name, count))
        except DamagedPageError as damage:
            # If either is gone, a later save has pruned the page or the folder is being removed.
            if record.exists() and folder.file(damage.file, "pages").exists():
                folder.file(damage.file, "damaged").touch()


def _slice_of(manifest: Manifest, keep: Keep) -> Rows:
    """Return the pages to read after this checkpoint. A page always stays in its slice.

    What is read after one save is healed by the next, so there is one slice fewer than `keep`.
    """
    slices = (min(keep, _MAX_SAVES) if keep and keep > 1 else _MAX_SAVES) - 1
    rows = manifest.pages.rows
    stripes = rows[:, FILE] + rows[:, OFFSET] // _STRIPE
    return in_disk_order(rows[stripes % slices == manifest.number % slices])


def _name_of(due: Rows) -> bytes:
    return hashlib.sha256(due.tobytes()).hexdigest().encode()
