"""Models, optimizers and transformers' caches in a state."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import is_tensor, nn
from torch.nn.parameter import is_lazy

from overspill._base.errors import ArgumentError
from overspill.state.job import loading
from overspill.state.job.adapters import CLASS, MOST_PAGED_TWICE, Generator, Holder, Stateful
from overspill.state.job.items import Item
from overspill.state.job.schema import GRADIENT, TORCH, Spec
from overspill.state.job.tensors import TensorItem, new_tensor
from overspill.torch.storage import is_plain

_TOKENS_FIRST = (2, 0, 1, 3)
_SHAPES, _STRIDES, _DTYPES, _EXTRA = "(shapes)", "(strides)", "(dtypes)", "_extra_state"
_MOST_HELD_TWICE = 1 << 30
_CACHE_SETTINGS = "layers", "offloading", "only_non_sliding", "prefetch_stream"


class Model(Holder):
    """Its weights, and then any gradients."""

    kind = "model"
    held: nn.Module

    def __init__(self, held: nn.Module, key: str) -> None:
        super().__init__(held, key)
        self._kept_strides: dict[str, tuple[int, ...] | None] = {}
        self._cast_names: set[str] = set()

    @functools.cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.held.named_parameters())

    @functools.cached_property
    def _own_loaders(self) -> tuple[str, ...]:
        return loading.own_loaders(self.held)

    def count(self) -> int:
        return 2

    def name(self, part: int) -> str:
        return f"{self.key}.{GRADIENT}" if part else self.key

    def values(self, part: int) -> Any:
        if part:
            return {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        return _with_metadata(state := self.held.state_dict(), like=state)

    def targets(self, part: int) -> Any:
        values = self.values(part).items()
        return {name: each for name, each in values if not (_EXTRA in name or is_lazy(each))}

    def check(self, parts: Sequence[Any]) -> None:
        self._kept_strides = {n: s.strides for n, s in parts[0].items() if isinstance(s, Spec)}
        self.is_doubtful, ours = False, self.values(0)
        self._cast_names = {name for name, each in ours.items() if _casts(each, parts[0].get(name))}
        self.cast = {id(each) for name, each in self.parameters.items() if name in self._cast_names}
        if difference := next(_differences(ours, parts[0]), None):
            if not (self._own_loaders or loading.has_later_code(self.held)):
                raise self.refuse(difference)
            self.is_doubtful = True

    def is_fixed(self, part: int) -> bool:
        return not part

    def from_copies(self, part: int, names: Iterable[str]) -> set[str]:
        prefixes = ("",) if self.is_doubtful else self._own_loaders
        starts = tuple(f"{self.key}.{each}" if self.key else each for each in prefixes)
        start = self.name(part) and f"{self.name(part)}."
        return {
            name
            for name in names
            if name.removeprefix(start) in self._cast_names
            or (not part and name.startswith(starts) and _EXTRA not in name)
        }

    def in_files(self, copies: Sequence[Spec], own: Mapping[str, Item]) -> Sequence[Spec]:
        """All or none, so that a hook finds them on one device."""
        is_paged = bool(copies) and any(item.is_paged for item in own.values())
        most = MOST_PAGED_TWICE if is_paged else _MOST_HELD_TWICE
        return copies if sum(spec.nbytes for spec in copies) > most else ()

    def load(self, part: int, values: Any) -> None:
        if part:
            self._load_gradients(values)
            return
        ours = self.values(0)
        tensors = (each for each in ours.values() if is_tensor(each) and not is_lazy(each))
        is_inference = any(each.is_inference() for each in tensors)
        with torch.inference_mode() if is_inference else contextlib.nullcontext():
            before = self._copy_of(ours) if self.is_doubtful else None
            try:
                self._load_weights(_with_metadata(values, like=ours), ours)
            except Exception as error:
                if before is None:
                    raise
                with contextlib.suppress(Exception):
                    loading.load(self.held, before)
                if isinstance(error, ArgumentError):
                    raise
                raise self.refuse(" ".join(str(error).split()).rstrip(".")) from error

    def _load_weights(self, values: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
        """`load_state_dict` also objects to keys that the model's own `state_dict` adds or drops.

        Quantizers add some. Those are in order if the model now has what was kept.
        """
        missing, unexpected = loading.load(self.held, values, is_doubtful=self.is_doubtful)
        for name in (name for name in missing if name in ours):
            raise self.refuse(f"{name!r} is only in this one")
        now = self.values(0) if unexpected else {}
        for name in unexpected:
            if name not in now or name not in values:
                raise self.refuse(f"{name!r} is only in that one")
            if not _is_equal(now[name], values[name]):
                raise self.refuse(f"its load_state_dict does not take {name!r}")

    def _load_gradients(self, values: Mapping[str, Any]) -> None:
        parameters = dict(self.held.named_parameters())
        for name in sorted(values.keys() - parameters.keys()):
            raise self.refuse(f"it has no parameter {name!r} for the gradient that was kept")
        for name, parameter in parameters.items():
            if (gradient := values.get(name)) is not None:
                dtype = getattr(parameter, "grad_dtype", parameter.dtype) or gradient.dtype
                gradient = gradient.to(parameter.device, dtype)
                if self._kept_strides.get(name) != _strides(parameter):
                    gradient = _laid_out_like(parameter, gradient)
            parameter.grad = gradient

    def _copy_of(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        copy = _with_metadata(state, like=state)
        plain = {name: each for name, each in state.items() if is_tensor(each) and is_plain(each)}
        own = {name: TensorItem(each, name, ()) for name, each in plain.items() if each.numel()}
        large = self.in_files([item.spec for item in own.values()], own)
        copy.update({s.name: loading.mapped_tensor(s).copy_(plain.pop(s.name)) for s in large})
        copy.update({name: each.clone() for name, each in plain.items()})
        return copy


class Optimizer(Stateful):
    kind = "optimizer"
    adopts = True
    held: torch.optim.Optimizer
    _indices: Sequence[Any] = ()
    """The keys of its parameters in the state that was kept."""

    def values(self, part: int) -> Any:
        """The layouts are text, which is the quickest to encode."""
        own = {CLASS: type(self.held).__name__, _SHAPES: self._shapes()}
        own[_STRIDES] = [str(_strides(parameter)) for parameter in self._parameters()]
        own[_DTYPES] = [str(parameter.dtype) for parameter in self._parameters()]
        return {**self.held.state_dict(), **own}

    def check(self, parts: Sequence[Any]) -> None:
        if (kind := parts[0][CLASS]) != type(self.held).__name__:
            raise self.refuse(f"it is {type(self.held).__name__}, and was {kind}")
        ours, theirs = (
            [len(group["params"]) for group in groups]
            for groups in (self.held.param_groups, parts[0]["param_groups"])
        )
        if ours != theirs and loading.has_pre_hooks(self.held):
            self.is_doubtful, self.adopts = True, False
            return
        if ours != theirs:
            raise self.refuse(f"its groups have {ours} parameters, and had {theirs}")
        for index, here in enumerate(self._shapes()):
            if here and here != (there := parts[0][_SHAPES][index]):
                raise self.refuse(f"its parameter {index} has the shape {here}, and had {there}")
        self._indices = [index for group in parts[0]["param_groups"] for index in group["params"]]
        dtypes = zip(self._parameters(), parts[0].get(_DTYPES, ()), strict=False)
        self.cast = {id(parameter) for parameter, dtype in dtypes if str(parameter.dtype) != dtype}

    def from_copies(self, part: int, names: Iterable[str]) -> set[str]:
        starts = tuple(f"{self.key}.state.{index}." for index in self._cast_indices())
        return {name for name in names if self.is_doubtful or name.startswith(starts)}

    def in_files(self, copies: Sequence[Spec], own: Mapping[str, Item]) -> Sequence[Spec]:
        """A step count is not cast, and so would stay in its file."""
        if self.is_doubtful:
            return super().in_files(copies, own)
        is_large = sum(spec.nbytes for spec in copies) > MOST_PAGED_TWICE
        return [spec for spec in copies if is_large and spec.shape]

    def make(self, spec: Spec) -> Any:
        """Loading pages one at a time, and till then it takes no memory."""
        return new_tensor(spec, "cpu") if spec.library == TORCH else None

    def adopt(self, part: int, values: Any) -> Any:
        """A bare optimizer does the paging, so that this one's hooks never see unfilled tensors."""
        bare = _Bare([{"params": group["params"]} for group in self.held.param_groups], {})
        cast = self._cast_indices()
        tensors = {
            index: {name: each for name, each in state.items() if is_tensor(each)}
            for index, state in values["state"].items()
            if isinstance(state, dict) and index not in cast
        }
        groups = [
            {key: group[key] for key in group.keys() & {"params", "capturable", "fused"}}
            for group in values["param_groups"]
        ]
        bare.load_state_dict({"state": tensors, "param_groups": groups})
        return bare.state_dict()

    def load(self, part: int, values: Any) -> None:
        """PyTorch casts state to its parameter's dtype, which is undone if that is as it was. If a
        parameter's strides are not what they were, its state follows them."""
        ours, cast = (CLASS, _SHAPES, _STRIDES, _DTYPES), self._cast_indices()
        try:
            with loading.InPlace(()) if cast else contextlib.nullcontext():  # it drops files' pages
                self.held.load_state_dict({k: each for k, each in values.items() if k not in ours})
        except ValueError as error:
            if self.is_doubtful:
                raise self.refuse(str(error)) from error
            raise
        if self.is_doubtful:  # a hook has said which state is whose
            return
        strides = itertools.chain(values.get(_STRIDES, ()), itertools.repeat(None))
        for parameter, index, before in zip(
            self._parameters(), self._indices, strides, strict=False
        ):
            state = self.held.state.get(parameter, {})
            for name, kept in values["state"].get(index, {}).items():
                if is_tensor(kept) and is_tensor(loaded := state.get(name)):
                    is_undone = index not in cast and loaded.dtype != kept.dtype
                    if is_undone and _is_equal(loaded, kept.to(loaded.dtype)):
                        loaded = kept.to(loaded.device)
                    is_as_it_was = before == str(_strides(parameter))
                    state[name] = loaded if is_as_it_was else _laid_out_like(parameter, loaded)

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.held.param_groups for parameter in group["params"]]

    def _cast_indices(self) -> set[Any]:
        pairs = zip(self._indices, self._parameters(), strict=False)
        return {index for index, parameter in pairs if id(parameter) in self.cast}

    def _shapes(self) -> list[str]:
        return ["" if is_lazy(each) else str([*each.shape]) for each in self._parameters()]


