"""Tensors over raw bytes, and raw bytes under tensors."""

import ctypes
import functools
from types import SimpleNamespace

import torch


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def bytes_at(address: int, nbytes: int, device: torch.device) -> torch.Tensor:
    """A tensor over memory that it does not own."""
    if device.type == "cpu":
        memory = (ctypes.c_ubyte * nbytes).from_address(address)
        return torch.frombuffer(memory, dtype=torch.uint8)
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    with torch.cuda.device(device):
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def view_on(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    """A tensor that lies in `storage` as `like` lies in its own."""
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def span(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    return _elements_spanned(tensor.shape, tensor.stride()) * tensor.itemsize


@functools.lru_cache(1024)
def _elements_spanned(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def storage_key(tensor: torch.Tensor) -> int:
    """PyTorch keeps one Python object for a storage while it lives, so its id names the storage."""
    return id(tensor.untyped_storage())
