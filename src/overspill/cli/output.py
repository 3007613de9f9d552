"""This module guards the file that a command writes at its end, so that it replaces no input."""

import contextlib
import itertools
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from overspill._base.errors import ArgumentError
from overspill._base.sizes import MIB
from overspill.cli.paths import expanded

_SEPARATORS = re.compile(r"""[\s=,:;@<>|&()\[\]{}'"`]+""")
_HEAD_BYTES = 16 * MIB  # The stats file starts with the whole command line.


def files_named_by(command: Sequence[str]) -> Iterator[Path]:
    """Yield the files that a command may read, as in `--config=F`, `-cF` or `sh -c "cat F"`."""
    yield Path("/proc/self/fd/0")
    for word in command:
        attached = word[2:] if re.match("-[^-]", word) else ""
        names = [word, word.partition("=")[2], attached, *_SEPARATORS.split(word)]
        yield from map(Path, filter(None, names))


class OutputFile(contextlib.AbstractContextManager["OutputFile"]):
    """An OutputFile is opened before the work, so that a wrong path fails early, and written last.

    If another program has written the file by then, it is left alone, and `path` becomes a new one.
    """

    def __init__(self, path: Path, what: str) -> None:
        self.path, self._what = path, what
        self._is_new = not os.path.lexists(expanded(path))
        try:
            self._fd = os.open(expanded(path), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            problem = f"Cannot write {what} to {path}: {error.strerror}."
            raise ArgumentError(f"{problem} Name a file that you can write.") from None
        self._replaces = stat.S_ISREG(os.fstat(self._fd).st_mode)
        for output in (1, 2):  # /dev/stdout may be a file that holds the program's output.
            with contextlib.suppress(OSError):
                self._replaces &= not os.path.sameopenfile(self._fd, output)
        self._opened_as = self._version()
        self._is_written = False

    def __exit__(self, *_: object) -> None:
        """Remove the file if it was created here and never written."""
        if not self._is_written:
            if self._is_new and self.replaces(self.path) and not os.fstat(self._fd).st_size:
                expanded(self.path).unlink()
            os.close(self._fd)

    def replaces(self, path: Path) -> bool:
        """Return whether writing would overwrite that file."""
        with contextlib.suppress(OSError):
            return self._replaces and os.path.samestat(os.fstat(self._fd), expanded(path).stat())
        return False

    def refuse_to_overwrite(self, inputs: Iterable[Path], option: str, earlier: bytes) -> None:
        """Refuse to overwrite `inputs`, or a file whose start does not match the pattern `earlier`.

        A program's other inputs cannot be detected, since Python only stats a cached module.
        """
        problem = f"{self._what.capitalize()} would replace {self.path}, which"
        if any(map(self.replaces, inputs)):
            remedy = f"Give {option} a file of its own."
            raise ArgumentError(f"{problem} the command names too. {remedy}")
        if self._replaces and os.fstat(self._fd).st_size and not self._starts_with(earlier):
            remedy = f"Give {option} another name, or remove the file."
            raise ArgumentError(f"{problem} holds something else. {remedy}")

    @contextlib.contextmanager
    def writing(self) -> Iterator[TextIO]:
        """Yield the emptied file, or a new one if another program wrote to it. Call this once."""
        version = self._version()
        was_written = version != self._opened_as and version[0]  # An empty file loses nothing.
        if self._replaces and (was_written or not self.replaces(self.path)):
            fd, self._fd = self._fd, self._create_another()
            os.close(fd)
        self._is_written = True
        with os.fdopen(self._fd, "a", encoding="utf-8") as file:
            if self._replaces:
                file.truncate(0)
            yield file

    def _starts_with(self, pattern: bytes) -> bool:
        with contextlib.suppress(OSError), expanded(self.path).open("rb") as file:
            return bool(re.match(pattern, file.read(_HEAD_BYTES), re.DOTALL))
        return False

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._fd)
        return status.st_size, status.st_mtime_ns

    def _create_another(self) -> int:
        first = self.path
        for number in itertools.count():
            path = first.with_stem(f"{first.stem}.{number}") if number else first
            with contextlib.suppress(FileExistsError):
                fd = os.open(expanded(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
                break
        self.path = path
        return fd
