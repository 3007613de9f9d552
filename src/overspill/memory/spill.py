"""This module chooses a folder for a spill file, and creates the file."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

from overspill._base.errors import ArgumentError, NoRoomError
from overspill._base.sizes import format_size
from overspill.memory.native import core

_OPTION = "spill_dir= (--spill-dir on the command line)"
_REMEDY = f"Name a folder on a disk with {_OPTION}."
MAKE_ROOM = f"Make room there, or name a folder on another disk with {_OPTION}."


def choose_folder(given: str | os.PathLike[str] | None) -> Path:
    """Return the folder to spill to, having checked that it is on a disk. It may not exist yet."""
    is_path = isinstance(given, str | os.PathLike) and "\0" not in str(given)
    if given is not None and not is_path:
        raise ArgumentError(f"Cannot spill to {given!r}: it is not a path. {_REMEDY}")
    folder = cache_folder() if given is None else Path(os.path.expanduser(given)).absolute()  # noqa: PTH111
    existing = _nearest_existing(folder)
    if not existing.is_dir():
        raise ArgumentError(f"Cannot spill to {folder}: {existing} is not a folder. {_REMEDY}")
    if core().ovs_folder_is_ram(os.fsencode(existing)):
        raise ArgumentError(
            f"Cannot spill to {folder}: it is itself in RAM (tmpfs), so spilling there would free "
            f"no memory. {_REMEDY}"
        )
    return folder


def require_room(folder: Path, nbytes: int) -> None:
    free = shutil.disk_usage(_nearest_existing(folder)).free
    if free < nbytes:
        raise NoRoomError(
            f"The spill file needs {format_size(nbytes)}, but the disk of {folder} has "
            f"{format_size(free)} free. {MAKE_ROOM}"
        )


def create_file(folder: Path) -> IO[bytes]:
    """Create a nameless, private file, which the kernel removes however the process ends."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=folder)
    except OSError as error:
        raise ArgumentError(f"Cannot spill to {folder}: {error.strerror}. {_REMEDY}") from None


def cache_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (cache if cache.is_absolute() else Path.home() / ".cache") / "overspill"


def _nearest_existing(folder: Path) -> Path:
    # os.path.exists, unlike Path.exists, is false for whatever cannot be looked at.
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
