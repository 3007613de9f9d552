"""A state as a caller gives it, taken apart into an outline and items."""

from __future__ import annotations

import functools
import importlib
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from overspill._base.errors import ArgumentError
from overspill._base.optional import require
from overspill.arrays.array import Array
from overspill.state.job import adapters, values
from overspill.state.job.adapters import Holder, Random, Stateful
from overspill.state.job.items import ArrayItem, HostItem, Item, dtype_in
from overspill.state.job.schema import (
    GRADIENT,
    PLAIN,
    RANDOM_KEY,
    TORCH,
    Entry,
    Outline,
    Part,
    Spec,
)


class Capture(NamedTuple):
    outline: Outline
    items: dict[str, Item]
    """In the outline's order."""


class Job:
    """PyTorch is imported only if the state has need of it."""

    def __init__(self, state: Any, *, with_random: bool = True) -> None:
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise ArgumentError(
                'A state is a dictionary with names for keys, such as {"model": model, "step": 0}.'
            )
        if RANDOM_KEY in state:
            raise ArgumentError(f"The key {RANDOM_KEY!r} is Overspill's own. Choose another.")
        self.holders = {key: self._holder(value, key) for key, value in state.items()}
        if with_random:
            self.holders[RANDOM_KEY] = Random(self._random_gpu(), RANDOM_KEY)

    def capture(self) -> Capture:
        outline, items = capture = Capture({}, {})
        for key, holder in self.holders.items():
            count = range(holder.count())
            parts = [self._capture_part(holder, n, holder.values(n), items) for n in count]
            outline[key] = Entry(holder.kind, parts)
        plain = [entry.parts[0].specs for entry in outline.values() if entry.kind == PLAIN]
        tensors = [items[spec.name] for specs in plain for spec in specs if spec.library == TORCH]
        if len(tensors) > 1 and (shared := module("layouts").shared(tensors)):
            for specs in plain:
                specs[:] = [shared.get(spec.name, spec) for spec in specs]
        return capture

    def require_kept(self, holder: Holder, part: Part) -> None:
        """Raise if a plain value that is given has something that `part` would leave unfilled."""
        items: dict[str, Item] = {}
        try:
            self._capture_part(holder, 0, holder.held, items)
        except ArgumentError as error:
            if not self._has_place_to_fill(holder.held, set()):
                return
            raise ArgumentError(
                f"Cannot fill in {holder.key!r}. Leave it out, and load it from the state that is "
                f"returned. It has something that cannot have been kept. {error}"
            ) from None
        kept = set(values.names_in(self.decode(holder, 0, part, str), holder.key)) if items else ()
        for name, item in items.items():
            if name not in kept and not _may_be_dropped(name, item):
                raise ArgumentError(
                    f"No {name!r} was kept, so it would not be filled in. Give only what was kept, "
                    f"or leave {holder.key!r} out and take it from the state that is returned."
                )

    def _has_place_to_fill(self, value: Any, seen: set[int]) -> bool:
        """Whether it is or holds a tensor, an array, a model or the like."""
        tensor = getattr(sys.modules.get("torch"), "Tensor", Array)
        if isinstance(value, (tensor, np.ndarray, Array)) or self._holder(value, "").kind != PLAIN:
            return True
        seen.add(id(value))
        if not isinstance(value, list | tuple | set | frozenset | deque):
            value = (
                value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            ).values()
        return any(id(each) not in seen and self._has_place_to_fill(each, seen) for each in value)

    def require_complete(self, capture: Capture) -> None:
        """Raise if the state has data that the capture lacks."""
        for holder in self.holders.values():
            holder.require_complete(capture.items.values())

    def _capture_part(self, holder: Holder, part: int, held: Any, items: dict[str, Item]) -> Part:
        """It adds to `items`. A tensor that the part has twice is one item."""
        found: dict[object, Item] = {}
        aliases: dict[str, str] = {}
        metadata: dict[str, Any] = {}

        def foreign(value: Any, name: str) -> Any:
            if type(value) is OrderedDict:
                if hasattr(value, "_metadata"):
                    metadata[name] = _encoded_metadata(value._metadata, name)
                return None
            if (item := self.item(holder, value, name)) is None:
                return _torch_atom(value)
            if (first := found.setdefault(item.identity(), item)) is item:
                if name in items:
                    raise ArgumentError(f"Two things would be named {name!r}. Rename one of them.")
                items[name] = item
                is_leaf = holder.kind == PLAIN and getattr(value, "is_leaf", False)
                if is_leaf and value.grad is not None:
                    foreign(value.grad, f"{name}.{GRADIENT}")
            else:
                aliases[name] = first.spec.name
            return {"item": first.spec.name}

        encoded = values.encode(held, holder.name(part), foreign)
        is_in_full = holder.kind in (PLAIN, Stateful.kind)
        specs = [item.in_full() if is_in_full else item.spec for item in found.values()]
        return Part(encoded, specs, aliases, metadata)

    def items_in(
        self, holder: Holder, part: int, held: Any
    ) -> tuple[dict[str, Item], dict[str, str]]:
        """Those among the part's values that might be filled in, and their aliases."""
        items: dict[str, Item] = {}
        try:
            return items, self._capture_part(holder, part, held, items).aliases
        except ArgumentError:
            if holder.is_fixed(part):  # others are only replaced
                raise
            return items, {}

    def item(self, holder: Holder, value: Any, name: str) -> Item | None:
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            item: Item = module("tensors").TensorItem(value, name, holder.axes(name, value))
            return item
        if isinstance(value, np.ndarray):
            return HostItem(value, name)
        return ArrayItem(value, name) if isinstance(value, Array) else None

    def make(self, holder: Holder, spec: Spec) -> Item:
        if (value := holder.make(spec)) is None:
            if spec.library == TORCH:
                device = self._device_for("cuda" if spec.on_gpu else "cpu", holder)
                value = module("tensors").new_tensor(spec, device)
            else:
                value = np.empty(spec.shape, dtype_in(spec))
        item = self.item(holder, value, spec.name)
        assert item is not None
        return item

    def decode(self, holder: Holder, index: int, part: Part, item: Callable[[str], Any]) -> Any:
        foreign: dict[str, Callable[[Any], Any]] = {
            "item": item,
            "dtype": lambda name: module("tensors").dtype_named(name),
            "size": lambda lengths: module("tensors").size_of(lengths),
            "device": lambda kind: self._device_for(kind, holder),
        }
        decoded = values.decode(part.values, foreign)
        for name, each in (
            values.state_dicts_in(decoded, holder.name(index)) if part.metadata else ()
        ):
            if name in part.metadata:
                vars(each)["_metadata"] = OrderedDict(
                    (path, {"version": kept} if type(kept) is int else values.decode(kept, foreign))
                    for path, kept in part.metadata[name].items()
                )
        return decoded

    @functools.cached_property
    def _device(self) -> Any:
        if "torch" not in sys.modules:
            return None
        return module("torch_adapters").device_of(self.holders.values())

    def _device_for(self, kind: str, holder: Holder) -> Any:
        """What was on a GPU, and what the model computes with, goes to where the model is now."""
        require("torch")
        import torch

        follows = kind == "cuda" or holder.kind in ("model", "cache")
        if follows and self._device is not None:
            return self._device
        has_gpu = kind == "cuda" and torch.cuda.is_available()
        return torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")

    def _random_gpu(self) -> Any:
        if (torch := sys.modules.get("torch")) is None or not torch.cuda.is_initialized():
            return None
        is_on_gpu = self._device is not None and self._device.type == "cuda"
        return self._device.index if is_on_gpu else torch.cuda.current_device()

    @staticmethod
    def _holder(value: Any, key: str) -> Holder:
        known = "torch" in sys.modules and module("torch_adapters").holder_of(value, key)
        return known or adapters.holder_of(value, key)


@functools.cache
def module(name: str) -> Any:
    """One of this package's that needs PyTorch."""
    require("torch")
    return importlib.import_module(f"overspill.state.job.{name}")


def _may_be_dropped(name: str, item: Item) -> bool:
    """A gradient may, and so may a number in a series, such as a loss that is still a tensor."""
    is_trained = getattr(item.value, "requires_grad", False) and item.value.is_leaf
    key = name.rpartition(".")[2]
    return key == GRADIENT or (key.isdigit() and not item.spec.shape and not is_trained)


def _encoded_metadata(metadata: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Most modules have only a version, which then stands alone."""
    return {
        path: each["version"]
        if len(each) == 1 and type(each.get("version")) is int
        else values.encode(dict(each), f"{name}._metadata", lambda value, _: _torch_atom(value))
        for path, each in metadata.items()
    }


def _torch_atom(value: Any) -> Any:
    if (torch := sys.modules.get("torch")) is None:
        return None
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.Size):
        return {"size": list(value)}
    return {"device": value.type} if isinstance(value, torch.device) else None
