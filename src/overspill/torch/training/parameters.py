"""The parameters that are trained. Adapters may be added, and weights unfrozen, at any time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from overspill.torch import compat
from overspill.torch.storage import is_plain


class _Place(NamedTuple):
    """A weak reference to the parameter itself would make `torch.utils.swap_tensors` fail."""

    module: weakref.ref[nn.Module]
    name: str
    hook: RemovableHandle

    def parameter(self) -> torch.Tensor | None:
        module = self.module()
        if module is None or self.hook.hooks_dict_ref() is None:
            return None
        return compat.own_parameters(module).get(self.name)


class Parameters:
    def __init__(
        self,
        models: Sequence[nn.Module],
        device: torch.device,
        on_gradient: Callable[[torch.Tensor], None],
    ) -> None:
        self.widest_layer = 0
        self._models = [weakref.ref(model) for model in models]
        self._device = device
        self._on_gradient = on_gradient
        self._places: dict[int, _Place] = {}
        self.find_all()

    def __contains__(self, param: torch.Tensor) -> bool:
        place = self._places.get(id(param))
        return place is not None and place.parameter() is param

    def __iter__(self) -> Iterator[torch.Tensor]:
        for key, place in list(self._places.items()):
            if (param := place.parameter()) is None or id(param) != key:
                self._places.pop(key).hook.remove()
            elif param.requires_grad:
                yield param

    def find_all(self) -> None:
        for reference in self._models:
            if (model := reference()) is not None:
                self.find(model)

    def find(self, root: nn.Module) -> bool:
        """Return whether any is new."""
        is_new = False
        for module in root.modules():
            if isinstance(module, nn.Linear):
                self.widest_layer = max(self.widest_layer, module.out_features)
            for name, param in compat.own_parameters(module).items():
                if param is not None and param.requires_grad and param not in self:
                    is_new |= self._add(module, name, param)
        return is_new

    def forget(self) -> None:
        self._models.clear()
        while self._places:
            self._places.popitem()[1].hook.remove()

    def _add(self, module: nn.Module, name: str, param: torch.Tensor) -> bool:
        if not (is_plain(param) and param.is_leaf and param.device == self._device):
            return False
        if moved := self._places.get(id(param)):
            moved.hook.remove()
        hook = param.register_post_accumulate_grad_hook(self._on_gradient)
        self._places[id(param)] = _Place(weakref.ref(module), name, hook)
        return moved is None
