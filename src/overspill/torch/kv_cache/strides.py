"""Giving outside code a layer's keys and values with the strides that they would have unpaged.

A tape's views have other strides, on which `view`, `flatten`, a reduction's order of summing and
a raw kernel all depend. So each view records the layout of the tensor that it replaced, and
`layer.keys` and `layer.values` are properties that restore it. `vars(layer)` has the views.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import cache_utils

from overspill.torch.storage import span

PAIR = ("keys", "values")
_LAYOUT = "_overspill_layout"
"""An attribute of a view: its unpaged strides, and the storage offset that row 0 would have."""
_ANY_STRIDES = frozenset(
    ("update", "get_seq_length", "crop", "reorder_cache", "batch_repeat_interleave")
)
"""These methods of transformers' layers have the same effect whatever the strides."""


def is_tape_view(tensor: object) -> bool:
    return hasattr(tensor, _LAYOUT)


def record_layout(view: torch.Tensor, replaced: torch.Tensor) -> None:
    strides, offset = _unpaged_layout(replaced)
    setattr(view, _LAYOUT, (strides, offset - _first_row(view) * strides[2]))


def forget_layout(view: torch.Tensor) -> None:
    delattr(view, _LAYOUT)


def unpaged_copy(view: torch.Tensor) -> torch.Tensor:
    """Return a copy in ordinary memory, with the strides and offset that the view recorded."""
    strides, offset = _unpaged_layout(view)
    with torch.inference_mode(False):
        layout = torch.empty_strided(view.shape, strides, dtype=torch.uint8, device="meta")
        memory = view.new_zeros(offset + span(layout))
        return memory.as_strided(view.shape, strides, offset).detach().copy_(view)


@functools.cache
def install(restride: Callable[[Any], None]) -> None:
    """`restride` must replace a layer's views before outside code, a copy or a pickle gets them."""

    def reduce(layer: Any, protocol: int) -> Any:
        if any(is_tape_view(vars(layer).get(name)) for name in PAIR):
            restride(layer)
        return object.__reduce_ex__(layer, protocol)

    kind: Any = cache_utils.DynamicLayer
    kind.__reduce_ex__ = reduce
    for name in PAIR:
        setattr(kind, name, _property(name, restride))


def _property(name: str, restride: Callable[[Any], None]) -> property:
    def read(layer: Any) -> Any:
        # PyTorch 2.11 would trace `vars(layer)[name]` as a call of this property.
        attributes: Any = super(cache_utils.DynamicLayer, layer).__getattribute__("__dict__")
        if name not in attributes:
            raise AttributeError(f"{type(layer).__name__!r} object has no attribute {name!r}")
        if not hasattr(tensor := attributes[name], _LAYOUT):
            return tensor
        if torch.compiler.is_compiling():  # only operators can be traced
            copy = tensor.new_empty_strided(tensor.shape, getattr(tensor, _LAYOUT)[0])
            setattr(layer, name, copy.copy_(tensor))
            return copy
        if _calling_method() in _ANY_STRIDES:
            return tensor
        del tensor  # so that its tape can be used again
        restride(layer)
        return attributes[name]

    def write(layer: Any, tensor: Any) -> None:
        if not torch.compiler.is_compiling():
            layout = getattr(layer.__dict__.get(name), _LAYOUT, None)
            if layout and _calling_method() == "crop":
                setattr(tensor, _LAYOUT, layout)
        layer.__dict__[name] = tensor

    def delete(layer: Any) -> None:
        read(layer)
        del layer.__dict__[name]

    return property(read, write, delete)


def _calling_method() -> str | None:
    """Return the name of the function that uses the property, if it is transformers' own."""
    frame = sys._getframe(2)
    return frame.f_code.co_name if frame.f_globals is vars(cache_utils) else None


def _unpaged_layout(tensor: torch.Tensor) -> tuple[tuple[int, ...], int]:
    if not is_tape_view(tensor):
        return tensor.stride(), int(tensor.storage_offset())
    strides, offset = getattr(tensor, _LAYOUT)
    return strides, offset + _first_row(tensor) * strides[2]


def _first_row(view: torch.Tensor) -> int:
    return int(view.storage_offset()) // view.stride(2)
