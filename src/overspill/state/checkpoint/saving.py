"""This module adds a checkpoint, which exists once its manifest is renamed into place."""

import contextlib
import errno
import itertools
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import numpy as np

from overspill._base.errors import ArgumentError, CheckpointError, NoRoomError, warn
from overspill.memory.hashing import differing
from overspill.state.checkpoint import maintenance
from overspill.state.checkpoint import manifest as manifests
from overspill.state.checkpoint.folder import CheckpointFolder
from overspill.state.checkpoint.manifest import ALIGNMENT, DIGEST, FILE, OFFSET, SIZE, Manifest
from overspill.state.job.items import Items
from overspill.state.job.job import JobState, StateCapture
from overspill.state.job.pages import DeviceIO, PageTable, batches
from overspill.state.results import CheckpointInfo

_log = logging.getLogger(__name__)
_HEALED = "{} is damaged, so this checkpoint is a full one. Earlier ones may not restore."


def save(path: Any, job: JobState, keep: int | None, *, full: bool = False) -> CheckpointInfo:
    folder, capture, notes = CheckpointFolder(path), job.capture(), list[str]()
    if keep is not None:
        maintenance.check_keep(keep)
    try:
        folder.create()
        with folder.locked():
            manifest = _add(folder, capture, keep, full, notes)
            try:
                if keep is not None:
                    maintenance.prune_after_save(folder, keep)
            except (CheckpointError, OSError) as error:
                notes.append(f"The checkpoint was written, but old ones were not pruned: {error}")
            maintenance.start_scrubbing(folder, manifest, keep)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise NoRoomError(
                f"There is no room for a checkpoint in {folder.path}: {error.strerror}. Earlier "
                "ones are intact. Make room, for instance with `overspill checkpoint prune`."
            ) from None
        raise ArgumentError(
            f"Cannot write a checkpoint to {folder.path}: {error.strerror}. Name a folder that you "
            "can write to, or make."
        ) from None
    for note in notes:  # They come last, because a program may turn warnings into errors.
        warn(note)
    number, total, written = manifest.number, manifest.total_bytes, manifest.written_bytes
    _log.info("Checkpoint %d found %d of %d bytes dirty, and wrote them.", number, written, total)
    return CheckpointInfo(number=number, total_bytes=total, written_bytes=written)


def _add(
    folder: CheckpointFolder, capture: StateCapture, keep: int | None, full: bool, notes: list[str]
) -> Manifest:
    number = max(folder.numbers("manifest"), default=0) + 1
    base = _intact_manifest(folder, number - 1, notes) if number > 1 else None
    base = None if full else base
    page_file, unfinished = folder.file(number, "pages"), folder.file(number, "unfinished")
    for leftover in (page_file, unfinished, folder.file(number, "damaged")):
        leftover.unlink(missing_ok=True)  # It may have another name, in a copy of the folder.
    try:
        with contextlib.closing(DeviceIO(base.seed if base else None)) as io:
            scan = io.scan(capture.items)
            places = np.full((len(scan.rows), 2), number, np.uint64)  # The offsets are set later.
            pages = manifests.page_table(scan.specs, scan.rows, places)
            manifest = Manifest(number, int(time.time()), io.hasher.seed, capture.schema, pages)
            if base:
                _share_clean_pages(folder, pages, base, keep, notes)
            maintenance.stop_scrubbing(folder)
            with page_file.open("xb") as file:
                _write_dirty_pages(file, manifest, capture.items, io)
        with unfinished.open("xb") as file:
            file.write(manifest.encode())
            _sync(file)
        folder.sync()
    except BaseException:
        for path in (unfinished, page_file):
            with contextlib.suppress(OSError):
                path.unlink()
        raise
    unfinished.rename(folder.file(number, "manifest"))
    folder.sync()
    return manifest


def _intact_manifest(folder: CheckpointFolder, number: int, notes: list[str]) -> Manifest | None:
    """Return a checkpoint if none of it is damaged. Where one page has rotted, others may have."""
    try:
        damaged = folder.marked_files(manifest := folder.manifest(number))
    except manifests.NewerFormatError:
        raise
    except CheckpointError:
        damaged = [folder.file(number, "manifest")]
    notes += map(_HEALED.format, damaged[:1])
    return None if damaged else manifest


def _share_clean_pages(
    folder: CheckpointFolder, pages: PageTable, base: Manifest, keep: int | None, notes: list[str]
) -> None:
    """Point the pages that have not changed since `base` at their places in earlier files."""
    earlier = pages.rows_from(base.pages)
    is_clean = ~differing(pages.rows[:, DIGEST], earlier[:, DIGEST])
    for file, problem in folder.short_files(base).items():
        notes.append(f"{problem}, so its pages were written anew.")
        is_clean &= earlier[:, FILE] != file
    if damaged := maintenance.scrub_due(folder, base, shared := earlier[is_clean], keep):
        notes.append(_HEALED.format(folder.file(damaged, "pages")))
    else:
        pages.rows[is_clean] = shared


def _write_dirty_pages(file: BinaryIO, manifest: Manifest, items: Items, io: DeviceIO) -> None:
    """Write the checkpoint's own pages, filling one buffer while the other is being written."""
    rows = manifest.pages.rows
    runs = manifest.pages.runs(is_dirty := rows[:, FILE] == manifest.number)
    padded = (rows[is_dirty, SIZE] + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT
    rows[is_dirty, OFFSET] = padded.cumsum() - padded
    buffers = itertools.cycle(io.new_buffer() for _ in range(2))
    with ThreadPoolExecutor(1) as writer:
        write = writer.submit(file.write, b"")
        for batch, buffer in zip(batches(runs, ALIGNMENT), buffers, strict=False):
            offsets = io.copy(items, batch, buffer, to_items=False, alignment=ALIGNMENT)
            for run, start, end in zip(batch, offsets, offsets[1:], strict=False):
                buffer[start + run.size : end] = 0
            write.result()
            write = writer.submit(file.write, buffer[: offsets[-1]].data)
        write.result()
    _sync(file)
    is_dirty[is_dirty] = differing(io.hash(items, runs), rows[is_dirty, DIGEST])
    for run in manifest.pages.runs(is_dirty):
        raise CheckpointError(
            f"{run.name!r} changed while it was being written, so no checkpoint was added. Take "
            "one between steps, while no other thread works on the state."
        )


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
