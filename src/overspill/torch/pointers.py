"""Learning which tensors the program may reach by a bare address, so that those are not moved.

Views, DLPack and NumPy hold a reference, which can be counted. `data_ptr()` and a CUDA graph hold
none. The copy-on-write flag is no help here: it cannot be raised before a tensor is first seen.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from overspill.torch import internals
from overspill.torch.storage import is_alone, is_plain

_FORGETFUL = frozenset(("bitsandbytes", "overspill", "torch", "triton"))
"""These use an address only for the call at hand."""
_KEPT = "_overspill_address_is_kept"

captures = 0
"""How many CUDA graphs have been captured. Each may hold any address that was in use then."""


def keep(storage: torch.UntypedStorage) -> None:
    setattr(storage, _KEPT, True)


def is_kept(storage: torch.UntypedStorage) -> bool:
    return _KEPT in vars(storage)


def may_move(tensor: torch.Tensor, native_references: int = 0) -> bool:
    """Whether the tensor is the only way to its memory. It may have so many holders in C++."""
    if not is_alone(tensor) or internals.native_references(tensor) > native_references:
        return False
    owner = SimpleNamespace(storage=tensor.untyped_storage())
    if is_kept(owner.storage) or (tensor.is_cpu and tensor.is_shared()):
        return False
    return not internals.python_references(owner, "storage")


@functools.cache
def install() -> None:
    """Wrap the methods that give out an address, for the rest of the process's life."""
    _wrap(torch.UntypedStorage, "data_ptr", lambda storage: storage)
    _wrap(torch.TypedStorage, "data_ptr", internals.untyped)
    for name in ("data_ptr", "const_data_ptr"):
        if hasattr(torch.Tensor, name):
            _wrap(torch.Tensor, name, _storage_under)
    begin = torch.cuda.CUDAGraph.capture_begin

    @functools.wraps(begin)
    def capture_begin(*args: Any, **kwargs: Any) -> None:
        global captures
        captures += 1
        begin(*args, **kwargs)

    torch.cuda.CUDAGraph.capture_begin = capture_begin  # type: ignore[method-assign]


def _wrap(kind: type, name: str, storage_of: Callable[[Any], torch.UntypedStorage | None]) -> None:
    original = getattr(kind, name)

    @functools.wraps(original)
    @internals.untraced
    def data_ptr(self: Any) -> Any:
        address = original(self)
        if _may_keep(sys._getframe().f_back) and (storage := storage_of(self)) is not None:
            keep(storage)
        return address

    setattr(kind, name, data_ptr)


def _storage_under(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    return tensor.untyped_storage() if is_plain(tensor) else None


def _may_keep(caller: FrameType | None) -> bool:
    if caller is None or caller.f_code.co_name == "__cuda_array_interface__":
        return True
    if caller.f_code.co_name == "dynamic_func":  # Triton makes it with `exec`, in no module
        return False
    return str(caller.f_globals.get("__name__")).partition(".")[0] not in _FORGETFUL
