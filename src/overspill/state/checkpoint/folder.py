"""This module reads a folder of checkpoints, compares pages with digests, and reports damage."""

import contextlib
import errno
import fcntl
import itertools
import mmap
import os
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np

from overspill._base.errors import ArgumentError, CheckpointError
from overspill.memory.hashing import PAGE, Digests, Hasher, Spans, differing
from overspill.state.checkpoint.manifest import ALIGNMENT, DIGEST, FILE, Manifest, in_disk_order
from overspill.state.job.items import Buffer
from overspill.state.job.pages import Rows
from overspill.state.job.schema import MalformedError

FileKind = Literal["manifest", "pages", "unfinished", "damaged", "scrubbed"]

_FILE_NAME = re.compile(r"([0-9]{6}|[1-9][0-9]{6,17})\.([a-z]+)")
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_BATCH_PAGES = 32  # The hasher starts no threads for so few, which it could not while Python exits.
_MAX_THREADS, _MIN_PAGES_PER_THREAD = 8, 128


class DamagedPageError(Exception):
    """A page cannot be read from the page file with the number `file`, or is wrong."""

    def __init__(self, file: int, cause: str) -> None:
        super().__init__(cause)
        self.file = int(file)


class CheckpointFolder:
    """A CheckpointFolder has numbered manifests, and the page files that they refer to."""

    def __init__(self, path: Any) -> None:
        if not (isinstance(path, str | os.PathLike) and str(path)) or "\0" in str(path):
            raise ArgumentError(f"{path!r:.80} is no path. Name a folder for the checkpoints.")
        self.path = Path(os.path.expanduser(path))  # noqa: PTH111
        self.named: int | None = None  # The path was that of a file of this checkpoint.
        if (match := _FILE_NAME.fullmatch(self.path.name)) and match[2] in ("manifest", "pages"):
            self.path, self.named = self.path.parent, int(match[1])

    def file(self, number: int, kind: FileKind) -> Path:
        return self.path / f"{number:06}.{kind}"

    def numbers(self, kind: FileKind) -> list[int]:
        matches = (_FILE_NAME.fullmatch(path.name) for path in self.path.iterdir())
        return sorted(int(match[1]) for match in matches if match and match[2] == kind)

    def checkpoints(self) -> list[int]:
        """Return the checkpoints' numbers, and raise if there are none."""
        try:
            numbers, cause = self.numbers("manifest"), "It holds none"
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

    def verify(self, number: int | None) -> Manifest:
        """Open a checkpoint, and read all of its pages."""
        manifest = self.open(number)
        with self.reporting_damage(manifest.number):
            PageReader(self, manifest).verify(manifest.pages.rows)
        return manifest

    def manifest(self, number: int) -> Manifest:
        with self.reporting_damage(number):
            return Manifest.read(self.file(number, "manifest"), number)

    def marked_files(self, manifest: Manifest) -> list[Path]:
        """Return the checkpoint's page files in which a reader has found damage."""
        used = manifest.pages.rows[:, FILE]
        return [self.file(number, "pages") for number in self.numbers("damaged") if number in used]

    def short_files(self, manifest: Manifest) -> dict[int, str]:
        """Return the checkpoint's page files that are missing or cut off, each with a message."""
        short = {}
        for file, due in manifest.file_sizes().items():
            try:
                if (size := (path := self.file(file, "pages")).stat().st_size) < due:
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
            raise self._damage(number, f"as for {self.file(number, 'manifest')}, {error}") from None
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
                self.file(page_file, "damaged").touch()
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


class PageReader:
    """A PageReader takes rows of a manifest, and raises `DamagedPageError` for a bad page."""

    def __init__(self, folder: CheckpointFolder, manifest: Manifest, direct: bool = False) -> None:
        """`direct` bypasses the page cache, which can hold a good copy of a rotted page."""
        self.folder, self.manifest, self._direct = folder, manifest, direct
        self._hasher = Hasher(manifest.seed)

    def read(self, rows: Rows, buffer: Buffer) -> Spans:
        """Read the pages into the buffer, aligned as in a file, and return where they are."""
        files, offsets, sizes = rows[:, FILE:].astype(np.int64).T
        padded = sizes + -sizes % ALIGNMENT
        starts = padded.cumsum() - padded
        breaks = (np.diff(files) != 0) | (np.diff(offsets) != padded[:-1])
        for first, end in itertools.pairwise([0, *(np.flatnonzero(breaks) + 1), len(rows)]):
            path = self.folder.file(files[first], "pages")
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
            name = (pages := self.manifest.pages).runs((pages.rows == row).all(axis=1))[0].name
            raise DamagedPageError(
                file,
                f"the page at byte {offset:,} of {self.folder.file(file, 'pages')}, which is "
                f"part of {name!r}, does not match its digest",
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
        return np.concatenate([*map(np.concatenate, self.stream(self.manifest.pages[name]))])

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
