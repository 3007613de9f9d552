"""Finding, or making, the file that holds each weight of a model that is being loaded."""

from __future__ import annotations

import contextlib
import mmap
import os
from bisect import bisect_left
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from overspill._base.errors import NoRoomError
from overspill._base.sizes import format_size, round_up
from overspill.memory import spill
from overspill.memory.disk import File, Region
from overspill.memory.mappings import mappings_of


class _Mapping(NamedTuple):
    start: int
    end: int
    file: File
    offset: int


class Origins:
    """The loader's tensors are views of the mapped checkpoint. Those that it converted, such as
    experts stacked into one tensor, go to a spill file."""

    def __init__(
        self, shards: Iterable[Path], spill_dir: str | os.PathLike[str] | None, most_bytes: int
    ) -> None:
        self._files = {os.fsencode(path.resolve()): File(str(path), str(path)) for path in shards}
        self._spill_dir = spill_dir
        self._most_bytes = most_bytes
        self._spill: _SpillFile | None = None
        self._mappings: list[_Mapping] = []

    def receive(self, tensor: torch.Tensor) -> None:
        """Keep it from taking RAM."""
        if self.region_of(tensor) is None:
            self._read_mappings(unwritten=False)
            self._put_on_file(tensor)

    def settle(self, tensors: Iterable[torch.Tensor]) -> None:
        """Once the loader is done. A view that it wrote to is no longer what its file holds."""
        self._read_mappings(unwritten=True)
        for tensor in tensors:
            self._put_on_file(tensor)

    def region_of(self, tensor: torch.Tensor) -> Region | None:
        address = tensor.data_ptr()
        own = [self._spill.mapping] if self._spill else []
        for start, end, file, offset in (*self._mappings, *own):
            if start <= address <= end - tensor.nbytes and tensor.is_contiguous():
                return Region(file, offset + address - start, tensor.nbytes)
        return None

    def free_all_but(self, needed: Iterable[Region]) -> None:
        if self._spill:
            self._spill.free_all_but(set(needed))

    def _put_on_file(self, tensor: torch.Tensor) -> None:
        if tensor.is_contiguous() and self.region_of(tensor) is None:
            if self._spill is None:
                self._spill = _SpillFile(spill.choose_folder(self._spill_dir), self._most_bytes)
            self._spill.take(tensor)

    def _read_mappings(self, *, unwritten: bool) -> None:
        found = mappings_of(self._files, unwritten=unwritten)
        self._mappings = [_Mapping(m.start, m.end, self._files[m.path], m.offset) for m in found]


class _SpillFile:
    def __init__(self, folder: Path, size: int) -> None:
        self._folder, self._most_bytes = folder, size
        self._file = spill.create_file(folder)
        size = _lengthen(self._file.fileno(), size)
        self._memory = mmap.mmap(self._file.fileno(), size)
        self._regions: list[Region] = []
        self._used = 0
        start = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()
        path, name = f"/proc/self/fd/{self._file.fileno()}", f"the spill file in {folder}"
        self.mapping = _Mapping(start, start + size, File(path, name, may_change=True), 0)

    def take(self, tensor: torch.Tensor) -> None:
        offset, size = self._used, tensor.nbytes
        if offset + size > self._most_bytes:
            return
        try:
            os.posix_fallocate(self._file.fileno(), offset, size)  # or a full disk would be SIGBUS
        except OSError as error:
            raise NoRoomError(
                f"Weights that are converted as they load go to a file in {self._folder}, which "
                f"failed after {format_size(offset)}: {error.strerror}. Make room there, or name "
                "a folder on another disk with spill_dir= (--spill-dir on the command line)."
            ) from None
        view = torch.frombuffer(
            self._memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset
        )
        tensor.data = view.view(tensor.shape).copy_(tensor.data)
        self._regions.append(Region(self.mapping.file, offset, size))
        self._used = round_up(offset + size, mmap.PAGESIZE)

    def free_all_but(self, needed: set[Region]) -> None:
        for region in set(self._regions) - needed:
            with contextlib.suppress(OSError):  # not every file system can
                self._memory.madvise(mmap.MADV_REMOVE, region.offset, region.size)
        self._file.close()


def _lengthen(fd: int, most: int) -> int:
    """Make a file as long as `ulimit -f` and its file system allow, up to `most`, and say how long.

    It takes no room until it is written.
    """

    def is_refused(size: int) -> bool:
        try:
            os.ftruncate(fd, size)
        except OSError:
            return True
        return False

    return bisect_left(range(1, most + 1), True, key=is_refused)
