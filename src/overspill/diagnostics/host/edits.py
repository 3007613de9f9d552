"""Changing people's files: shown as a diff, and written whole or not at all."""

import contextlib
import difflib
import os
import stat
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from overspill._base.errors import ArgumentError, OverspillError
from overspill._base.sizes import MIB

_LARGEST = MIB
_ANY_BYTES = "surrogateescape"


@dataclass(frozen=True, slots=True)
class Edit:
    """None is a file that does not exist."""

    path: Path
    before: str | None
    after: str | None
    like: Path | None = None
    """Whose mode and owner it takes, if not its own."""

    @property
    def changes(self) -> bool:
        return self.before != self.after

    def diff(self) -> str:
        sides = (self.before, self.after)
        old, new = ([f"{line}\n" for line in (text or "").splitlines()] for text in sides)
        names = (os.devnull if text is None else str(self.path) for text in sides)
        return "".join(difflib.unified_diff(old, new, next(names), next(names)))


def read_text(path: Path) -> str | None:
    """Written back, it gives the same bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
    except FileNotFoundError:
        return None
    if len(data) > _LARGEST:
        raise ArgumentError(f"{path} is over 1 MiB, which no such file is. Check the path.")
    return data.decode(errors=_ANY_BYTES)


def write_all(edits: Sequence[Edit]) -> None:
    """Every new file is complete on disk before the first takes its place."""
    edits = [edit for edit in edits if edit.changes]
    drafts: list[Path | None] = []
    done: list[Edit] = []
    try:
        for edit in edits:
            drafts.append(_draft(edit, edit.after))
        for edit, draft in zip(edits, drafts, strict=True):
            _put(draft, edit.path)
            done.append(edit)
    except BaseException as error:
        for finished in reversed(done):
            _put(_draft(finished, finished.before), finished.path)
        if not isinstance(error, OSError):
            raise
        remedy = (
            "Run it with sudo" if isinstance(error, PermissionError) else "Mend that, and retry"
        )
        raise OverspillError(
            f"Cannot write {edit.path}: {error.strerror}. Nothing was changed. {remedy}."
        ) from None
    finally:
        for draft in filter(None, drafts):
            draft.unlink(missing_ok=True)


def _draft(edit: Edit, text: str | None) -> Path | None:
    if text is None:
        return None
    path, like = edit.path.resolve(), edit.like or edit.path  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".overspill-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            old = like.stat() if like.exists() else None
            os.fchmod(descriptor, stat.S_IMODE(old.st_mode) if old else 0o644)
            if old:
                with contextlib.suppress(PermissionError):
                    os.fchown(descriptor, old.st_uid, old.st_gid)
            file.write(text.encode(errors=_ANY_BYTES))
            file.flush()
            os.fsync(descriptor)
    except BaseException:
        Path(name).unlink()
        raise
    return Path(name)


def _put(draft: Path | None, path: Path) -> None:
    if draft is None:
        path.unlink(missing_ok=True)
    else:
        draft.replace(path.resolve())
