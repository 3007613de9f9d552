"""A folder of checkpoints: finding them, and reading their pages."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from overspill._base.errors import ArgumentError, CheckpointError
from overspill.memory.hashing import PAGE, Digests, Hasher, spans_of
from overspill.state.checkpoint import manifest as manifests
from overspill.state.checkpoint.manifest import DIGEST, FILE, OFFSET, Manifest
from overspill.state.job.device_io import BATCH, Buffer, Run, batches, by_run, offsets_of
from overspill.state.job.schema import MalformedError, Spec, is_count

MANIFEST, PAGES, UNFINISHED, DAMAGED = "manifest", "pages", "unfinished", "damaged"
SCRUBBED = "scrubbed"

_NAME = re.compile(r"([0-9]{6}|[1-9][0-9]{6,17})\.([a-z]+)")
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class Folder:
    def __init__(self, given: Any) -> None:
        if not (isinstance(given, str | os.PathLike) and str(given)) or "\0" in str(given):
            raise ArgumentError(f"{given!r:.80} is no path. Name a folder for the checkpoints.")
        self.path = Path(os.path.expanduser(given))  # noqa: PTH111
        self.named: int | None = None
        """The checkpoint's number, if the path was that of one of its files."""
        if (match := _NAME.fullmatch(self.path.name)) and match[2] in (MANIFEST, PAGES):
            self.path, self.named = self.path.parent, int(match[1])

    def file(self, number: int, kind: str) -> Path:
        return self.path / f"{number:06}.{kind}"

    def numbers(self, kind: str = MANIFEST) -> list[int]:
        matches = (_NAME.fullmatch(path.name) for path in self.path.iterdir())
        return sorted(int(match[1]) for match in matches if match and match[2] == kind)

    def existing(self) -> list[int]:
        """The checkpoints' numbers, of which there is at least one."""
        try:
            numbers, cause = self.numbers(), "It holds none"
        except OSError as error:
            numbers, cause = [], str(error.strerror)
        if not numbers:
            raise CheckpointError(
                f"There is no checkpoint in {self.path}: {cause}. Name the folder that "
                "checkpoint() wrote to."
            )
        return numbers

    def open(self, number: int | None) -> Manifest:
        """That checkpoint or the last, having checked that its files are long enough."""
        if number is not None and not is_count(number):
            raise ArgumentError(f"number= takes a checkpoint's number, not {number!r:.80}.")
        numbers = self.existing()
        number = next(each for each in (number, self.named, numbers[-1]) if each is not None)
        if number not in numbers:
            raise CheckpointError(
                f"There is no checkpoint {number} in {self.path}. Its first is {numbers[0]}, and "
                f"its last {numbers[-1]}."
            )
        manifest = self.manifest(number)
        for file, (size, due) in self.short_files(manifest).items():
            state = "missing" if size is None else f"cut off after {size:,} of {due:,} bytes"
            raise self.damage(number, f"{self.file(file, PAGES)} is {state}")
        return manifest

    def manifest(self, number: int) -> Manifest:
        with self.reading(number):
            return manifests.read(self.file(number, MANIFEST), number)

    def short_files(self, manifest: Manifest) -> dict[int, tuple[int | None, int]]:
        """With the size that each has, and needs."""
        short: dict[int, tuple[int | None, int]] = {}
        for file, due in manifest.extents().items():
            size = None
            with contextlib.suppress(FileNotFoundError):
                size = self.file(file, PAGES).stat().st_size
            if size is None or size < due:
                short[file] = size, due
        return short

    def read(self, manifest: Manifest, batch: Sequence[Run], buffer: Buffer) -> list[int]:
        """Return where each run starts in the buffer."""
        starts = offsets_of(batch)
        for run, start in zip(batch, starts, strict=False):
            rows = manifest.rows[run.name][run.pages]
            files, offsets = rows[:, FILE], rows[:, OFFSET]
            breaks = (files[1:] != files[:-1]) | (offsets[1:] != offsets[:-1] + PAGE)
            cuts = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(rows)]
            for first, end in itertools.pairwise(cuts):
                to = buffer[start + first * PAGE : start + min(run.size, end * PAGE)]
                self._read_into(to, manifest.number, int(files[first]), int(offsets[first]))
        return starts

    def _read_into(self, to: Buffer, number: int, pages: int, offset: int) -> None:
        path = self.file(pages, PAGES)
        try:
            with path.open("rb") as file:
                file.seek(offset)
                count = file.readinto(to.data)
        except OSError as error:
            raise self.damage(number, f"{path}: {error.strerror}", pages) from None
        if count != len(to):
            raise self.damage(number, f"{path} is cut off", pages)

    def verified(self, manifest: Manifest, specs: Sequence[Spec]) -> Iterator[Buffer]:
        """The items' bytes, end to end, in pieces that last until the next."""
        hasher, buffer = Hasher(manifest.seed), np.empty(BATCH, np.uint8)
        for batch in batches(Run(spec.name, 0, spec.nbytes) for spec in specs):
            starts = self.read(manifest, batch, buffer)
            places = zip(batch, starts, strict=False)
            spans = spans_of([(buffer.ctypes.data + start, run.size) for run, start in places])
            for run, digests in zip(batch, by_run(hasher.digests(spans), batch), strict=True):
                self.require_same(manifest, run, digests)
            yield buffer[: starts[-1]]

    def contents(self, manifest: Manifest, spec: Spec) -> Buffer:
        """Of an item that is not empty."""
        return np.concatenate([piece.copy() for piece in self.verified(manifest, [spec])])

    def verify(self, manifest: Manifest, specs: Sequence[Spec]) -> None:
        for _ in self.verified(manifest, specs):
            pass

    def require_same(self, manifest: Manifest, run: Run, digests: Digests) -> None:
        rows = manifest.rows[run.name][run.pages]
        for index in np.flatnonzero((rows[:, DIGEST] != digests).any(axis=1)):
            raise self.damage(
                manifest.number,
                f"the page at byte {rows[index, OFFSET]:,} of "
                f"{self.file(int(rows[index, FILE]), PAGES)}, which is part of {run.name!r}, does "
                "not match its digest",
                int(rows[index, FILE]),
            )

    def damage(self, number: int, what: str, pages: int | None = None) -> CheckpointError:
        """If it is in a file of `pages`, that is marked, so that no checkpoint builds on it."""
        if number not in (numbers := self.existing()):
            return CheckpointError(f"Checkpoint {number} of {self.path} was pruned. Take another.")
        earlier = [each for each in numbers if each < number]
        remedy = f"Try number {earlier[-1]}, or a copy" if earlier else "Use a copy"
        remedy += " of the whole folder."
        if pages is not None:
            try:
                self.file(pages, DAMAGED).touch()
            except OSError:
                remedy += " Take the next checkpoint here with full=True."
        return CheckpointError(f"Checkpoint {number} of {self.path} is damaged: {what}. {remedy}")

    @contextlib.contextmanager
    def reading(self, number: int) -> Iterator[None]:
        try:
            yield
        except MalformedError as error:
            raise self.damage(number, f"as for {self.file(number, MANIFEST)}, {error}") from None
        except OSError as error:
            raise self.damage(number, f"{error.filename or 'a file'}: {error.strerror}") from None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Against other writers. Readers need no lock, since they check what they read."""
        with (self.path / "lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
            yield


def sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
