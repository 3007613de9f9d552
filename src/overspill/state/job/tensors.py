"""PyTorch's tensors as items."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from overspill._base.errors import ArgumentError, UnsupportedError
from overspill.memory.hashing import ALIGNMENT
from overspill.state.job.items import Item, Stretch, covering
from overspill.state.job.overlap import Footprint
from overspill.state.job.schema import TORCH, Spec, footprint_of, require
from overspill.torch import compat
from overspill.torch.disk_tier.tensor import Shelved
from overspill.torch.storage import is_plain, storage_key
from overspill.torch.weights.registry import WEIGHTS

WIDEST_ALIGNMENT = 256
"""A kernel may be chosen, and so round, by an address modulo this."""


class TensorItem(Item):
    value: torch.Tensor

    def __init__(self, tensor: torch.Tensor, name: str, axes: tuple[int, ...]) -> None:
        self._is_shelved = isinstance(tensor, Shelved)
        is_cuda = tensor.is_cuda
        if not (is_cuda or tensor.is_cpu) or not (self._is_shelved or is_plain(tensor)):
            raise ArgumentError(
                f"Cannot keep {name!r}, a {type(tensor).__name__} ({tensor.layout}) on "
                f"{tensor.device}: its bytes do not say all. Make it a plain, dense tensor."
            )
        self.value, self.ordinal = tensor, tensor.get_device() if is_cuda else None
        self._axes = axes
        view = self._view if axes else tensor
        dtype = str(tensor.dtype).removeprefix("torch.")
        size, shape = view.itemsize, tuple(view.shape)
        strides = None if axes else tuple([step * size for step in view.stride()])
        self.spec = Spec(name, TORCH, dtype, size, shape, is_cuda, axes, strides=strides)
        self.can_be_copied = not self._is_shelved
        self._address = 0 if self._is_shelved else compat.address_for_reading(view)
        is_aligned = not (is_cuda and self._address % ALIGNMENT)
        self.needs_copy = self._is_shelved or not (view.is_contiguous() and is_aligned)

    @property
    def _view(self) -> torch.Tensor:
        """It is not kept, since a tensor with a view cannot be paged."""
        return self.value.detach().permute(self._axes) if self._axes else self.value.detach()

    @property
    def is_paged(self) -> bool:
        """It is also true of memory that another library owns."""
        if self._is_shelved or not self.value.untyped_storage().resizable():
            return True
        return storage_key(self.value) in WEIGHTS

    def opened(self, stretch: Stretch | None, *, writes: bool) -> AbstractContextManager[int]:
        if self.needs_copy:
            return self._copied(stretch, writes)
        if writes:  # PyTorch and the pager learn of the write, with no pointer handed out
            with torch.inference_mode(self.value.is_inference()):
                first = self._view.view(-1)[:1]
                first.copy_(first.clone())
        return contextlib.nullcontext(compat.address_for_reading(self.value))

    @contextlib.contextmanager
    def _copied(self, stretch: Stretch | None, writes: bool) -> Iterator[int]:
        index, offset = covering(self.spec, stretch)
        view = self._view[index] if index else self._view
        if padding := offset % ALIGNMENT // view.itemsize:  # so that each page is aligned
            memory = torch.empty(padding + view.numel(), dtype=view.dtype, device=view.device)
            plain = memory[padding:].view(view.shape).copy_(view)
        else:
            plain = view.clone(memory_format=torch.contiguous_format)
        yield compat.address_for_reading(plain) - offset
        if writes:
            with torch.inference_mode(view.is_inference()):
                view.copy_(plain)

    def identity(self) -> object:
        tensor = self.value
        layout = (tensor.dtype, tensor.shape, tensor.stride())
        if isinstance(tensor, Shelved):
            return id(tensor.contents), tensor.storage_offset(), layout
        return self._address or id(self), layout

    def footprint(self) -> Footprint:
        view, address = self._view, self._address
        if isinstance(view, Shelved):  # it has no address, so its contents get a range beyond all
            address = (id(view.contents) << 64) + int(view.storage_offset()) * view.itemsize
        strides = tuple(step * view.itemsize for step in view.stride())
        return Footprint(address, view.itemsize, self.spec.shape, strides)

    def in_full(self) -> Spec:
        is_parameter = isinstance(self.value, torch.nn.Parameter)
        return self.spec._replace(
            requires_grad=self.value.requires_grad,
            is_parameter=is_parameter,
            offset=offset_of(self.value) % WIDEST_ALIGNMENT,
        )


def offset_of(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def new_tensor(spec: Spec, device: torch.device | str) -> torch.Tensor:
    """It has the kept strides if they leave no gaps and repeat nothing."""
    dtype = dtype_named(spec.dtype)
    require(dtype.itemsize == spec.itemsize, f"the dtype of {spec.name!r:.80}")
    is_real = dtype.is_floating_point or dtype.is_complex
    require(is_real or not spec.requires_grad, f"the dtype of {spec.name!r:.80}")
    with torch.inference_mode(False):
        tensor = torch.empty(spec.natural_shape, dtype=dtype, device=device)
        if spec.strides and not spec.axes and footprint_of(spec).is_dense():
            tensor.as_strided_(spec.shape, [step // spec.itemsize for step in spec.strides])
        if spec.is_parameter:
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        return tensor.requires_grad_(bool(spec.requires_grad))


def dtype_named(name: Any) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(str(name)), torch.dtype):
        raise UnsupportedError(f"This PyTorch has no dtype {name!r:.80}. Upgrade it.")
    return dtype


def size_of(lengths: Any) -> torch.Size:
    return torch.Size(lengths)
