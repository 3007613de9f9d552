"""Adding a checkpoint. It exists once its manifest is renamed, and changes no earlier file."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from overspill._base.errors import ArgumentError, CheckpointError, NoRoomError, warn
from overspill.memory.hashing import PAGE, page_count
from overspill.state.checkpoint import pruning, scrubbing
from overspill.state.checkpoint.folder import (
    DAMAGED,
    MANIFEST,
    PAGES,
    UNFINISHED,
    Folder,
    sync_folder,
)
from overspill.state.checkpoint.manifest import (
    ALIGNMENT,
    COLUMNS,
    DIGEST,
    FILE,
    OFFSET,
    Manifest,
    NewerError,
)
from overspill.state.job.device_io import Buffer, Reach, Run, batches, offsets_of, runs_of
from overspill.state.job.job import Capture, Job
from overspill.state.job.ledger import changed
from overspill.state.results import CheckpointInfo

_BUFFERS = 2
_HEALED = "{} is damaged, so this checkpoint is a full one. Earlier ones may not restore."


def save(path: Any, job: Job, keep: int | None, *, full: bool = False) -> CheckpointInfo:
    folder, capture = Folder(path), job.capture()
    if keep is not None:
        pruning.check_keep(keep)
    job.require_complete(capture)
    notes: list[str] = []
    try:
        _make(folder.path.absolute())
        with folder.locked():
            manifest = _add(folder, capture, keep, full, notes)
            if keep is not None:
                _prune(folder, keep, notes)
            scrubbing.begin(folder, manifest, keep)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise NoRoomError(
                f"There is no room for a checkpoint in {folder.path}: {error.strerror}. Earlier "
                "ones are whole. Make room, for instance with `overspill checkpoint prune`."
            ) from None
        raise ArgumentError(
            f"Cannot write a checkpoint to {folder.path}: {error.strerror}. Name a folder that you "
            "can write to, or make."
        ) from None
    for note in notes:  # only now, since a program may have made warnings into errors
        warn(note)
    sizes = {"total_bytes": manifest.total_bytes, "written_bytes": manifest.written_bytes}
    return CheckpointInfo(number=manifest.number, **sizes)


def _make(path: Path) -> None:
    if not path.is_dir():
        _make(path.parent)
        path.mkdir(exist_ok=True)
        sync_folder(path.parent)


def _prune(folder: Folder, keep: int, notes: list[str]) -> None:
    try:
        pruning.require_successor(folder, keep)
        pruning.prune_locked(folder, keep)
    except (CheckpointError, OSError) as error:
        notes.append(f"The checkpoint was written, but old ones were not pruned: {error}")


def _add(
    folder: Folder, capture: Capture, keep: int | None, full: bool, notes: list[str]
) -> Manifest:
    number = max(folder.numbers(), default=0) + 1
    base = _base(folder, number - 1, full, notes)
    pages, unfinished = folder.file(number, PAGES), folder.file(number, UNFINISHED)
    for leftover in (pages, unfinished, folder.file(number, DAMAGED)):
        leftover.unlink(missing_ok=True)  # it may have another name, in a copy of the folder
    try:
        with Reach(base.seed if base else None) as reach:
            rows = sum(item.spec.pages for item in capture.items.values())
            table = np.zeros((rows, COLUMNS), np.uint64)
            manifest = Manifest(number, int(time.time()), reach.hasher.seed, capture.outline, table)
            for name, digests in reach.digests(capture.items.values()).items():
                manifest.rows[name][:, DIGEST] = digests
            runs = _inherit(folder, manifest, base, notes)
            if base and (damaged := scrubbing.finish(folder, base, manifest, keep)):
                notes.append(_HEALED.format(folder.file(damaged, PAGES)))
                runs = _inherit(folder, manifest, None, notes)
            scrubbing.stop(folder)
            with pages.open("xb") as file:
                _write_pages(file, manifest, runs, capture, reach)
                _sync(file)
            _require_unchanged(manifest, runs, capture, reach)
        with unfinished.open("xb") as file:
            file.write(manifest.encode())
            _sync(file)
        sync_folder(folder.path)
    except BaseException:
        for path in (unfinished, pages):
            with contextlib.suppress(OSError):
                path.unlink()
        raise
    unfinished.rename(folder.file(number, MANIFEST))
    sync_folder(folder.path)
    return manifest


def _base(folder: Folder, number: int, full: bool, notes: list[str]) -> Manifest | None:
    """Where one page has rotted others may have, so nothing is taken from a damaged one."""
    if not number:
        return None
    try:
        base = folder.manifest(number)
    except NewerError:
        raise
    except CheckpointError:
        damaged = folder.file(number, MANIFEST)
    else:
        marked = [each for each in folder.numbers(DAMAGED) if each in base.table[:, FILE]]
        if not marked:
            return None if full else base
        damaged = folder.file(marked[0], PAGES)
    notes.append(_HEALED.format(damaged))
    return None


def _inherit(
    folder: Folder, manifest: Manifest, base: Manifest | None, notes: list[str]
) -> list[Run]:
    """Give unchanged pages their places in earlier files, and return the others."""
    sizes = {spec.name: spec.nbytes for spec in base.specs} if base else {}
    lost = list(folder.short_files(base)) if base else []
    if lost:
        path = folder.file(lost[0], PAGES)
        notes.append(f"{path} is missing or cut off, so its pages were written anew.")
    runs: list[Run] = []
    for spec in manifest.specs:
        rows = manifest.rows[spec.name]
        before = base.rows.get(spec.name, rows) if base else rows
        is_new = changed(rows[:, DIGEST], spec.nbytes, before[:, DIGEST], sizes.get(spec.name, 0))
        rows[: len(before), FILE:] = before[: len(rows), FILE:]
        if lost:
            is_new |= np.isin(rows[:, FILE], lost)
        rows[is_new, FILE] = manifest.number
        runs += runs_of(spec.name, spec.nbytes, is_new)
    return runs


def _write_pages(
    file: BinaryIO, manifest: Manifest, runs: Sequence[Run], capture: Capture, reach: Reach
) -> None:
    """One buffer is filled while another is written."""
    writes: deque[tuple[Future[int], Buffer]] = deque()
    written = 0
    with ThreadPoolExecutor(1) as writer:
        for batch in batches(runs, ALIGNMENT):
            if len(writes) < _BUFFERS:
                buffer = reach.buffer()
            else:
                write, buffer = writes.popleft()
                write.result()
            starts = offsets_of(batch, ALIGNMENT)
            reach.carry([(capture.items[r.name], r) for r in batch], buffer, starts, into=False)
            for run, start, end in zip(batch, starts, starts[1:], strict=False):
                buffer[start + run.size : end] = 0
                rows = manifest.rows[run.name][run.pages]
                rows[:, OFFSET] = written + start + PAGE * np.arange(page_count(run.size))
            writes.append((writer.submit(file.write, buffer[: starts[-1]].data), buffer))
            written += starts[-1]
        for write, _ in writes:
            write.result()


def _require_unchanged(
    manifest: Manifest, runs: Sequence[Run], capture: Capture, reach: Reach
) -> None:
    again = reach.digests_of([(capture.items[run.name], run) for run in runs])
    for run, digests in zip(runs, again, strict=True):
        if (manifest.rows[run.name][run.pages, DIGEST] != digests).any():
            raise CheckpointError(
                f"{run.name!r} changed while it was being written, so no checkpoint was added. "
                "Take one between steps, while no other thread works on the state."
            )


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
