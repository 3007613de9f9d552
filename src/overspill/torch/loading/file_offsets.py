"""This module finds, or makes, the region of a file that holds each weight of a loading model."""

import contextlib
import mmap
import os
from bisect import bisect_left
from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from torch import nn

from overspill._base.errors import NoRoomError
from overspill._base.sizes import format_size, round_up
from overspill.memory import spill
from overspill.memory.disk import DirectFile, FileRegion
from overspill.memory.mappings import MappedFiles
from overspill.policy.weights.disk_tier import SMALLEST_ON_DISK


def may_stay_on_disk(tensor: torch.Tensor) -> bool:
    is_matrix = (
        tensor.dim() > 1 and tensor.is_floating_point() and tensor.nbytes >= SMALLEST_ON_DISK
    )
    return type(tensor) is nn.Parameter and is_matrix and tensor.is_cpu and tensor.is_contiguous()


class FileOffsets:
    """This finds a tensor's region by its address, since transformers gives views of mapped files.

    What transformers has converted, such as experts stacked into one tensor, goes to a spill file.
    """

    def __init__(
        self, shards: MappedFiles, spill_dir: str | os.PathLike[str] | None, most_bytes: int
    ) -> None:
        self._shards, self._spill_dir, self._most_bytes = shards, spill_dir, most_bytes
        self._files = {key: DirectFile(path, str(path)) for key, path in shards.paths.items()}
        self._mapped: dict[int, FileRegion] = {}  # by the address of its start
        self._spill: _ConvertedWeights | None = None

    def receive(self, tensor: torch.Tensor) -> None:
        """Keep a weight that has just arrived from taking RAM."""
        if may_stay_on_disk(tensor) and self.region_of(tensor) is None:
            self.put_in_files([tensor], only_clean=False)

    def put_in_files(self, tensors: Iterable[torch.Tensor], *, only_clean: bool = True) -> None:
        """Give each weight a region. A mapping that was written to no longer matches its file."""
        self._mapped = {
            start: FileRegion(self._files[path], offset, end - start)
            for start, end, path, offset in self._shards.mappings(only_clean=only_clean)
        }
        for tensor in tensors:
            if may_stay_on_disk(tensor) and self.region_of(tensor) is None:
                if self._spill is None:
                    folder = spill.choose_folder(self._spill_dir)
                    self._spill = _ConvertedWeights(folder, self._most_bytes)
                self._spill.append(tensor)

    def region_of(self, tensor: torch.Tensor) -> FileRegion | None:
        address, spilled = tensor.data_ptr(), self._spill.mapped if self._spill else {}
        for start, region in (self._mapped | spilled).items():
            if 0 <= address - start <= region.size - tensor.nbytes:
                return region.part(address - start, tensor.nbytes)
        return None

    def free_all_but(self, needed: Collection[FileRegion]) -> None:
        if self._spill:
            self._spill.free_all_but(needed)


class _ConvertedWeights:
    """This is a sparse spill file, mapped once, to which tensors are moved."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self._file = spill.create_file(folder)
        fd = self._file.fileno()
        self._memory = mmap.mmap(fd, _lengthen(fd, most_bytes))
        name = f"the spill file in {folder}"
        self._reader = DirectFile(Path(f"/proc/self/fd/{fd}"), name, may_change=True)
        start = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()
        self.mapped = {start: FileRegion(self._reader, 0, len(self._memory))}
        self._regions: set[FileRegion] = set()
        self._end = 0

    def append(self, tensor: torch.Tensor) -> None:
        offset, size = self._end, tensor.nbytes
        if offset + size > self._most_bytes:
            return
        try:
            os.posix_fallocate(self._file.fileno(), offset, size)  # or a full disk would be SIGBUS
        except OSError as error:
            raise NoRoomError(
                f"Weights that are converted as they load go to a file in {self._folder}, which "
                f"failed after {format_size(offset)}: {error.strerror}. {spill.MAKE_ROOM}"
            ) from None
        view = torch.frombuffer(self._memory, dtype=torch.uint8, count=size, offset=offset)
        tensor.data = view.view(tensor.dtype).view(tensor.shape).copy_(tensor.data)
        self._regions.add(FileRegion(self._reader, offset, size))
        self._end = round_up(offset + size, mmap.PAGESIZE)

    def free_all_but(self, needed: Collection[FileRegion]) -> None:
        for region in self._regions.difference(needed):
            with contextlib.suppress(OSError):  # not every file system can punch holes
                self._memory.madvise(mmap.MADV_REMOVE, region.offset, region.size)
        self._file.close()


def _lengthen(fd: int, most: int) -> int:
    """Make a file as long as `ulimit -f` and its file system allow, and return its length."""

    def is_refused(size: int) -> bool:
        with contextlib.suppress(OSError):
            os.ftruncate(fd, size)
            return False
        return True

    return bisect_left(range(1, most + 1), True, key=is_refused)
