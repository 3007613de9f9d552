"""A file that a command writes at its end, and never in place of an input."""

import contextlib
import itertools
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self, TextIO

from overspill._base.errors import ArgumentError
from overspill._base.sizes import MIB
from overspill.cli.paths import expanded

STANDARD_INPUT = Path("/proc/self/fd/0")

_SEPARATORS = re.compile(r"""[\s=,:;@<>|&()\[\]{}'"`]+""")
_HEAD_BYTES = 16 * MIB  # the stats start with the whole command


def named_by(command: Sequence[str]) -> Iterator[Path]:
    """The files that a command may mean, as in `--config=FILE`, `-cFILE` or `sh -c "cat FILE"`."""
    yield STANDARD_INPUT
    for word in command:
        names = [word, word.partition("=")[2], *_SEPARATORS.split(word)]
        if word.startswith("-"):
            names.append(word[2:] * (word[1:2] != "-"))
        yield from map(Path, filter(None, names))


class Output:
    """Opened before the work, so that a wrong path costs nothing. It changes only at the end.

    If another program has written the file by then, it is left alone, and `path` becomes a new one.
    """

    def __init__(self, path: Path, what: str) -> None:
        self.path, self._what = path, what
        self._is_new = not os.path.lexists(expanded(path))
        try:
            self._fd = os.open(expanded(path), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise ArgumentError(
                f"Cannot write {what} to {path}: {error.strerror}. Name a file that you can write."
            ) from None
        self._replaces = stat.S_ISREG(os.fstat(self._fd).st_mode)
        for output in (1, 2):  # /dev/stdout may be a file that holds the program's output
            with contextlib.suppress(OSError):
                self._replaces &= not os.path.sameopenfile(self._fd, output)
        self._opened_as = self._version()
        self._is_written = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """No empty file is left where there was none."""
        if not self._is_written:
            if self._is_new and self.replaces(self.path) and not os.fstat(self._fd).st_size:
                expanded(self.path).unlink()
            os.close(self._fd)

    def replaces(self, path: Path) -> bool:
        """Whether writing would wipe out that file."""
        try:
            return self._replaces and os.path.samestat(os.fstat(self._fd), expanded(path).stat())
        except OSError:
            return False

    def spare(self, inputs: Iterable[Path], option: str, earlier: bytes) -> None:
        """Refuse a program's inputs, and contents whose start does not match the pattern `earlier`.

        What a program depends on cannot be watched for: Python only stats a cached module's source.
        """
        if any(map(self.replaces, inputs)):
            raise ArgumentError(
                f"{self._what.capitalize()} would replace {self.path}, which the command names "
                f"too. Give {option} a file of its own."
            )
        if self._replaces and os.fstat(self._fd).st_size and not self._starts_with(earlier):
            raise ArgumentError(
                f"{self._what.capitalize()} would replace {self.path}, which holds something else. "
                f"Give {option} another name, or remove the file."
            )

    @contextlib.contextmanager
    def writing(self) -> Iterator[TextIO]:
        """Once."""
        if self._replaces and not (self.replaces(self.path) and self._is_unchanged()):
            fd, self._fd = self._fd, self._create_another()
            os.close(fd)
        self._is_written = True
        with os.fdopen(self._fd, "a", encoding="utf-8") as file:
            if self._replaces:
                file.truncate(0)
            yield file

    def _starts_with(self, pattern: bytes) -> bool:
        try:
            with expanded(self.path).open("rb") as file:
                return bool(re.match(pattern, file.read(_HEAD_BYTES), re.DOTALL))
        except OSError:
            return False

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._fd)
        return status.st_size, status.st_mtime_ns

    def _is_unchanged(self) -> bool:
        """A file that was only touched or emptied has nothing to lose."""
        return self._version() == self._opened_as or not os.fstat(self._fd).st_size

    def _create_another(self) -> int:
        first = self.path
        for number in itertools.count():
            path = first.with_stem(f"{first.stem}.{number}") if number else first
            with contextlib.suppress(FileExistsError):
                fd = os.open(expanded(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
                break
        self.path = path
        return fd