class _Bare(torch.optim.Optimizer):
    """PyTorch patches the class of an optimizer, so this is not the base class itself."""


class Cache(Holder):
    """Its layers' classes with any attributes that a subclass adds, and then each layer.

    Tokens go first, so that growing only appends.
    """

    kind = "cache"
    adopts = True

    def count(self) -> int:
        return 1 + len(self.held.layers)

    def name(self, part: int) -> str:
        return f"{self.key}.layers.{part - 1}" if part else self.key

    def values(self, part: int) -> Any:
        if part:
            return dict(vars(self.held.layers[part - 1]))
        return [*self._classes(), *filter(None, [self._attributes()])]

    def axes(self, name: str, tensor: Any) -> tuple[int, ...]:
        return _TOKENS_FIRST if name.endswith((".keys", ".values")) and tensor.dim() == 4 else ()

    def check(self, parts: Sequence[Any]) -> None:
        ours, theirs = self._classes(), parts[0][: len(parts) - 1]
        if kind := self.held.layer_class_to_replicate:
            ours += [kind.__name__] * (len(theirs) - len(ours))
        if ours != theirs:
            raise self.refuse(f"it has {_layers(ours)}, and had {_layers(theirs)}")
        settings = {each: _settings(each) for each in set(map(type, self.held.layers))}
        for index, (layer, kept) in enumerate(zip(self.held.layers, parts[1:], strict=False)):
            is_new = getattr(layer, "is_initialized", None) is False
            for name in sorted(vars(layer).keys() - kept.keys()) if is_new else ():
                if name not in ("dtype", "device"):  # these outlast a reset
                    raise self.refuse(f"layer {index} has {name}, which its transformers lacked")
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
        elif values and isinstance(values[-1], dict):
            vars(self.held).update(values[-1])

    def _classes(self) -> list[str]:
        return [type(layer).__name__ for layer in self.held.layers]

    def _attributes(self) -> dict[str, Any]:
        """Without what it is made with, and what pages it."""
        return {
            name: each
            for name, each in vars(self.held).items()
            if name not in (*_CACHE_SETTINGS, "layer_class_to_replicate")
            and not (callable(each) or hasattr(each, "get_text_config"))
            and not type(each).__module__.startswith("overspill.torch.")
        }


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


