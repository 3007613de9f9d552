"""This module keeps the plugin's state on disk, since the kubelet reuses our answers after we end.

The folder has a record and a socket folder for each allocation, and a bundle for each release in
use. A bundle is the copy of Overspill and of the driver that a container loads the interposer
from, so an upgrade changes nothing beneath a running pod.
"""

import fcntl
import filecmp
import hashlib
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated

import msgspec

from overspill._base import package
from overspill._base.errors import OverspillError
from overspill.daemon.kubernetes.units import UNIT, gpu_of
from overspill.launcher import injection
from overspill.memory.space import DRIVER

BUNDLE_MOUNT = PurePosixPath("/opt/overspill/kit")
PACKAGE, PRELOAD, TENANTS = "overspill", "ld.so.preload", "tenants"

_log = logging.getLogger(__name__)


class ContainerAllocation(msgspec.Struct, rename={"bundle": "kit"}):
    id: str
    number: int  # A later allocation has a higher number.
    units: Annotated[list[str], msgspec.Meta(min_length=1)]
    bundle: str
    container: str | None = None  # The kubelet lists namespace/pod/container, unless it is an init.

    @property
    def gpu(self) -> str:
        return gpu_of(self.units[0])

    @property
    def quota(self) -> int:
        return len(self.units) * UNIT

    @property
    def name(self) -> str:
        return self.container or f"container-{self.id}"


def publish(path: Path, text: str) -> None:
    """Replace a file atomically, through a hidden name that programs watching its folder ignore.

    It does not wait for the disk, since it runs in the event loop.
    """
    temporary = path.with_name(f".{path.name}.new")
    temporary.write_text(text)
    temporary.chmod(0o644)
    temporary.replace(path)


def lock_for_life(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OverspillError(f"Another daemon has its pods in {folder}. Stop it first.") from None


class StateFolder:
    def __init__(self, folder: Path, driver: Path) -> None:
        self.tenants, self.bundles = folder / TENANTS, folder / "kits"
        self.tenants.mkdir(mode=0o700, exist_ok=True)  # A container mounts only its own subfolder.
        self.bundles.mkdir(exist_ok=True)
        self.current_bundle = self._build_bundle()
        # The driver's path in a container depends on the image, so each bundle has a copy. That
        # must match the kernel module, also for a pod that restarts after the node's upgrade.
        for copy in (bundle / injection.REAL_DRIVER for bundle in self.bundles.iterdir()):
            if not (copy.exists() and filecmp.cmp(copy, driver)):
                temporary = Path(shutil.copy2(driver, copy.with_suffix(".new")))
                temporary.chmod(0o644)
                temporary.replace(copy)

    def load(self) -> Iterator[ContainerAllocation]:
        for path in sorted(self.tenants.glob("*.json")):
            try:
                allocation = msgspec.json.decode(path.read_bytes(), type=ContainerAllocation)
            except (msgspec.DecodeError, UnicodeError):
                allocation = None
            if allocation and allocation.id == path.stem:
                yield allocation
            else:
                remedy = "Delete it, and its pod."
                _log.warning("%s is damaged, so its container has no quota. %s", path, remedy)

    def save(self, allocation: ContainerAllocation) -> None:
        publish(self.tenants / f"{allocation.id}.json", msgspec.json.encode(allocation).decode())

    def remove(self, allocation: ContainerAllocation) -> None:
        shutil.rmtree(self.tenants / allocation.id, ignore_errors=True)
        (self.tenants / f"{allocation.id}.json").unlink(missing_ok=True)

    def prune_bundles(self, in_use: set[str]) -> None:
        for path in self.bundles.iterdir():
            if path.name not in (self.current_bundle, *in_use):
                shutil.rmtree(path, ignore_errors=True)

    def _build_bundle(self) -> str:
        """Copy this release unless it is there, and return its name, which is a hash of it."""
        files = {
            path.relative_to(folder): path
            for folder in package.__path__
            for path in Path(folder).rglob("*")
            if path.is_file() and "__pycache__" not in path.parts
        }
        digest = hashlib.sha256()
        for name, path in sorted(files.items()):
            digest.update(bytes(name) + b"\0" + path.read_bytes())
        if not (bundle := self.bundles / digest.hexdigest()[:16]).exists():
            shutil.rmtree(new := self.bundles / "new", ignore_errors=True)
            for name, source in files.items():
                (new / PACKAGE / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, new / PACKAGE / name)
            (new / PRELOAD).write_text(f"{BUNDLE_MOUNT / DRIVER}\n")
            for path in (new, *new.rglob("*")):  # A pod may run as any user.
                path.chmod(0o755 if path.is_dir() else 0o644)
            for link, target in injection.LINKS.items():
                (new / link).symlink_to(Path(PACKAGE, target))
            new.rename(bundle)
        return bundle.name
