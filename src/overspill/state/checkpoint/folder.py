"""This module finds the checkpoints in a folder, locks it, and reports damage to them."""

import contextlib
import errno
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from overspill._base.errors import ArgumentError, CheckpointError
from overspill.state.checkpoint.manifest import Manifest, read_manifest
from overspill.state.job.schema import MalformedError

MANIFEST, PAGES, UNFINISHED, DAMAGED = "manifest", "pages", "unfinished", "damaged"

_FILE_NAME = re.compile(r"([0-9]{6}|[1-9][0-9]{6,17})\.([a-z]+)")
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class DamagedPageError(Exception):
    """A page cannot be read from the page file with the number `file`, or is wrong."""

    def __init__(self, file: int, cause: str) -> None:
        super().__init__(cause)
        self.file = int(file)


class CheckpointFolder:
    def __init__(self, path: Any) -> None:
        if not (isinstance(path, str | os.PathLike) and str(path)) or "\0" in str(path):
            raise ArgumentError(f"{path!r:.80} is no path. Name a folder for the checkpoints.")
        self.path = Path(os.path.expanduser(path))  # noqa: PTH111
        self.named: int | None = None  # The path was that of a file of this checkpoint.
        if (match := _FILE_NAME.fullmatch(self.path.name)) and match[2] in (MANIFEST, PAGES):
            self.path, self.named = self.path.parent, int(match[1])

    def file(self, number: int, kind: str) -> Path:
        return self.path / f"{number:06}.{kind}"

    def numbers(self, kind: str) -> list[int]:
        matches = (_FILE_NAME.fullmatch(path.name) for path in self.path.iterdir())
        return sorted(int(match[1]) for match in matches if match and match[2] == kind)

    def checkpoints(self) -> list[int]:
        """Return the checkpoints' numbers, and raise if there are none."""
        try:
            numbers, cause = self.numbers(MANIFEST), "It holds none"
        except OSError as error:
            numbers, cause = [], str(error.strerror)
        if not numbers:
            raise CheckpointError(
                f"There is no checkpoint in {self.path}: {cause}. Name the folder that "
                "checkpoint() wrote to."
            )
        return numbers

    def open(self, number: int | None) -> Manifest:
        """Return that checkpoint, or the last one, after checking the sizes of its files."""
        if number is not None and (type(number) is not int or number < 0):
            raise ArgumentError(f"number= takes a checkpoint's number, not {number!r:.80}.")
        numbers = self.checkpoints()
        number = next(each for each in (number, self.named, numbers[-1]) if each is not None)
        if number not in numbers:
            raise CheckpointError(
                f"There is no checkpoint {number} in {self.path}. Its first is {numbers[0]}, and "
                f"its last {numbers[-1]}."
            )
        manifest = self.manifest(number)
        for problem in self.short_files(manifest).values():
            raise self._damage(number, problem)
        return manifest

    def manifest(self, number: int) -> Manifest:
        with self.reporting_damage(number):
            return read_manifest(self.file(number, MANIFEST), number)

    def short_files(self, manifest: Manifest) -> dict[int, str]:
        """Return the checkpoint's page files that are missing or cut off, each with a message."""
        short = {}
        for file, due in manifest.file_sizes().items():
            try:
                if (size := (path := self.file(file, PAGES)).stat().st_size) < due:
                    short[file] = f"{path} is cut off after {size:,} of {due:,} bytes"
            except FileNotFoundError as error:
                short[file] = f"{error.filename} is missing"
        return short

    @contextlib.contextmanager
    def reporting_damage(self, number: int) -> Iterator[None]:
        """Turn the errors of reading a checkpoint into a `CheckpointError` with a remedy."""
        try:
            yield
        except DamagedPageError as error:
            raise self._damage(number, str(error), error.file) from None
        except MalformedError as error:
            raise self._damage(number, f"as for {self.file(number, MANIFEST)}, {error}") from None
        except OSError as error:
            raise self._damage(number, f"{error.filename or 'a file'}: {error.strerror}") from None

    def _damage(self, number: int, cause: str, page_file: int | None = None) -> CheckpointError:
        """Return the error. A damaged page file is marked, so that no checkpoint builds on it."""
        if number not in (numbers := self.checkpoints()):
            return CheckpointError(f"Checkpoint {number} of {self.path} was pruned. Take another.")
        earlier = [each for each in numbers if each < number]
        remedy = f"Try number {earlier[-1]}, or a copy" if earlier else "Use a copy"
        remedy += " of the whole folder."
        if page_file is not None:
            try:
                self.file(page_file, DAMAGED).touch()
            except OSError:
                remedy += " Take the next checkpoint here with full=True."
        return CheckpointError(f"Checkpoint {number} of {self.path} is damaged: {cause}. {remedy}")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out. Readers need no lock, because they check what they read."""
        with (self.path / "lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
            yield

    def create(self) -> None:
        """Make the folder and its missing parents, so that they survive a power cut."""
        path = self.path.absolute()
        for missing in reversed([each for each in (path, *path.parents) if not each.is_dir()]):
            missing.mkdir(exist_ok=True)
            self.sync(missing.parent)

    def sync(self, path: Path | None = None) -> None:
        """Flush the names in this folder, or in that at `path`, to the disk."""
        fd = os.open(path or self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
