"""What was given to each container. The kubelet keeps our answer, so this must outlast us."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from overspill.daemon.kubernetes.files import publish
from overspill.daemon.kubernetes.units import UNIT, gpu_of


@dataclass(slots=True)
class Allocation:
    id: str
    number: int
    """A later one has a higher one."""
    units: list[str]
    kit: str
    container: str | None = None
    """As namespace/pod/container, once the kubelet has said. It never lists an init container."""

    @property
    def gpu(self) -> str:
        return gpu_of(self.units[0])

    @property
    def quota(self) -> int:
        return len(self.units) * UNIT

    @property
    def name(self) -> str:
        return self.container or f"container-{self.id}"


class Records:
    def __init__(self, folder: Path) -> None:
        """Only we can pass through it. A container gets its own folder there as a mount."""
        folder.mkdir(mode=0o700, exist_ok=True)
        self._folder = folder

    def folder_of(self, allocation: Allocation) -> Path:
        return self._folder / allocation.id

    def load(self, note: Callable[[str], None]) -> Iterator[Allocation]:
        for path in sorted(self._folder.glob("*.json")):
            try:
                allocation = Allocation(**json.loads(path.read_bytes()))
            except (ValueError, TypeError):
                allocation = None
            if allocation and allocation.id == path.stem and allocation.units:
                yield allocation
            else:
                note(f"{path} is damaged, so its container has no quota. Delete it, and its pod.")

    def save(self, allocation: Allocation) -> None:
        publish(self._folder / f"{allocation.id}.json", json.dumps(asdict(allocation)))

    def remove(self, allocation: Allocation) -> None:
        shutil.rmtree(self.folder_of(allocation), ignore_errors=True)
        (self._folder / f"{allocation.id}.json").unlink(missing_ok=True)
