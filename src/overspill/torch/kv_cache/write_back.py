"""A write-back moves a cache's tensor onto pages, once nobody else holds it.

`update` returns the very tensors that a layer keeps, and attention may write to them. So the layer
keeps them for as long as they are in use, and the copy-on-write flag says if the pages are current.
"""

import weakref
from contextlib import ExitStack, suppress
from typing import Any

import torch

from overspill.memory.budget import ClientCounters
from overspill.torch import compat
from overspill.torch.compat import caches
from overspill.torch.patches import Kernel, Patch, override_kernels
from overspill.torch.storage import layout_of, view_at


class WriteBack:
    """It replaces `owner[key]` by `backing`. If `is_copied`, that has the same contents already."""

    def __init__(
        self, owner: dict[Any, Any], key: Any, backing: torch.Tensor, *, is_copied: bool = False
    ) -> None:
        self.owner, self.key, self.backing = owner, key, backing
        self._tensor = weakref.ref(owner[key])
        self._storage = weakref.ref(owner[key].untyped_storage())
        self._layout = layout_of(owner[key])
        self._is_copied = is_copied
        if is_copied:  # the tensor must be new, since an older pointer would not lower the flag
            compat.mark_clean(owner[key])

    def is_stale(self) -> bool:
        """Return whether someone has given the layer another tensor, or the tensor other data."""
        tensor = self._tensor()
        if tensor is None or id(self.owner.get(self.key)) != id(tensor):
            return True
        return tensor.untyped_storage() is not self._storage() or layout_of(tensor) != self._layout

    def copy_unless_clean(self, counters: ClientCounters) -> None:
        if not (self._is_copied and compat.is_clean(self.owner[self.key])):
            counters.sent_bytes += self.backing.nbytes if self._is_copied else 0
            self.backing.copy_(self.owner[self.key])

    def undo_if_held(self) -> bool:
        """Put the old tensor back if its storage outlived the swap, since someone holds it."""
        if (storage := self._storage()) is None:
            return False
        if (tensor := self._tensor()) is None:
            tensor = view_at(storage, self.backing.dtype, self._layout)
        self.owner[self.key], self._tensor = tensor, weakref.ref(tensor)
        return True


def keeping_clean(_: str, kernel: Kernel) -> Kernel:
    """Wrap an attention kernel. PyTorch's lower the flag of keys and values, but only read them."""

    def attend(dispatch_keys: Any, *args: Any, **kwargs: Any) -> Any:
        clean = list(filter(compat.is_clean, args[1:3]))
        result = kernel(dispatch_keys, *args, **kwargs)
        for tensor in clean:
            compat.mark_clean(tensor)
        return result

    return attend


def _override_attention(undo: ExitStack) -> None:
    with suppress(AttributeError, RuntimeError):  # then each layer is written back after attention
        override_kernels(caches.ATTENTION, keeping_clean, "CUDA", undo)


ATTENTION_OVERRIDES = Patch(_override_attention)
