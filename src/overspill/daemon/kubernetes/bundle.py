"""The folder that a container loads the interposer from: a copy of Overspill, and of the driver.

Each release has its own, so that an upgrade changes nothing beneath a running pod.
"""

from __future__ import annotations

import filecmp
import hashlib
import shutil
from collections.abc import Collection
from pathlib import Path, PurePosixPath

import overspill
from overspill.launcher import injection
from overspill.memory.space import DRIVER

INSIDE = PurePosixPath("/opt/overspill/kit")
PACKAGE = "overspill"
PRELOAD = "ld.so.preload"


class Kits:
    def __init__(self, folder: Path, driver: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        files = _package_files()
        digest = hashlib.sha256()
        for name, path in sorted(files.items()):
            digest.update(bytes(name) + b"\0" + path.read_bytes())
        self.current = digest.hexdigest()[:16]
        if not self.path_of(self.current).exists():
            self._build(files)
        for kit in folder.iterdir():
            _refresh(kit / injection.REAL_DRIVER, driver)

    def path_of(self, kit: str) -> Path:
        return self._folder / kit

    def keep_only(self, kits: Collection[str]) -> None:
        for path in self._folder.iterdir():
            if path.name not in (self.current, *kits):
                shutil.rmtree(path, ignore_errors=True)

    def _build(self, files: dict[Path, Path]) -> None:
        shutil.rmtree(kit := self._folder / "new", ignore_errors=True)
        for name, source in files.items():
            (kit / PACKAGE / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, kit / PACKAGE / name)
        (kit / PRELOAD).write_text(f"{INSIDE / DRIVER}\n")
        for path in (kit, *kit.rglob("*")):  # a pod may run as any user
            path.chmod(0o755 if path.is_dir() else 0o644)
        for link, target in injection.LINKS.items():
            (kit / link).symlink_to(Path(PACKAGE, target))
        kit.rename(self.path_of(self.current))


def _package_files() -> dict[Path, Path]:
    return {
        path.relative_to(folder): path
        for folder in overspill.__path__  # an editable install has two
        for path in Path(folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def _refresh(copy: Path, driver: Path) -> None:
    """Where the driver lies in a container depends on its image, and so a kit has a copy.

    It must match the kernel module, also for a pod that starts again after the node's upgrade.
    """
    if not (copy.exists() and filecmp.cmp(copy, driver)):
        passing = Path(shutil.copy2(driver, copy.with_suffix(".new")))
        passing.chmod(0o644)
        passing.replace(copy)
