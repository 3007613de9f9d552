"""This module lets `load_state_dict` run unchanged, without a second copy of a model in memory."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from overspill._base.errors import ArgumentError, warn
from overspill.memory import spill
from overspill.state.job.items import ByteRange
from overspill.state.job.schema import ItemSpec
from overspill.state.job.tensors import TensorItem, new_tensor
from overspill.torch import compat
from overspill.torch.compat import state_dicts
from overspill.torch.disk_tier.tensor import DiskTierTensor
from overspill.torch.storage import is_plain, layout_of, storage_key


def is_same_view(one: Any, other: Any) -> bool:
    """Return whether they are two tensors with exactly the same elements."""
    if not all(isinstance(each, DiskTierTensor) or is_plain(each) for each in (one, other)):
        return False
    first, second = ((_memory_key(each), each.dtype, layout_of(each)) for each in (one, other))
    return first == second


class InPlaceLoadMode(state_dicts.TorchDispatchMode):
    """This dispatch mode loads values that already lie in the tensors that they are loaded into.

    It skips the copy of a tensor to itself, which a weight on disk would refuse. If a hook writes
    to a tensor that has not had its turn, the value is first given memory of its own.
    """

    def __init__(self, filled: Iterable[torch.Tensor]) -> None:
        """Take the tensors that are filled in, each once for every name that will load it."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._waiting: dict[int, list[torch.Tensor]] = {}
        for tensor in filter(is_plain, filled):
            self._waiting.setdefault(storage_key(tensor), []).append(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_copy = kwargs or {}, op is torch.ops.aten.copy_.default
        if is_copy and is_same_view(args[0], args[1]):
            waiting = self._waiting.get(_memory_key(args[1]), [])
            if places := [index for index, each in enumerate(waiting) if each is args[1]]:
                del waiting[places[0]]
            return args[0]
        for written in filter(is_plain, state_dicts.written_tensors(op, args, kwargs)):
            for tensor in self._waiting.pop(storage_key(written), []):
                if not isinstance(tensor, torch.nn.Parameter):
                    tensor.data = tensor.clone()
        result = op(*args, **kwargs)
        for tensor in args[:2] if is_copy or op is state_dicts.CAST else ():
            _drop_pages(tensor)
        return result


class FileBackedItem(TensorItem):
    """This is a tensor in a temporary file, whose pages are in memory only while it is open."""

    def __init__(self, spec: ItemSpec) -> None:
        super().__init__(file_backed_tensor(spec), spec.name)
        # It counts as a copy, so that `DeviceIO` opens only a few of them at once.
        self._is_contiguous, self.needs_copy = not self.needs_copy, True

    @contextlib.contextmanager
    def opened(self, part: ByteRange | None, *, writes: bool) -> Iterator[int]:
        if self._is_contiguous:
            yield compat.address_for_reading(self.value)
        else:
            with self._contiguous_copy(part, writes) as address:
                yield address
        _drop_pages(self.value)


def file_backed_tensor(spec: ItemSpec) -> torch.Tensor:
    """Return an empty CPU tensor like those of `torch.load(map_location="cpu", mmap=True)`."""
    tensor = new_tensor(spec, "cpu")
    try:
        with spill.create_file(spill.choose_folder(None)) as file:
            os.posix_fallocate(file.fileno(), 0, spec.nbytes)
            path = f"/proc/self/fd/{file.fileno()}"
            flat = torch.from_file(path, shared=True, size=tensor.numel(), dtype=tensor.dtype)
    except (ArgumentError, OSError):
        warn(
            f"No temporary file fits in {spill.cache_folder()}, so tensors that are cast, or have "
            "loading code of their own, are held in RAM twice. Set XDG_CACHE_HOME to a folder on a "
            "disk with room."
        )
        return tensor
    tensor.data = flat.as_strided(tensor.shape, tensor.stride())
    return tensor


def _drop_pages(tensor: torch.Tensor) -> None:
    """Unmap the pages of a file-backed tensor. Their contents stay in the file."""
    if is_plain(tensor) and tensor.is_cpu:
        storage = tensor.untyped_storage()
        if (storage.filename or "").startswith("/proc/self/fd/"):
            address, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
            ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)


def _memory_key(tensor: torch.Tensor) -> int:
    return id(tensor.contents) if isinstance(tensor, DiskTierTensor) else storage_key(tensor)
