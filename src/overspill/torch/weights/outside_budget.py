"""This module warns of weights that are in ordinary memory, from the start or since `offload`."""

import copy
import inspect
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as registry

from overspill._base.errors import warn
from overspill._base.sizes import MIB, format_size
from overspill.torch import compat
from overspill.torch.patches import Patch, replace
from overspill.torch.storage import storage_key
from overspill.torch.weights.registry import WEIGHTS, offloaded
from overspill.torch.weights.storages import is_pageable, named_leaves, unpaged_sizes

_LEAST_REPORTED = 2 * MIB
_COUNTED = object()  # the key in deepcopy's memo of the weights that were counted

_changed_bytes = 0
"""This is the size of the parameters and buffers that were registered, or paged and freed."""
_copied_bytes = 0
"""This is the size of the deep copies of weights that no warning has named yet."""


def warn_of_unpaged(model: nn.Module, is_paged: Callable[[torch.Tensor], bool]) -> None:
    """Name the large or opaque things that `offload` has left in ordinary memory."""
    sizes = {n: size for n, size in unpaged_sizes(model, is_paged).items() if not 0 < size < MIB}
    if sizes:
        name, *others = reversed(sizes)
        total = f" ({format_size(sum(sizes.values()))})" if any(sizes.values()) else ""
        warn(
            f"{name!r}{f' and {len(others)} more' if others else ''} will stay in ordinary memory"
            f"{total}, outside the budget. Only dense parameters and buffers are paged, unless "
            "they are in shared memory or another library has a view of them."
        )


def note_change(nbytes: int) -> None:
    global _changed_bytes
    _changed_bytes += nbytes


class NewWeights:
    """This notices weights that offloaded models get later, as by decompressing at first use."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._models = [weakref.ref(model) for model in models]
        self._looked_at = _changed_bytes
        self._at_first = sum(self._sizes().values())

    def measure(self) -> int:
        """Return their size, or 0 if too little has changed since the last look to need another."""
        if _changed_bytes - self._looked_at < MIB:
            return 0
        self._looked_at = _changed_bytes
        return sum(self._sizes().values()) - self._at_first

    def _sizes(self) -> dict[str, int]:
        models = (model for reference in self._models if (model := reference()) is not None)
        return {n: size for model in models for n, size in unpaged_sizes(model, _is_paged).items()}


def _is_paged(tensor: torch.Tensor) -> bool:
    return is_pageable(tensor) and offloaded(tensor) is not None


def _apply(undo: ExitStack) -> None:
    undo.enter_context(registry.register_module_parameter_registration_hook(_on_registration))
    undo.enter_context(registry.register_module_buffer_registration_hook(_on_registration))
    for kind in (torch.Tensor, nn.Parameter):
        replace(kind, "__deepcopy__", _with_warning, undo)


HOOKS = Patch(_apply)


@compat.untraced
def _on_registration(module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
    if torch.compiler.is_compiling() or not isinstance(tensor, torch.Tensor):
        return
    if not nn.parameter.is_lazy(tensor):
        note_change(tensor.numel() * tensor.element_size())


def _with_warning(original: Callable[..., Any]) -> Callable[..., Any]:
    def deepcopy(self: torch.Tensor, memo: dict[Any, Any]) -> Any:
        if _is_paged(self) and storage_key(self) not in memo.setdefault(_COUNTED, set()):
            keys = {storage_key(tensor) for tensor in (self, *_being_copied()) if _is_paged(tensor)}
            _note_copies(sum(WEIGHTS[key][0].nbytes for key in keys - memo[_COUNTED]))
            memo[_COUNTED] |= keys
        return original(self, memo)

    return deepcopy


def _note_copies(nbytes: int) -> None:
    """Warn once the copies add up, as small ones do when a model is copied layer by layer."""
    global _copied_bytes
    _copied_bytes += nbytes
    if _copied_bytes >= _LEAST_REPORTED:
        nbytes, _copied_bytes = _copied_bytes, 0
        warn(
            f"copy.deepcopy is putting {format_size(nbytes)} of offloaded weights into ordinary "
            "memory, outside the budget. To page a copy of a model with the model, call "
            "overspill.offload([model, its_copy], budget)."
        )


def _being_copied() -> Iterator[torch.Tensor]:
    """Yield the tensors in the modules, lists and dictionaries that `deepcopy` is in."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is copy.deepcopy.__code__:
            thing = frame.f_locals[frame.f_code.co_varnames[0]]
            if isinstance(thing, nn.Module):
                yield from (leaf for _, _, leaf in named_leaves(thing))
            elif isinstance(thing, dict | list | tuple):
                values = thing.values() if isinstance(thing, dict) else thing
                yield from (value for value in values if isinstance(value, torch.Tensor))
