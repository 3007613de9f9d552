"""This module reads files that may be missing, and writes files that others may be reading."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path, mode: int | None = None) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once the block has ended and it is on disk.

    An exception leaves `path` as it was. The file gets the permissions `mode`, or else those that
    the umask gives. Its temporary name is hidden and ends in `.tmp`, so that programs that watch
    the folder, such as container runtimes and Node Feature Discovery, ignore it.
    """
    temporary = path.with_name(f".overspill-{os.urandom(8).hex()}.tmp")
    permissions = 0o666 if mode is None else mode
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, permissions)
    try:
        with os.fdopen(descriptor, "wb") as file:
            if mode is not None:
                os.fchmod(descriptor, mode)
            yield file
            file.flush()
            os.fsync(descriptor)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def text_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
