"""This module has the private parts of PyTorch and transformers that loading a state relies on.

If PyTorch no longer shows whether there are hooks, the answer is that there are. The state is then
loaded from copies, which takes more memory but is always right.
"""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from overspill._base.errors import UnsupportedError
from overspill.torch import compat

try:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
except ImportError:
    raise UnsupportedError("This PyTorch has moved TorchDispatchMode. Upgrade Overspill.") from None

CAST = getattr(getattr(torch.ops.aten, "_to_copy", None), "default", None)  # `Tensor.to` calls it.

_LOADER = "_load_from_state_dict"
_STOCK_MODULES = (nn.Module, nn.BatchNorm1d, nn.InstanceNorm1d)
_STOCK_LOADERS = {getattr(kind, _LOADER) for kind in _STOCK_MODULES if hasattr(kind, _LOADER)}
_LAYER_CLASS = "layer_class_to_replicate"
_CACHE_SETTINGS = ("layers", "offloading", "only_non_sliding", "prefetch_stream", _LAYER_CLASS)


def overrides_load(model: nn.Module) -> bool:
    return getattr(model.load_state_dict, "__func__", None) is not nn.Module.load_state_dict


def custom_loader_prefixes(model: nn.Module) -> tuple[str, ...]:
    """Return the key prefixes of the modules whose own code is handed part of a `state_dict`."""
    if overrides_load(model):
        return ("",)
    return tuple(
        name and f"{name}."
        for name, module in model.named_modules(remove_duplicate=False)
        if getattr(module, "_load_state_dict_pre_hooks", True)
        or getattr(getattr(module, _LOADER, None), "__func__", None) not in _STOCK_LOADERS
    )


def has_post_load_code(model: nn.Module) -> bool:
    """Return whether a module runs code of its own once its tensors are loaded."""
    return any(
        getattr(module, "_load_state_dict_post_hooks", True)
        or type(module).set_extra_state is not nn.Module.set_extra_state
        for module in model.modules()
    )


def has_pre_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", True))


def with_versions(state: Mapping[str, Any], like: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """Return a shallow copy of a `state_dict` with its module versions, or else those of `like`."""
    copy = OrderedDict(state)
    if (metadata := getattr(state, "_metadata", getattr(like, "_metadata", None))) is not None:
        vars(copy)["_metadata"] = metadata
    return copy


def written_tensors(op: Any, args: Any, kwargs: Mapping[str, Any]) -> Iterator[torch.Tensor]:
    for at, name in compat.written_arguments(op) if hasattr(op, "_schema") else ():
        argument = args[at] if at < len(args) else kwargs.get(name)
        yield from compat.find_tensors(torch.Tensor, argument)


def cache_layer_class(cache: Any) -> Any:
    """Return the class of the layers that a transformers cache adds as it grows, or None."""
    return getattr(cache, _LAYER_CLASS, None)


def cache_attributes(cache: Any) -> dict[str, Any]:
    """Return the attributes that a subclass has added, without its settings or what pages it."""
    return {
        name: each
        for name, each in vars(cache).items()
        if not (name in _CACHE_SETTINGS or callable(each) or hasattr(each, "get_text_config"))
        and not type(each).__module__.startswith("overspill.torch.")
    }


def layer_differences(layer: Any, saved: Mapping[str, Any]) -> Iterator[str]:
    """Yield the reasons why a cache's layer cannot take these saved attributes."""
    if getattr(layer, "is_initialized", None) is False:  # Its dtype and device outlast a reset.
        for name in sorted(vars(layer).keys() - saved.keys() - {"dtype", "device"}):
            yield f"has {name}, which its transformers lacked"
    for name in sorted(_constructor_arguments(layer.__class__) & vars(layer).keys() & saved.keys()):
        if isinstance(here := vars(layer)[name], int | float | str) and here != saved[name]:
            yield f"has {name}={here!r}, and had {saved[name]!r}"


@functools.cache
def _constructor_arguments(kind: type) -> set[str]:
    constructors = (vars(base).get("__init__") for base in kind.__mro__)
    return {name for each in constructors if each for name in inspect.signature(each).parameters}
