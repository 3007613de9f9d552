"""What lets `load_state_dict` run as it is, with no second copy of a model in memory."""

from __future__ import annotations

import contextlib
import ctypes
import inspect
import mmap
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from overspill._base.errors import ArgumentError, warn
from overspill.memory import spill
from overspill.state.job.items import Stretch
from overspill.state.job.schema import Spec
from overspill.state.job.tensors import TensorItem, dtype_named, new_tensor
from overspill.torch import compat
from overspill.torch.disk_tier.tensor import Shelved
from overspill.torch.storage import is_plain, storage_key

_PLAIN_LOADERS = {
    kind._load_from_state_dict for kind in (nn.Module, nn.BatchNorm1d, nn.InstanceNorm1d)
}


def own_loaders(model: nn.Module) -> tuple[str, ...]:
    """The key prefixes of the modules whose own code is handed their part of a `state_dict`."""
    if _function(model.load_state_dict) is not nn.Module.load_state_dict:
        return ("",)
    return tuple(
        name and f"{name}."
        for name, module in model.named_modules(remove_duplicate=False)
        if module._load_state_dict_pre_hooks
        or _function(module._load_from_state_dict) not in _PLAIN_LOADERS
    )


def has_later_code(model: nn.Module) -> bool:
    """Whether a module runs code of its own once its tensors are loaded."""
    return any(
        module._load_state_dict_post_hooks
        or type(module).set_extra_state is not nn.Module.set_extra_state
        for module in model.modules()
    )


def load(
    model: nn.Module, values: Mapping[str, Any], *, is_doubtful: bool = False
) -> tuple[Sequence[str], Sequence[str]]:
    """Return the missing and the unexpected keys. An override may not, so it judges any doubt."""
    method = model.load_state_dict
    is_lenient = _function(method) is nn.Module.load_state_dict or (
        not is_doubtful and "strict" in inspect.signature(method).parameters
    )
    result = method(values, strict=False) if is_lenient else method(values)
    return getattr(result, "missing_keys", ()), getattr(result, "unexpected_keys", ())


def has_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None))


def is_same(ours: Any, theirs: Any) -> bool:
    """Whether they are two views of the very same elements."""
    if not (torch.is_tensor(ours) and torch.is_tensor(theirs)):
        return False
    if any(not (is_plain(each) or isinstance(each, Shelved)) for each in (ours, theirs)):
        return False
    return bool(_memory(ours) == _memory(theirs) and _view(ours) == _view(theirs))


class InPlace(TorchDispatchMode):
    """For loading values that already lie in the tensors that they are loaded into.

    Copying a tensor to itself does nothing, so a weight on disk allows it. If a hook writes to a
    tensor before its turn, the value is first given memory of its own.
    """

    def __init__(self, landed: Iterable[torch.Tensor]) -> None:
        """A tensor that will be loaded under several names is given as often."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._waiting: dict[int, list[torch.Tensor]] = {}
        for tensor in filter(is_plain, landed):
            self._waiting.setdefault(storage_key(tensor), []).append(tensor)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, is_copy = kwargs or {}, op is torch.ops.aten.copy_.default
        if is_copy and is_same(args[0], args[1]):
            waiting = self._waiting.get(_memory(args[1]), [])
            if places := [index for index, each in enumerate(waiting) if each is args[1]]:
                del waiting[places[0]]
            return args[0]
        for at, name in compat.written_arguments(op) if hasattr(op, "_schema") else ():
            written = args[at] if at < len(args) else kwargs.get(name)
            compat.map_tensors(torch.Tensor, self._set_aside, written)
        result = op(*args, **kwargs)
        for tensor in args[:2] if is_copy or op is torch.ops.aten._to_copy.default else ():
            _drop_pages(tensor)
        return result

    def _set_aside(self, written: torch.Tensor) -> None:
        for tensor in self._waiting.pop(storage_key(written), []) if is_plain(written) else ():
            if not isinstance(tensor, nn.Parameter):
                tensor.data = tensor.clone()


class MappedItem(TensorItem):
    """A tensor in a temporary file, whose pages the process holds only while it uses them."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(mapped_tensor(spec), spec.name, ())
        self._is_direct, self.needs_copy = not self.needs_copy, True  # so that few are open at once

    @contextlib.contextmanager
    def opened(self, stretch: Stretch | None, *, writes: bool) -> Iterator[int]:
        if self._is_direct:
            yield compat.address_for_reading(self.value)
        else:
            with self._copied(stretch, writes) as address:
                yield address
        _drop_pages(self.value)


def mapped_tensor(spec: Spec) -> torch.Tensor:
    """It is on the CPU, as from `torch.load(map_location="cpu", mmap=True)`."""
    tensor = new_tensor(spec, "cpu")
    try:
        with spill.create_file(spill.choose_folder(None)) as file:
            os.posix_fallocate(file.fileno(), 0, spec.nbytes)
            path, count = f"/proc/self/fd/{file.fileno()}", tensor.numel()
            flat = torch.from_file(path, shared=True, size=count, dtype=dtype_named(spec.dtype))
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
    """They stay in the file."""
    if is_plain(tensor) and tensor.is_cpu:
        storage = tensor.untyped_storage()
        if (storage.filename or "").startswith("/proc/self/fd/"):
            address, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
            ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)


def _function(method: Any) -> Any:
    return getattr(method, "__func__", method)


def _memory(tensor: torch.Tensor) -> int:
    return id(tensor.contents) if isinstance(tensor, Shelved) else storage_key(tensor)


def _view(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
