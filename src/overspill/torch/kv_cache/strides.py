"""This module gives outside code a layer's keys and values with the strides of unpaged ones.

The views of a paged KV buffer have other strides, on which `view`, `flatten`, a reduction's order
of summing and a raw kernel all depend. So each view records the layout of the tensor that it
replaced, and `layer.keys` and `layer.values` become properties that restore it.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from transformers import cache_utils

from overspill.torch import patches
from overspill.torch.compat.caches import ANY_STRIDES, KV_NAMES, calling_method
from overspill.torch.storage import span

LAYOUT = "_overspill_layout"
"""This attribute of a view holds its unpaged strides, and the storage offset of its row 0."""


def paged_names(layer: Any) -> list[str]:
    """Return which of "keys" and "values" are views of a paged KV buffer."""
    return [name for name in KV_NAMES if hasattr(vars(layer).get(name), LAYOUT)]


def record_layout(view: torch.Tensor, replaced: torch.Tensor) -> None:
    strides, offset = _unpaged_layout(replaced)
    setattr(view, LAYOUT, (strides, offset - _first_row(view) * strides[2]))


def unpaged_copy(view: torch.Tensor) -> torch.Tensor:
    """Return a copy in ordinary memory, with the strides and offset that the view recorded."""
    strides, offset = _unpaged_layout(view)
    with torch.inference_mode(False):
        layout = torch.empty_strided(view.shape, strides, dtype=torch.uint8, device="meta")
        memory = view.new_zeros(offset + span(layout))
        return memory.as_strided(view.shape, strides, offset).detach().copy_(view)


def add_properties(restride: Callable[[Any], None], undo: ExitStack) -> None:
    """Have `restride` replace a layer's views before outside code, a copy or a pickle gets them."""

    def reduce(layer: Any, protocol: int) -> Any:
        if paged_names(layer):
            restride(layer)
        return object.__reduce_ex__(layer, protocol)

    patches.assign(cache_utils.DynamicLayer, "__reduce_ex__", reduce, undo)
    for name in KV_NAMES:
        patches.assign(cache_utils.DynamicLayer, name, _property(name, restride), undo)


def _property(name: str, restride: Callable[[Any], None]) -> property:
    def read(layer: Any) -> Any:
        # PyTorch 2.11 would trace `vars(layer)[name]` as a call of this property.
        attributes: Any = super(cache_utils.DynamicLayer, layer).__getattribute__("__dict__")
        if name not in attributes:
            raise AttributeError(f"{type(layer).__name__!r} object has no attribute {name!r}")
        if not hasattr(tensor := attributes[name], LAYOUT):
            return tensor
        if torch.compiler.is_compiling():  # only operators can be traced
            copy = tensor.new_empty_strided(tensor.shape, getattr(tensor, LAYOUT)[0])
            setattr(layer, name, copy.copy_(tensor))
            return copy
        if calling_method() in ANY_STRIDES:
            return tensor
        del tensor  # so that its buffer can be used again
        restride(layer)
        return attributes[name]

    def write(layer: Any, tensor: Any) -> None:
        if not torch.compiler.is_compiling():
            layout = getattr(layer.__dict__.get(name), LAYOUT, None)
            if layout and calling_method() == "crop":
                setattr(tensor, LAYOUT, layout)
        layer.__dict__[name] = tensor

    def delete(layer: Any) -> None:
        read(layer)
        del layer.__dict__[name]

    return property(read, write, delete)


def _unpaged_layout(tensor: torch.Tensor) -> tuple[tuple[int, ...], int]:
    if not hasattr(tensor, LAYOUT):
        return tensor.stride(), int(tensor.storage_offset())
    strides, offset = getattr(tensor, LAYOUT)
    return strides, offset + _first_row(tensor) * strides[2]


def _first_row(view: torch.Tensor) -> int:
    return int(view.storage_offset()) // view.stride(2)
