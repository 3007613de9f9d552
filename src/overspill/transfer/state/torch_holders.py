"""Models, optimizers and transformers' caches in a state."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from overspill._errors import ArgumentError
from overspill.torch.shelf.tensor import Shelved
from overspill.transfer.state.holders import CLASS, Generator, Holder, Stateful
from overspill.transfer.state.outline import Spec
from overspill.transfer.state.tensors import new_tensor

_TOKENS_FIRST = (2, 0, 1, 3)
_SHAPES = "(shapes)"


class Model(Holder):
    """Its weights, and then any gradients."""

    kind = "model"
    held: nn.Module

    @functools.cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.held.named_parameters())

    def count(self) -> int:
        return 2

    def name(self, part: int) -> str:
        return f"{self.key}.(grad)" if part else self.key

    def values(self, part: int) -> Any:
        if not part:
            return dict(self.held.state_dict())
        return {name: p.grad for name, p in self.parameters.items() if p.grad is not None}

    def check(self, parts: Sequence[Any]) -> None:
        ours, theirs = self.values(0), parts[0]
        for name in sorted(ours.keys() ^ theirs.keys()):
            raise self.refuse(f"{name!r} is only in {'this' if name in ours else 'that'} one")
        for name, tensor in ours.items():
            if isinstance(spec := theirs[name], Spec) and not name.endswith("_extra_state"):
                here = f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"
                if here != spec.describe():
                    raise self.refuse(f"{name!r} is {here}, and was {spec.describe()}")

    def is_fixed(self, part: int) -> bool:
        return not part

    def load(self, part: int, values: Any) -> None:
        if part:
            for name, parameter in self.held.named_parameters():
                parameter.grad = _laid_out_like(parameter, values.get(name))
            return
        # What was written in place needs no loading, and a weight on disk would refuse it.
        ours = self.held.state_dict()
        if rest := {name: each for name, each in values.items() if not _is_same(each, ours[name])}:
            self.held.load_state_dict(rest, strict=False)


class Optimizer(Stateful):
    kind = "optimizer"
    adopts = True
    held: torch.optim.Optimizer

    def values(self, part: int) -> Any:
        return {**self.held.state_dict(), CLASS: type(self.held).__name__, _SHAPES: self._shapes()}

    def check(self, parts: Sequence[Any]) -> None:
        if (kind := parts[0][CLASS]) != type(self.held).__name__:
            raise self.refuse(f"it is {type(self.held).__name__}, and was {kind}")
        ours, theirs = (
            [len(group["params"]) for group in groups]
            for groups in (self.held.param_groups, parts[0]["param_groups"])
        )
        if ours != theirs:
            raise self.refuse(f"its groups have {ours} parameters, and had {theirs}")
        for index, here in enumerate(self._shapes()):
            if here != (there := parts[0][_SHAPES][index]):
                raise self.refuse(f"its parameter {index} has the shape {here}, and had {there}")

    def make(self, spec: Spec) -> Any:
        """Loading pages one at a time, and till then it takes no memory."""
        return new_tensor(spec, "cpu")

    def load(self, part: int, values: Any) -> None:
        """PyTorch casts state to its parameter's dtype, and leaves its strides. Both are undone."""
        self.held.load_state_dict(
            {k: each for k, each in values.items() if k not in (CLASS, _SHAPES)}
        )
        groups = zip(self.held.param_groups, values["param_groups"], strict=True)
        for ours, theirs in groups:
            for parameter, index in zip(ours["params"], theirs["params"], strict=True):
                state = self.held.state.get(parameter, {})
                for name, kept in values["state"].get(index, {}).items():
                    if torch.is_tensor(kept) and torch.is_tensor(loaded := state.get(name)):
                        loaded = loaded if loaded.dtype == kept.dtype else kept.to(loaded.device)
                        state[name] = _laid_out_like(parameter, loaded)

    def _shapes(self) -> list[str]:
        """As text, which is the quickest to encode."""
        return [str([*p.shape]) for group in self.held.param_groups for p in group["params"]]