def _with_metadata(state: Mapping[str, Any], like: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """If no versions of modules were kept, they are taken to be what they are now."""
    copy = OrderedDict(state)
    if (metadata := getattr(state, "_metadata", getattr(like, "_metadata", None))) is not None:
        vars(copy)["_metadata"] = metadata
    return copy


def _differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[str]:
    for name in sorted(ours.keys() ^ theirs.keys()):
        yield f"{name!r} is only in {'this' if name in ours else 'that'} one"
    for name, each in ours.items():
        if _EXTRA in name or not isinstance(spec := theirs.get(name), Spec):
            continue
        if (here := _describe(each)) != spec.describe() and not _casts(each, spec):
            yield f"{name!r} is {here}, and was {spec.describe()}"


def _casts(ours: Any, theirs: Any) -> bool:
    """Whether a tensor differs from the one that was kept only in its dtype."""
    if not (is_tensor(ours) and isinstance(theirs, Spec)) or is_lazy(ours):
        return False
    is_alike = theirs.library == TORCH and ours.shape == theirs.shape
    return is_alike and _describe(ours) != theirs.describe()


def _describe(tensor: Any) -> str:
    if is_lazy(tensor) or not hasattr(tensor, "shape"):
        return type(tensor).__name__
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"


def _is_equal(ours: Any, theirs: Any) -> bool:
    if loading.is_same(ours, theirs):
        return True
    if not (isinstance(ours, str | bytes) or isinstance(theirs, str | bytes)):
        with contextlib.suppress(AssertionError, TypeError):
            options = {"equal_nan": True, "check_device": False}
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, **options)  # type: ignore[arg-type]
            return True
    return not (is_tensor(ours) or is_tensor(theirs)) and repr(ours) == repr(theirs)


def _strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return () if is_lazy(tensor) else tuple([step * tensor.itemsize for step in tensor.stride()])


def _laid_out_like(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.shape != parameter.shape or tensor.stride() == parameter.stride():
        return tensor
    if parameter.is_contiguous() and tensor.is_contiguous():
        return tensor
    return torch.empty_like(parameter, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
