"""This module removes old checkpoints, and the pages that no later one uses."""

import ctypes
from pathlib import Path
from typing import Any

import numpy as np

from overspill._base.errors import ArgumentError, CheckpointError
from overspill.state.checkpoint import scrubbing
from overspill.state.checkpoint.folder import DAMAGED, MANIFEST, PAGES, UNFINISHED, CheckpointFolder
from overspill.state.checkpoint.manifest import FILE, OFFSET, SIZE
from overspill.state.checkpoint.reader import verify_checkpoint
from overspill.state.job.page_table import Rows

_PUNCH_HOLE_AND_KEEP_SIZE = 3


def check_keep(keep: Any) -> None:
    if type(keep) is not int or keep < 1:
        raise ArgumentError(f"Cannot keep {keep!r:.80} checkpoints. Give a whole number from 1 up.")


def prune(folder: CheckpointFolder, keep: int) -> list[int]:
    """Remove all but the last checkpoints, if those are intact. Return the numbers removed."""
    check_keep(keep)
    folder.checkpoints()  # This raises before a lock file is made in the wrong folder.
    with folder.locked():
        try:
            for number in folder.checkpoints()[-keep:]:
                verify_checkpoint(folder, number)
        except CheckpointError as error:
            raise CheckpointError(f"Nothing was pruned. {error}") from None
        return _remove_old(folder, keep)


def prune_after_save(folder: CheckpointFolder, keep: int) -> None:
    """Prune the locked folder, unless that might remove its last intact checkpoint.

    A page is in every checkpoint from the one that wrote it to the last that has it. So only pages
    that are newer than the oldest checkpoint need to be read, and not those just written.
    """
    if len(numbers := folder.checkpoints()) > keep:
        marked, candidates = folder.numbers(DAMAGED), []
        for manifest in map(folder.open, numbers[-keep:]):
            files = (rows := manifest.pages.rows)[:, FILE]
            if not np.isin(files, marked).any():
                candidates.append((manifest, rows[(files > numbers[0]) & (files < numbers[-1])]))
        candidates.sort(key=lambda each: len(each[1]))
        if all(scrubbing.find_damage(folder, *each) is not None for each in candidates):
            raise CheckpointError(
                f"The last {keep} in {folder.path} are damaged. Take another checkpoint."
            )
    _remove_old(folder, keep)


def _remove_old(folder: CheckpointFolder, keep: int) -> list[int]:
    """Remove the manifests first, so that whichever are left at any moment are intact."""
    numbers = folder.checkpoints()
    used = np.concatenate([folder.open(number).pages.rows for number in numbers[-keep:]])
    for number in numbers[:-keep]:
        folder.file(number, MANIFEST).unlink()
    folder.sync()
    for number in folder.numbers(UNFINISHED):
        folder.file(number, UNFINISHED).unlink()
    for number in folder.numbers(PAGES):
        if not (is_here := used[:, FILE] == number).any():
            folder.file(number, PAGES).unlink()
        elif number not in numbers[-keep:]:
            _punch_holes(folder.file(number, PAGES), used[is_here])
    for number in set(folder.numbers(DAMAGED)) - set(folder.numbers(PAGES)):
        folder.file(number, DAMAGED).unlink()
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
