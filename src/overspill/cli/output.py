"""A file that a command writes at its end, and never in place of an input."""

import contextlib
import ctypes
import itertools
import os
import re
import select
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self, TextIO

from overspill._errors import ArgumentError
from overspill.cli.paths import expanded

STANDARD_INPUT = Path("/proc/self/fd/0")

_SEPARATORS = re.compile(r"""[\s=,:;@<>|&()\[\]{}'"`]+""")
_IN_ACCESS_MODIFY_OR_OPEN = 0x1 | 0x2 | 0x20


def named_by(command: Sequence[str]) -> Iterator[Path]:
    """The files that a command may mean, as in `--config=FILE`, `-cFILE` or `sh -c "cat FILE"`."""
    yield STANDARD_INPUT
    for before, word in itertools.pairwise(["", *command]):
        names = [word, word.partition("=")[2], *_SEPARATORS.split(word)]
        if word.startswith("-"):
            names.append(word[2:] * (word[1:2] != "-"))
        if before == "-m":
            names.append(word.replace(".", "/") + ".py")
        if not before:
            names.append(shutil.which(word) or "")
        yield from map(Path, filter(None, names))


class Output:
    """Opened before the work, so that a wrong path costs nothing. It changes only at the end.

    If another program has used the file by then, it is left alone, and `path` becomes a new one.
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
        self._watch: int | None = None
        self._is_watched = self._is_written = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """No empty file is left where there was none."""
        if not self._is_written:
            if self._is_new and self.replaces(self.path) and not os.fstat(self._fd).st_size:
                expanded(self.path).unlink()
            os.close(self._fd)
        if self._watch is not None:
            os.close(self._watch)

    def replaces(self, path: Path) -> bool:
        """Whether writing would wipe out that file."""
        try:
            return self._replaces and os.path.samestat(os.fstat(self._fd), expanded(path).stat())
        except OSError:
            return False

    def spare(self, inputs: Iterable[Path], option: str) -> None:
        """Refuse these inputs of a program, and notice if it uses the file even so."""
        if any(map(self.replaces, inputs)):
            raise ArgumentError(
                f"{self._what.capitalize()} would replace {self.path}, which the command names "
                f"too. Give {option} a file of its own."
            )
        self._is_watched = self._replaces
        if self._is_watched and os.fstat(self._fd).st_size:
            self._watch = _watch(self._fd)

    @contextlib.contextmanager
    def writing(self) -> Iterator[TextIO]:
        """Once."""
        if self._is_watched and self._was_used():
            fd, self._fd = self._fd, self._create_another()
            os.close(fd)
        self._is_written = True
        with os.fdopen(self._fd, "a", encoding="utf-8") as file:
            if self._replaces:
                file.truncate(0)
            yield file

    def _was_used(self) -> bool:
        """A file with contents that could not be watched is taken to have been."""
        if not self.replaces(self.path):
            return True
        if not os.fstat(self._fd).st_size:
            return False
        if self._watch is None:
            return True
        (events := select.poll()).register(self._watch)
        return bool(events.poll(0))

    def _create_another(self) -> int:
        first = self.path
        for number in itertools.count():
            path = first.with_stem(f"{first.stem}.{number}") if number else first
            with contextlib.suppress(FileExistsError):
                fd = os.open(expanded(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
                break
        self.path = path
        return fd


def _watch(fd: int) -> int | None:
    """An inotify descriptor, which becomes readable once any process uses that file."""
    libc = ctypes.CDLL(None)
    if (watch := int(libc.inotify_init1(os.O_CLOEXEC))) < 0:
        return None
    if libc.inotify_add_watch(watch, b"/proc/self/fd/%d" % fd, _IN_ACCESS_MODIFY_OR_OPEN) < 0:
        os.close(watch)
        return None
    return watch
