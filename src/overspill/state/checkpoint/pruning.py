"""Removing old checkpoints, and the pages that no later one uses."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from overspill._base.errors import ArgumentError, CheckpointError
from overspill.state.checkpoint import scrubbing
from overspill.state.checkpoint.folder import (
    DAMAGED,
    MANIFEST,
    PAGES,
    UNFINISHED,
    Folder,
    sync_folder,
)
from overspill.state.checkpoint.manifest import FILE, OFFSET
from overspill.state.job.schema import is_count

_PUNCH_HOLE_AND_KEEP_SIZE = 3


def check_keep(keep: Any) -> None:
    if not (is_count(keep) and keep):
        raise ArgumentError(f"Cannot keep {keep!r:.80} checkpoints. Give a whole number from 1 up.")


def prune(folder: Folder, keep: int) -> list[int]:
    """Return the numbers of those that went. None goes unless all that stay are whole."""
    check_keep(keep)
    folder.existing()
    with folder.locked():
        try:
            for manifest in map(folder.open, folder.existing()[-keep:]):
                folder.verify(manifest, manifest.specs)
        except CheckpointError as error:
            raise CheckpointError(f"Nothing was pruned. {error}") from None
        return prune_locked(folder, keep)


def require_successor(folder: Folder, keep: int) -> None:
    """After a save, raise unless a checkpoint that stays is whole whenever one that goes is.

    A page is in every checkpoint from the one that wrote it to the last that has it. So only pages
    that are newer than the oldest checkpoint need to be read, and not those just written.
    """
    if len(numbers := folder.existing()) <= keep:
        return
    marked, candidates = folder.numbers(DAMAGED), []
    for manifest in map(folder.open, numbers[-keep:]):
        files = (pages := scrubbing.pages_of(manifest))[:, FILE]
        if not np.isin(files, marked).any():
            candidates.append((manifest.seed, pages[(files > numbers[0]) & (files < numbers[-1])]))
    for seed, pages in sorted(candidates, key=lambda each: len(each[1])):
        if scrubbing.find_damage(folder, seed, pages) is None:
            return
    raise CheckpointError(f"The last {keep} in {folder.path} are damaged. Take another checkpoint.")


def prune_locked(folder: Folder, keep: int) -> list[int]:
    """Manifests go first, so that whichever are left at any moment are whole."""
    numbers = folder.existing()
    kept = [folder.open(number) for number in numbers[-keep:]]
    for number in numbers[:-keep]:
        folder.file(number, MANIFEST).unlink()
    sync_folder(folder.path)
    for number in folder.numbers(UNFINISHED):
        folder.file(number, UNFINISHED).unlink()
    files, starts = np.concatenate([each.table[:, [FILE, OFFSET]] for each in kept]).T
    ends = starts + np.concatenate([each.sizes for each in kept])
    for number in folder.numbers(PAGES):
        if not (is_used := files == number).any():
            folder.file(number, PAGES).unlink()
        elif number not in numbers[-keep:]:
            _free_all_but(folder.file(number, PAGES), starts[is_used], ends[is_used])
    for number in set(folder.numbers(DAMAGED)) - set(folder.numbers(PAGES)):
        folder.file(number, DAMAGED).unlink()
    return numbers[:-keep]


def _free_all_but(path: Path, starts: NDArray[np.uint64], ends: NDArray[np.uint64]) -> None:
    """Where a file system cannot make holes, the file stays as it is. So does one that has another
    name too, which may be a copy of the folder."""
    if (status := path.stat()).st_nlink > 1 or path.is_symlink():
        return
    starts, first = np.unique(starts, return_index=True)
    fallocate = ctypes.CDLL(None).fallocate
    fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    gaps = zip([0, *ends[first].tolist()], [*starts.tolist(), status.st_size], strict=True)
    with path.open("r+b") as file:
        for start, end in gaps:
            if end - start >= status.st_blksize:
                fallocate(file.fileno(), _PUNCH_HOLE_AND_KEEP_SIZE, start, end - start)
