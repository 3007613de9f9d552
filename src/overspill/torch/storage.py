"""This module makes tensors over raw bytes, and says how a tensor lies in its storage."""

import ctypes
import functools
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from overspill.torch import compat

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

Layout = tuple[int, tuple[int, ...], tuple[int, ...]]
"""A layout is a tensor's offset in its storage, its shape and its strides."""


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def bytes_at(address: int, nbytes: int, device: torch.device, owner: object = None) -> torch.Tensor:
    """Return a tensor over memory that it does not own. Its storage keeps `owner` alive."""
    if device.type == "cpu":
        memory: Any = _bytes_type(nbytes).from_address(address)
        memory.owner = owner
        return torch.frombuffer(memory, dtype=torch.uint8)
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    with torch.cuda.device(device):
        memory = SimpleNamespace(__cuda_array_interface__=interface, owner=owner)
        return torch.as_tensor(memory, device=device)


@functools.lru_cache(256)
def _bytes_type(nbytes: int) -> Any:
    return ctypes.c_ubyte * nbytes


def stream_at(handle: int, device: torch.device) -> torch.cuda.Stream:
    if handle:
        return torch.cuda.get_stream_from_external(handle, device)
    return torch.cuda.default_stream(device)


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether its storage, sizes and strides say all about it."""
    return type(tensor) in _PLAIN_TYPES and is_strided(tensor) and compat.has_own_data(tensor)


def is_strided(tensor: torch.Tensor) -> bool:
    """Return whether it is dense, with no flag that changes what its bytes mean."""
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and not special


def fills_storage(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == span(tensor) == tensor.untyped_storage().nbytes()


def is_alone(tensor: torch.Tensor) -> bool:
    """Return whether it fills a storage that no other tensor views, and so can be repointed."""
    if not (is_plain(tensor) and fills_storage(tensor)) or (tensor.is_cpu and tensor.is_shared()):
        return False  # other processes may use shared memory
    return compat.tensors_on(tensor.untyped_storage()) == 1


def view_on(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    """Return a tensor that lies in `storage` as `like` lies in its own."""
    return view_at(storage, like.dtype, layout_of(like))


def view_at(storage: torch.UntypedStorage, dtype: torch.dtype, layout: Layout) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def layout_of(tensor: torch.Tensor) -> Layout:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


def tensors_in(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple | dict):
            yield from tensors_in(value.values() if isinstance(value, dict) else value)


def ordinary_bytes(tensors: Iterable[torch.Tensor], device: torch.device) -> int:
    """Return the memory that the tensors take on the device. A storage counts once."""
    sizes: dict[object, int] = {}
    for tensor in (tensor for tensor in tensors if tensor.device == device):
        if is_plain(tensor):
            storage = tensor.untyped_storage()
            sizes[storage] = storage.nbytes()
        elif parts := compat.inner_tensors(tensor):
            sizes[id(tensor)] = ordinary_bytes(parts, device)
        elif tensor.layout is torch.strided:
            sizes[id(tensor)] = tensor.numel() * tensor.itemsize
    return sum(sizes.values())


def byte_offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def span(tensor: torch.Tensor) -> int:
    """Return the bytes from a tensor's first element to the end of its last."""
    return elements_spanned(tensor.shape, tensor.stride()) * tensor.itemsize


@functools.lru_cache(1024)
def elements_spanned(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def storage_key(tensor: torch.Tensor) -> int:
    """Return the id of its storage, of which PyTorch keeps one Python object while it lives."""
    return id(tensor.untyped_storage())
