"""Scrubbing reads the pages that checkpoints share, to find damage while it can still be healed.

The pages are divided into slices. After each save a thread reads one slice from the disk, and
records how far it got. The next save, in whichever process, reads what is left of that slice.
"""

import contextlib
import hashlib
import threading

import numpy as np

from overspill._base.sizes import MIB
from overspill.state.checkpoint.folder import DAMAGED, PAGES, CheckpointFolder, DamagedPageError
from overspill.state.checkpoint.manifest import FILE, OFFSET, SIZE, Manifest, in_disk_order
from overspill.state.checkpoint.reader import PageReader
from overspill.state.job.page_table import Rows

SCRUBBED = "scrubbed"

_MAX_SAVES = 10  # Damage is healed within so many saves, if `keep` is larger or is not given.
_SMALL = 32 * MIB  # A save reads up to so much from the disk. More may come from the page cache.
_STRIPE = 16 * MIB


def find_damage(folder: CheckpointFolder, manifest: Manifest, rows: Rows) -> int | None:
    """Read the pages. If one is damaged, mark its file and return that file's number."""
    try:
        PageReader(folder, manifest, direct=bool(rows[:, SIZE].sum() <= _SMALL)).verify(rows)
    except DamagedPageError as damage:
        folder.file(damage.file, DAMAGED).touch()
        return damage.file
    return None


def finish(folder: CheckpointFolder, base: Manifest, shared: Rows, keep: int | None) -> int | None:
    """Call `find_damage` on those of the pages that a save shares with `base` that are due."""
    due = base.pages.rows
    if keep != 1 and base.total_bytes > _SMALL:
        due = _slice_of(base, keep)
        with contextlib.suppress(OSError, ValueError):
            name, count = folder.file(base.number, SCRUBBED).read_bytes().split()
            due = due[int(count) :] if name == _name_of(due) else due
    stop(folder)
    ours, theirs = (rows[:, FILE] << np.uint64(43) | rows[:, OFFSET] for rows in (due, shared))
    return find_damage(folder, base, due[np.isin(ours, theirs)])


def stop(folder: CheckpointFolder) -> None:
    """End the folder's scrubbing threads, in any process, by removing their records."""
    for number in folder.numbers(SCRUBBED):
        folder.file(number, SCRUBBED).unlink()


def start(folder: CheckpointFolder, manifest: Manifest, keep: int | None) -> None:
    """Start the thread that reads a slice. The process waits for it at exit."""
    if manifest.total_bytes > _SMALL:
        with contextlib.suppress(OSError):
            folder.file(manifest.number, SCRUBBED).touch()
            arguments = (CheckpointFolder(folder.path.absolute()), manifest, keep)
            threading.Thread(target=_scrub, args=arguments, name="overspill-scrub").start()


def _scrub(folder: CheckpointFolder, manifest: Manifest, keep: int | None) -> None:
    due, record = _slice_of(manifest, keep), folder.file(manifest.number, SCRUBBED)
    name, count = _name_of(due), 0
    with contextlib.suppress(OSError):
        try:
            for pages in PageReader(folder, manifest, direct=True).stream(due):
                count += len(pages)
                with record.open("r+b") as file:
                    file.write(b"%s %d\n" % (name, count))
        except DamagedPageError as damage:
            # If either is gone, a later save has pruned the page or the folder is being removed.
            if record.exists() and folder.file(damage.file, PAGES).exists():
                folder.file(damage.file, DAMAGED).touch()


def _slice_of(manifest: Manifest, keep: int | None) -> Rows:
    """Return the pages to read after this checkpoint. A page always stays in its slice.

    What is read after one save is healed by the next, so there is one slice fewer than `keep`.
    """
    slices = (min(keep, _MAX_SAVES) if keep and keep > 1 else _MAX_SAVES) - 1
    rows = manifest.pages.rows
    stripes = rows[:, FILE] + rows[:, OFFSET] // _STRIPE
    return in_disk_order(rows[stripes % slices == manifest.number % slices])


def _name_of(due: Rows) -> bytes:
    return hashlib.sha256(due.tobytes()).hexdigest().encode()
