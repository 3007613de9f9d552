"""Moving a tensor of a cache onto pages, once nobody else holds it.

`update` returns the very tensors that a layer keeps, and attention may write to them. So the layer
keeps them for as long as they are in use, and the copy-on-write flag says if the pages are current.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch

from overspill.torch import compat, pointers
from overspill.torch.patches import override_kernels
from overspill.torch.runtime import Annex
from overspill.torch.storage import layout_of, view_at

_ATTENTION = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]


class Move:
    """It replaces `owner[key]` by `home`."""

    def __init__(self, owner: dict[Any, Any], key: Any, home: torch.Tensor) -> None:
        self.owner, self.key, self.home = owner, key, home
        self._tensor = weakref.ref(owner[key])
        self._storage = weakref.ref(owner[key].untyped_storage())
        self._layout = layout_of(owner[key])
        self._is_copied = False

    def is_replaced(self) -> bool:
        """Whether someone has given the layer another tensor, or the tensor other data."""
        tensor = self._tensor()
        if tensor is None or id(self.owner.get(self.key)) != id(tensor):
            return True
        return tensor.untyped_storage() is not self._storage() or layout_of(tensor) != self._layout

    def is_address_kept(self) -> bool:
        return pointers.is_kept(self.owner[self.key].untyped_storage())

    def note_copied(self) -> None:
        """Call this only for a new tensor. A pointer from before would not lower the flag."""
        self._is_copied = True
        compat.mark_clean(self.owner[self.key])

    def copy(self, annex: Annex) -> None:
        if not (self._is_copied and compat.is_clean(self.owner[self.key])):
            annex.space.budget.counters.sent_bytes += self.home.nbytes if self._is_copied else 0
            self.home.copy_(self.owner[self.key])

    def switch(self) -> None:
        self.owner[self.key] = self.home

    def undo_if_held(self) -> bool:
        """After `switch`, the old storage is alive only if someone else holds it."""
        if (storage := self._storage()) is None:
            return False
        if (tensor := self._tensor()) is None:
            tensor = view_at(storage, self.home.dtype, self._layout)
        self.owner[self.key], self._tensor = tensor, weakref.ref(tensor)
        return True


@functools.cache
def override_attention() -> ExitStack:
    """PyTorch's CUDA kernels lower the flag of keys and values, although they only read them."""
    undo = ExitStack()
    with suppress(AttributeError, RuntimeError):  # then each layer is written back after attention
        override_kernels(
            _ATTENTION, lambda _, run: lambda *a, **k: attend(run, *a, **k), "CUDA", undo
        )
    return undo


def attend(run: Callable[..., Any], keys: Any, *args: Any, **kwargs: Any) -> Any:
    unwritten = [tensor for tensor in args[1:3] if compat.is_clean(tensor)]
    result = run(keys, *args, **kwargs)
    for tensor in unwritten:
        compat.mark_clean(tensor)
    return result