class Cache(Holder):
    """Its layers' classes, and then each layer. Tokens go first, so that growing only appends."""

    kind = "cache"
    adopts = True

    def count(self) -> int:
        return 1 + len(self.held.layers)

    def name(self, part: int) -> str:
        return f"{self.key}.layers.{part - 1}" if part else self.key

    def values(self, part: int) -> Any:
        if part:
            return dict(vars(self.held.layers[part - 1]))
        return [type(layer).__name__ for layer in self.held.layers]

    def axes(self, name: str, tensor: Any) -> tuple[int, ...]:
        return _TOKENS_FIRST if name.endswith((".keys", ".values")) and tensor.dim() == 4 else ()

    def check(self, parts: Sequence[Any]) -> None:
        ours, theirs = self.values(0), parts[0]
        if kind := self.held.layer_class_to_replicate:
            ours += [kind.__name__] * (len(theirs) - len(ours))
        if ours != theirs:
            raise self.refuse(f"it has {_layers(ours)}, and had {_layers(theirs)}")
        settings = {each: _settings(each) for each in set(map(type, self.held.layers))}
        for index, (layer, kept) in enumerate(zip(self.held.layers, parts[1:], strict=False)):
            for name in sorted(settings[type(layer)] & vars(layer).keys() & kept.keys()):
                here, there = vars(layer)[name], kept[name]
                if isinstance(here, int | float | str) and here != there:
                    raise self.refuse(f"layer {index} has {name}={here!r}, and had {there!r}")

    def extend(self, count: int) -> None:
        while self.count() < count:
            self.held.layers.append(self.held.layer_class_to_replicate())

    def load(self, part: int, values: Any) -> None:
        if part:
            vars(self.held.layers[part - 1]).update(values)
            if paging := getattr(self.held, "_paging", None):
                with paging.source.annex.lock:
                    paging.take(part - 1)


def holder_of(value: Any, key: str) -> Holder | None:
    caches = sys.modules.get("transformers.cache_utils")
    if caches and isinstance(value, caches.EncoderDecoderCache):
        raise ArgumentError(
            f"Give the parts of {key!r} keys of their own: self_attention_cache, "
            "cross_attention_cache and is_updated."
        )
    kinds: Mapping[Any, type[Holder]] = {
        nn.Module: Model,
        torch.optim.Optimizer: Optimizer,
        torch.Generator: Generator,
        caches.Cache if caches else (): Cache,
    }
    return next((kinds[kind](value, key) for kind in kinds if isinstance(value, kind)), None)


def device_of(holders: Iterable[Holder]) -> torch.device | None:
    """Where the job computes, if the state shows that."""
    for holder in holders:
        if isinstance(holder, Model):
            devices = {parameter.device for parameter in holder.parameters.values()}
            if devices:
                return max(
                    devices, key=lambda device: (device.type == "cuda", -(device.index or 0))
                )
    return None


def _settings(kind: type) -> set[str]:
    """What a layer is made with, as against what it comes to hold."""
    makers = (vars(base).get("__init__") for base in kind.__mro__)
    return {name for each in makers if each for name in inspect.signature(each).parameters}


def _layers(classes: list[str]) -> str:
    return f"{len(classes)} layers ({', '.join(sorted(set(map(str, classes))))})"


def _is_same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Shelved) and isinstance(theirs, Shelved):
        return ours.contents is theirs.contents
    if not (torch.is_tensor(ours) and torch.is_tensor(theirs)):
        return False
    return bool(ours.device == theirs.device and ours.is_set_to(theirs))


def _laid_out_like(parameter: torch.Tensor, tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None or tensor.shape != parameter.shape or parameter.is_contiguous():
        return tensor
    if tensor.stride() == parameter.stride():
        return tensor
    return torch.empty_like(parameter, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
