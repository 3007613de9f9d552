"""Warning of weights that are in ordinary memory, from the start or since `offload`."""

from __future__ import annotations

import copy
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as registry

from overspill._errors import warn
from overspill._sizes import MIB, format_size
from overspill.torch import internals
from overspill.torch.patches import Patch, replace
from overspill.torch.sources import is_pageable, named_leaves, unpaged_sizes
from overspill.torch.storage import storage_key
from overspill.torch.weights import WEIGHTS

_LEAST_REPORTED = 2 * MIB
_WAS_MET = object()  # a key in deepcopy's memo

_changed_bytes = 0
"""The size of all the parameters and buffers that were registered, or paged and then freed."""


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
    """Notices weights that offloaded models get later, as when one decompresses at first use."""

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
    return is_pageable(tensor) and storage_key(tensor) in WEIGHTS


def _apply(undo: ExitStack) -> None:
    undo.enter_context(registry.register_module_parameter_registration_hook(_on_registration))
    undo.enter_context(registry.register_module_buffer_registration_hook(_on_registration))
    for kind in (torch.Tensor, nn.Parameter):
        replace(kind, "__deepcopy__", _with_warning, undo)


HOOKS = Patch(_apply)


@internals.untraced
def _on_registration(module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
    is_tensor = not torch.compiler.is_compiling() and isinstance(tensor, torch.Tensor)
    if is_tensor and tensor is not None and not nn.parameter.is_lazy(tensor):
        note_change(tensor.numel() * tensor.element_size())


def _with_warning(original: Callable[..., Any]) -> Callable[..., Any]:
    def deepcopy(self: torch.Tensor, memo: dict[Any, Any]) -> Any:
        if _WAS_MET not in memo and _is_paged(self):
            memo[_WAS_MET] = True
            if (nbytes := _paged_bytes(_things_being_copied()) or self.nbytes) >= _LEAST_REPORTED:
                warn(
                    f"copy.deepcopy is putting {format_size(nbytes)} of offloaded weights into "
                    "ordinary memory, outside the budget. To page a copy of a model with the "
                    "model, call overspill.offload([model, its_copy], budget)."
                )
        return original(self, memo)

    return deepcopy


def _things_being_copied() -> list[Any]:
    things: list[Any] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is copy.deepcopy.__code__:
            things.append(frame.f_locals[frame.f_code.co_varnames[0]])
        frame = frame.f_back
    return things


def _paged_bytes(things: Sequence[Any]) -> int:
    """Count the weights in those that are modules, tensors or containers of them."""
    tensors: list[torch.Tensor] = []

    def add(found: torch.Tensor | nn.Module) -> None:
        is_tensor = isinstance(found, torch.Tensor)
        tensors.extend([found] if is_tensor else (leaf for *_, leaf in named_leaves(found)))  # type: ignore[arg-type,list-item]

    internals.map_tensors((torch.Tensor, nn.Module), add, things)
    return sum(WEIGHTS[key].nbytes for key in set(map(storage_key, filter(_is_paged, tensors))))
