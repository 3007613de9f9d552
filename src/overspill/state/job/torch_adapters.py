"""This module has the state adapters of PyTorch's models and optimizers, and of KV caches."""

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import is_tensor, nn
from torch.nn.parameter import is_lazy

from overspill._base.errors import ArgumentError
from overspill.state.job import tensors
from overspill.state.job.adapters import CLASS, MAX_PAGED_COPY_BYTES, GeneratorAdapter, StateAdapter
from overspill.state.job.items import Items
from overspill.state.job.schema import GRADIENT, ItemSpec
from overspill.state.job.tensors import TensorItem, byte_strides, dtype_name
from overspill.torch.compat import state_dicts
from overspill.torch.storage import is_plain

_TOKENS_FIRST = (2, 0, 1, 3)
_SHAPES, _STRIDES, _DTYPES, _EXTRA = "(shapes)", "(strides)", "(dtypes)", "_extra_state"
_MAX_COPY_BYTES = 1 << 30  # Beyond this, copies even of unpaged weights go to temporary files.


class ModelAdapter(StateAdapter):
    """This adapts a module. Part 0 is its `state_dict`, and part 1 has any gradients."""

    kind = "model"
    loads_in_place = True
    _saved: Mapping[str, Any]  # This is the saved `state_dict`, with specs for its tensors.
    _cast_names: set[str]

    @functools.cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.value.named_parameters())

    @functools.cached_property
    def _custom_loaders(self) -> tuple[str, ...]:
        return state_dicts.custom_loader_prefixes(self.value)

    def part_names(self) -> list[str]:
        return [self.key, f"{self.key}.{GRADIENT}"]

    def state(self, part: int) -> Any:
        if part:
            return {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        return state_dicts.with_versions(state := self.value.state_dict(), like=state)

    def targets(self, part: int) -> Any:
        state = self.state(part)
        return {name: each for name, each in state.items() if not (_EXTRA in name or is_lazy(each))}

    def check(self, parts: Sequence[Any]) -> None:
        ours, self._saved = self.state(0), parts[0]
        self._cast_names = {name for name in ours if _needs_cast(ours[name], parts[0].get(name))}
        self.cast = {id(each) for name, each in self.parameters.items() if name in self._cast_names}
        difference = next(_differences(ours, parts[0]), "")
        if difference and not (self._custom_loaders or state_dicts.has_post_load_code(self.value)):
            raise self.mismatch(difference)
        self.may_reject = bool(difference)

    def needs_copies(self, part: int, names: Iterable[str]) -> set[str]:
        prefix = f"{start}." if (start := self.part_names()[part]) else ""
        loaders = [""] if self.may_reject else self._custom_loaders
        custom = tuple(prefix + each for each in loaders)
        return {
            name
            for name in names
            if name.removeprefix(prefix) in self._cast_names
            or (not part and name.startswith(custom) and _EXTRA not in name)
        }

    def file_backed(self, copies: list[ItemSpec], own: Items) -> list[ItemSpec]:
        """Return all of the copies or none, so that a hook finds them on one device."""
        is_paged = bool(copies) and any(item.is_paged() for item in own.values())
        limit = MAX_PAGED_COPY_BYTES if is_paged else _MAX_COPY_BYTES
        return copies if sum(spec.nbytes for spec in copies) > limit else []

    def load(self, part: int, state: Any) -> None:
        """Load the part. If the model's own code rejects the weights, put the old ones back."""
        if part:
            self._load_gradients(state)
            return
        ours = self.state(0)
        weights = (each for each in ours.values() if is_tensor(each) and not is_lazy(each))
        is_inference = any(each.is_inference() for each in weights)
        with torch.inference_mode() if is_inference else contextlib.nullcontext():
            backup = self._copy_of(ours) if self.may_reject else None
            try:
                self._load_weights(state_dicts.with_versions(state, like=ours), ours)
            except Exception as error:
                if backup is None:
                    raise
                with contextlib.suppress(Exception):
                    self._load_state_dict(backup)
                if isinstance(error, ArgumentError):
                    raise
                raise self.mismatch(" ".join(str(error).split()).rstrip(".")) from error

    def _load_state_dict(self, state: Mapping[str, Any], *, differs: bool = False) -> Any:
        """Load leniently. An override judges differences itself, as it may not report them."""
        load = self.value.load_state_dict
        must_judge = differs and state_dicts.overrides_load(self.value)
        is_lenient = not must_judge and "strict" in inspect.signature(load).parameters
        return load(state, strict=False) if is_lenient else load(state)

    def _load_weights(self, state: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
        """Load a `state_dict`, and judge the keys that `load_state_dict` did not match.

        Those include keys that the model's own `state_dict` adds or drops, as quantizers do. They
        are in order if the model now has what was saved.
        """
        result = self._load_state_dict(state, differs=self.may_reject)
        for name in (name for name in getattr(result, "missing_keys", ()) if name in ours):
            raise self.mismatch(f"{name!r} is only in this one")
        now = self.state(0) if (unexpected := getattr(result, "unexpected_keys", ())) else {}
        for name in unexpected:
            if name not in now or name not in state:
                raise self.mismatch(f"{name!r} is only in that one")
            if not _is_equal(now[name], state[name]):
                raise self.mismatch(f"its load_state_dict does not take {name!r}")

    def _load_gradients(self, gradients: Mapping[str, Any]) -> None:
        parameters = dict(self.value.named_parameters())  # Loading may have replaced some.
        for name in sorted(gradients.keys() - parameters.keys()):
            raise self.mismatch(f"it has no parameter {name!r} for the gradient that was saved")
        for name, parameter in parameters.items():
            if (gradient := gradients.get(name)) is not None:
                dtype = getattr(parameter, "grad_dtype", parameter.dtype) or gradient.dtype
                gradient = gradient.to(parameter.device, dtype)
                if getattr(self._saved.get(name), "strides", None) != _strides(parameter):
                    gradient = _with_strides_of(parameter, gradient)
            parameter.grad = gradient

    def _copy_of(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        plain = {name: each for name, each in state.items() if is_plain(each)}
        own: Items = {name: TensorItem(each, name) for name, each in plain.items() if each.numel()}
        copy = state_dicts.with_versions(state, like=state)
        for spec in self.file_backed([item.spec for item in own.values()], own):
            copy[spec.name] = tensors.file_backed_tensor(spec).copy_(plain.pop(spec.name))
        copy.update({name: each.clone() for name, each in plain.items()})
        return copy


class OptimizerAdapter(StateAdapter):
    kind = "optimizer"
    keeps_tensors = True
    _indices: Sequence[Any] = ()  # These are the keys of its parameters in the saved state.

    def state(self, part: int) -> Any:
        """Return its `state_dict` with its parameters' layouts as text, which encodes fastest."""
        own = {CLASS: type(self.value).__name__, _SHAPES: self._shapes()}
        own[_STRIDES] = [str(_strides(parameter)) for parameter in self._parameters()]
        own[_DTYPES] = [str(parameter.dtype) for parameter in self._parameters()]
        return {**self.value.state_dict(), **own}

    def check(self, parts: Sequence[Any]) -> None:
        saved = parts[0]
        if saved[CLASS] != type(self.value).__name__:
            raise self.mismatch(f"it is {type(self.value).__name__}, and was {saved[CLASS]}")
        ours = [len(group["params"]) for group in self.value.param_groups]
        if ours != (theirs := [len(group["params"]) for group in saved["param_groups"]]):
            if not state_dicts.has_pre_load_hooks(self.value):
                raise self.mismatch(f"its groups have {ours} parameters, and had {theirs}")
            self.may_reject, self.loads_in_place, self.keeps_tensors = True, True, False
            return
        for index, here in enumerate(self._shapes()):
            if here and here != (there := saved[_SHAPES][index]):
                raise self.mismatch(f"its parameter {index} has the shape {here}, and had {there}")
        self._indices = [index for group in saved["param_groups"] for index in group["params"]]
        dtypes = zip(self._parameters(), saved.get(_DTYPES, ()), strict=False)
        self.cast = {id(parameter) for parameter, dtype in dtypes if str(parameter.dtype) != dtype}

    def needs_copies(self, part: int, names: Iterable[str]) -> set[str]:
        starts = tuple(f"{self.key}.state.{index}." for index in self._cast_indices())
        return {name for name in names if self.may_reject or name.startswith(starts)}

    def file_backed(self, copies: list[ItemSpec], own: Items) -> list[ItemSpec]:
        """Leave out step counts, which are not cast, and so would stay in their files."""
        if self.may_reject:
            return super().file_backed(copies, own)
        is_large = sum(spec.nbytes for spec in copies) > MAX_PAGED_COPY_BYTES
        return [spec for spec in copies if is_large and spec.shape]

    def allocate(self, spec: ItemSpec) -> Any:
        """Return a CPU tensor, which takes no memory until `take_over` has paged it."""
        return tensors.new_tensor(spec, "cpu") if spec.library == "torch" else None

    def take_over(self, part: int, state: Any) -> Any:
        """Page the tensors through a bare optimizer, so that no hook sees them unfilled."""
        bare = _BareOptimizer([{"params": each["params"]} for each in self.value.param_groups], {})
        cast = self._cast_indices()
        unfilled = {
            index: {name: each for name, each in entries.items() if is_tensor(each)}
            for index, entries in state["state"].items()
            if isinstance(entries, dict) and index not in cast
        }
        groups = [
            {key: group[key] for key in group.keys() & {"params", "capturable", "fused"}}
            for group in state["param_groups"]
        ]
        bare.load_state_dict({"state": unfilled, "param_groups": groups})
        return bare.state_dict()

    def load(self, part: int, state: Any) -> None:
        """Load the state, and undo PyTorch's cast of it where a parameter's dtype is unchanged.

        If a parameter's strides are not what they were, its state takes the new ones.
        """
        ours, cast = (CLASS, _SHAPES, _STRIDES, _DTYPES), self._cast_indices()
        try:  # The dispatch mode unmaps each file-backed tensor once it has been cast.
            with tensors.InPlaceLoadMode(()) if cast else contextlib.nullcontext():
                self.value.load_state_dict({k: each for k, each in state.items() if k not in ours})
        except ValueError as error:
            if self.may_reject:
                raise self.mismatch(str(error)) from error
            raise
        if self.may_reject:  # A hook has decided which state belongs to which parameter.
            return
        strides = itertools.chain(state.get(_STRIDES, ()), itertools.repeat(None))
        for param, index, before in zip(self._parameters(), self._indices, strides, strict=False):
            entries = self.value.state.get(param, {})
            for name, saved in state["state"].get(index, {}).items():
                if is_tensor(saved) and is_tensor(loaded := entries.get(name)):
                    was_cast = index not in cast and loaded.dtype != saved.dtype
                    if was_cast and _is_equal(loaded, saved.to(loaded.dtype)):
                        loaded = saved.to(loaded.device)
                    is_unchanged = before == str(_strides(param))
                    entries[name] = loaded if is_unchanged else _with_strides_of(param, loaded)

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.value.param_groups for parameter in group["params"]]

    def _cast_indices(self) -> set[Any]:
        pairs = zip(self._indices, self._parameters(), strict=False)
        return {index for index, parameter in pairs if id(parameter) in self.cast}

    def _shapes(self) -> list[str]:
        return ["" if is_lazy(each) else str([*each.shape]) for each in self._parameters()]


class _BareOptimizer(torch.optim.Optimizer):
    """This subclass exists because PyTorch patches the class of each optimizer that is made."""


class CacheAdapter(StateAdapter):
    """This adapts a cache. Part 0 has its layers' classes, and each layer is a further part."""

    kind = "cache"
    keeps_tensors = True

    def part_names(self) -> list[str]:
        return [self.key, *(f"{self.key}.layers.{n}" for n in range(len(self.value.layers)))]

    def state(self, part: int) -> Any:
        if part:
            return dict(vars(self.value.layers[part - 1]))
        return [*self._classes(), *filter(None, [state_dicts.cache_attributes(self.value)])]

    def axes(self, name: str, tensor: Any) -> tuple[int, ...]:
        """Put the tokens first, so that a growing cache only appends pages."""
        return _TOKENS_FIRST if name.endswith((".keys", ".values")) and tensor.dim() == 4 else ()

    def check(self, parts: Sequence[Any]) -> None:
        ours, theirs = self._classes(), parts[0][: len(parts) - 1]
        if kind := state_dicts.cache_layer_class(self.value):
            ours += [kind.__name__] * (len(theirs) - len(ours))
        if ours != theirs:
            raise self.mismatch(f"it has {_summary(ours)}, and had {_summary(theirs)}")
        for index, (layer, saved) in enumerate(zip(self.value.layers, parts[1:], strict=False)):
            for difference in state_dicts.layer_differences(layer, saved):
                raise self.mismatch(f"layer {index} {difference}")

    def grow(self, parts: int) -> None:
        while 1 + len(self.value.layers) < parts:
            self.value.layers.append(state_dicts.cache_layer_class(self.value)())

    def load(self, part: int, state: Any) -> None:
        if part:
            vars(self.value.layers[part - 1]).update(state)
            if paging := getattr(self.value, "_paging", None):
                paging.take(part - 1)
        elif state and isinstance(state[-1], dict):
            vars(self.value).update(state[-1])

    def _classes(self) -> list[str]:
        return [type(layer).__name__ for layer in self.value.layers]


def adapter_for(value: Any, key: str) -> StateAdapter | None:
    caches = sys.modules.get("transformers.cache_utils")
    if caches and isinstance(value, caches.EncoderDecoderCache):
        raise ArgumentError(
            f"Give the parts of {key!r} keys of their own: self_attention_cache, "
            "cross_attention_cache and is_updated."
        )
    adapters: Mapping[Any, type[StateAdapter]] = {
        nn.Module: ModelAdapter,
        torch.optim.Optimizer: OptimizerAdapter,
        torch.Generator: GeneratorAdapter,
        caches.Cache if caches else (): CacheAdapter,
    }
    return next((adapters[kind](value, key) for kind in adapters if isinstance(value, kind)), None)


def model_device(adapters: Iterable[StateAdapter]) -> torch.device | None:
    """Return the first GPU of the first model that has parameters, or else that model's device."""
    for adapter in adapters:
        if isinstance(adapter, ModelAdapter) and adapter.parameters:
            devices = {parameter.device for parameter in adapter.parameters.values()}
            return min(devices, key=lambda device: (device.type != "cuda", device.index or 0))
    return None


def _summary(classes: list[str]) -> str:
    return f"{len(classes)} layers ({', '.join(sorted(set(map(str, classes))))})"


def _differences(ours: Mapping[str, Any], saved: Mapping[str, Any]) -> Iterator[str]:
    for name in sorted(ours.keys() ^ saved.keys()):
        yield f"{name!r} is only in {'this' if name in ours else 'that'} one"
    for name, each in ours.items():
        if _EXTRA in name or not isinstance(spec := saved.get(name), ItemSpec):
            continue
        if (here := _describe(each)) != spec.describe() and not _needs_cast(each, spec):
            yield f"{name!r} is {here}, and was {spec.describe()}"


def _needs_cast(ours: Any, saved: Any) -> bool:
    """Return whether a tensor differs from the saved one only in its dtype."""
    if not (is_tensor(ours) and isinstance(saved, ItemSpec)) or is_lazy(ours):
        return False
    is_alike = saved.library == "torch" and ours.shape == saved.shape
    return is_alike and dtype_name(ours.dtype) != saved.dtype


def _describe(tensor: Any) -> str:
    if is_lazy(tensor) or not hasattr(tensor, "shape"):
        return type(tensor).__name__
    return f"{dtype_name(tensor.dtype)} {tuple(tensor.shape)}"


def _is_equal(ours: Any, saved: Any) -> bool:
    if tensors.is_same_view(ours, saved):
        return True
    if not (isinstance(ours, str | bytes) or isinstance(saved, str | bytes)):
        with contextlib.suppress(AssertionError, TypeError):
            options: dict[str, Any] = {"equal_nan": True, "check_device": False}
            torch.testing.assert_close(ours, saved, rtol=0, atol=0, **options)
            return True
    return not (is_tensor(ours) or is_tensor(saved)) and repr(ours) == repr(saved)


def _strides(parameter: torch.Tensor) -> tuple[int, ...]:
    return () if is_lazy(parameter) else byte_strides(parameter)


def _with_strides_of(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.shape != parameter.shape or tensor.stride() == parameter.stride():
        return tensor
    if parameter.is_contiguous() and tensor.is_contiguous():
        return tensor
    return torch.empty_like(parameter, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
