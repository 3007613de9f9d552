"""This module takes a caller's state apart into a schema and items, and puts values together."""

import functools
import importlib
import random
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from overspill._base.errors import ArgumentError
from overspill._base.optional import require
from overspill.arrays.array import Array
from overspill.state.job import adapters, schema
from overspill.state.job.adapters import SpaceAdapter, StateAdapter
from overspill.state.job.items import ArrayItem, Items, NumpyItem, StateItem, decode_dtype
from overspill.state.job.schema import GRADIENT, PLAIN, RANDOM_KEY, ItemSpec, StatePart, walk_value


class StateCapture(NamedTuple):
    schema: schema.Schema
    items: Items  # They are in the schema's order.


class JobState:
    """This holds an adapter for each key of a state. It imports PyTorch only if that is needed."""

    def __init__(self, state: Any, *, with_random: bool = True) -> None:
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise ArgumentError(
                'A state is a dictionary with names for keys, such as {"model": model, "step": 0}.'
            )
        if RANDOM_KEY in state:
            raise ArgumentError(f"The key {RANDOM_KEY!r} is Overspill's own. Choose another.")
        self.adapters = {key: adapter_for(value, key) for key, value in state.items()}
        if with_random:
            self.adapters[RANDOM_KEY] = adapters.GlobalRngAdapter(self._random_gpu(), RANDOM_KEY)

    def capture(self, *, checks_spaces: bool = True) -> StateCapture:
        """Describe the state as it is now. Its items still refer to the job's own memory."""
        found, items = capture = StateCapture({}, {})
        for key, adapter in self.adapters.items():
            names = enumerate(adapter.part_names())
            parts = [capture_part(adapter, name, adapter.state(n), items) for n, name in names]
            found[key] = schema.StateEntry(adapter.kind, parts)
        plain = schema.specs_in({key: each for key, each in found.items() if each.kind == PLAIN})
        if len(tensors := [items[spec.name] for spec in plain if spec.library == "torch"]) > 1:
            torch_module("tensors").record_shared_storage(tensors)
        for adapter in self.adapters.values():
            if checks_spaces and isinstance(adapter, SpaceAdapter):
                adapter.require_no_loss(items.values())
        return capture

    def allocate(self, adapter: StateAdapter, spec: ItemSpec) -> StateItem:
        value = adapter.allocate(spec)
        if value is None and spec.library == "torch":
            device = self._restored_device("cuda" if spec.on_gpu else "cpu", adapter)
            value = torch_module("tensors").new_tensor(spec, device)
        elif value is None:
            value = np.empty(spec.shape, decode_dtype(spec))
        return _item_for(adapter, value, spec.name)

    def decode(self, adapter: StateAdapter, index: int, part: StatePart, items: Any) -> Any:
        """Return a part's values, with an entry of `items` in place of each item."""
        decoders: schema.Decoders = {
            "item": items.__getitem__,
            "dtype": lambda name: torch_module("tensors").dtype_named(name),
            "size": lambda lengths: torch_module("tensors").torch.Size(lengths),
            "device": lambda kind: self._restored_device(kind, adapter),
        }
        decoded = schema.decode_value(part.values, decoders)
        for path, each in walk_value(decoded, adapter.part_names()[index]) if part.metadata else ():
            if type(each) is OrderedDict and path in part.metadata:
                vars(each)["_metadata"] = OrderedDict(
                    (module, {"version": m} if type(m) is int else schema.decode_value(m, decoders))
                    for module, m in part.metadata[path].items()
                )
        return decoded

    @functools.cached_property
    def _model_device(self) -> Any:
        return torch_module("torch_adapters").model_device(self.adapters.values())

    def _restored_device(self, kind: str, adapter: StateAdapter) -> Any:
        """Return the model's device for what was on a GPU, and for what the model computes with."""
        device = self._model_device
        if device is not None and (kind == "cuda" or adapter.kind in ("model", "cache")):
            return device
        import torch

        has_gpu = kind == "cuda" and torch.cuda.is_available()
        return torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")

    def _random_gpu(self) -> Any:
        if (torch := sys.modules.get("torch")) is None or not torch.cuda.is_initialized():
            return None
        is_on_gpu = self._model_device is not None and self._model_device.type == "cuda"
        return self._model_device.index if is_on_gpu else torch.cuda.current_device()


@functools.cache
def torch_module(name: str) -> Any:
    """Import a module of this package that needs PyTorch."""
    require("torch")
    return importlib.import_module(f"overspill.state.job.{name}")


def adapter_for(value: Any, key: str) -> StateAdapter:
    known = "torch" in sys.modules and torch_module("torch_adapters").adapter_for(value, key)
    if isinstance(known, StateAdapter):
        return known
    if adapters.is_space(value):
        return SpaceAdapter(value, key)
    is_generator = isinstance(value, random.Random | np.random.Generator | np.random.RandomState)
    if is_generator and not isinstance(value, random.SystemRandom):  # That one has no state.
        return adapters.GeneratorAdapter(value, key)
    has_state_dict = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return adapters.ObjectAdapter(value, key) if has_state_dict else StateAdapter(value, key)


def is_array(value: object) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", Array)
    return isinstance(value, (tensor, np.ndarray, Array))


def capture_part(adapter: StateAdapter, part_name: str, state: Any, items: Items) -> StatePart:
    """Encode a part, and add its items to `items`. A tensor that it has twice is one item."""
    part = StatePart(None, [], {})
    seen: dict[object, StateItem] = {}

    def encode_other(value: Any, name: str) -> Any:
        if type(value) is OrderedDict and hasattr(value, "_metadata"):
            part.metadata[name] = _encode_metadata(value._metadata, name)
        if not is_array(value):
            return _encode_torch_value(value, name)
        item = _item_for(adapter, value, name)
        if (first := seen.setdefault(item.identity(), item)) is not item:
            part.aliases[name] = first.spec.name
        elif items.setdefault(name, item) is not item:
            raise ArgumentError(f"Two things would be named {name!r}. Rename one of them.")
        else:
            part.items.append(item.spec)
            is_leaf = adapter.kind == PLAIN and getattr(value, "is_leaf", False)
            if is_leaf and value.grad is not None:
                encode_other(value.grad, f"{name}.{GRADIENT}")
        return {"item": first.spec.name}

    part.values = schema.encode_value(state, part_name, encode_other)
    return part


def _item_for(adapter: StateAdapter, value: Any, name: str) -> StateItem:
    if isinstance(value, np.ndarray):
        return NumpyItem(value, name)
    if isinstance(value, Array):
        return ArrayItem(value, name)
    item = torch_module("tensors").TensorItem(value, name, adapter.axes(name, value))
    if adapter.kind in (PLAIN, "object"):
        item.record_attributes()
    return cast(StateItem, item)


def _encode_metadata(metadata: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Encode each module's metadata. Most modules have only a version, which then stands alone."""
    return {
        module: each["version"]
        if len(each) == 1 and type(each.get("version")) is int
        else schema.encode_value(dict(each), f"{name}._metadata", _encode_torch_value)
        for module, each in metadata.items()
    }


def _encode_torch_value(value: Any, name: str) -> Any:
    if (torch := sys.modules.get("torch")) is None:
        return None
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.Size):
        return {"size": list(value)}
    return {"device": value.type} if isinstance(value, torch.device) else None
