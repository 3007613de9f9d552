"""This module finds the trained parameters. They may be added or unfrozen at any time."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from overspill.torch.compat.training import own_parameters
from overspill.torch.storage import is_plain


class _ParameterRef(NamedTuple):
    """A weak reference to the parameter itself would make `torch.utils.swap_tensors` fail."""

    module: weakref.ref[nn.Module]
    name: str
    hook: RemovableHandle

    def get(self) -> torch.Tensor | None:
        if (module := self.module()) is None or self.hook.hooks_dict_ref() is None:
            return None
        return own_parameters(module).get(self.name)


class TrainedParameters:
    def __init__(
        self, models: Sequence[nn.Module], device: torch.device, hook: Callable[..., None]
    ) -> None:
        """`hook` is called with each parameter whose gradient has been accumulated."""
        self.widest_layer = 0
        self._models, self._device, self._hook = list(map(weakref.ref, models)), device, hook
        self._refs: dict[int, _ParameterRef] = {}
        self.find_all()

    def __contains__(self, param: torch.Tensor) -> bool:
        return (ref := self._refs.get(id(param))) is not None and ref.get() is param

    def __iter__(self) -> Iterator[torch.Tensor]:
        for key, ref in list(self._refs.items()):
            if (param := ref.get()) is None or id(param) != key:
                self._refs.pop(key).hook.remove()
            elif param.requires_grad:
                yield param

    def find_all(self) -> None:
        for reference in self._models:
            if (model := reference()) is not None:
                self.find(model)

    def find(self, root: nn.Module) -> bool:
        """Hook the trained parameters under that module, and return whether any is new."""
        count = len(self._refs)
        for module in root.modules():
            if isinstance(module, nn.Linear):
                self.widest_layer = max(self.widest_layer, module.out_features)
            for name, param in own_parameters(module).items():
                if param is None or not param.requires_grad or param in self:
                    continue
                if is_plain(param) and param.is_leaf and param.device == self._device:
                    if moved := self._refs.get(id(param)):
                        moved.hook.remove()
                    hook = param.register_post_accumulate_grad_hook(self._hook)
                    self._refs[id(param)] = _ParameterRef(weakref.ref(module), name, hook)
        return len(self._refs) > count

    def forget(self) -> None:
        self._models.clear()
        while self._refs:
            self._refs.popitem()[1].hook.remove()
