"""Paging transformers' caches, and `overspill.KVCache`.

transformers tests the exact types of a cache and of its layers, and exports their attributes. So a
paged cache keeps both. A few methods of `DynamicCache` are wrapped, and look its `Paging` up here.
"""

from __future__ import annotations

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from overspill._base.errors import ArgumentError
from overspill._base.sizes import GRANULE
from overspill.torch import compat, module_wrappers
from overspill.torch.kv_cache import strides
from overspill.torch.kv_cache.paging import Paging
from overspill.torch.kv_cache.pool import Tapes
from overspill.torch.storage import ordinary_bytes, tensors_in

_CHANGES = ("reorder_cache", "batch_repeat_interleave", "batch_select_indices", "reset")
_CACHE_NOT_PAGED = (
    "Only transformers' DynamicCache is paged, without offloading=True, and this is a {}. Use the "
    "default cache, or leave that much memory free."
)
_LAYERS_NOT_PAGED = (
    "Its layers are of a kind that is not paged, or their tensors need gradients, come from "
    "compiled code or are held by other code. Pass use_cache=False in training, or leave that much "
    "memory free."
)
_reconstruct: Callable[..., Any] = copy._reconstruct  # type: ignore[attr-defined]

_pagings: weakref.WeakKeyDictionary[Any, Paging] = weakref.WeakKeyDictionary()


class _AnyPagedCache(type):
    def __instancecheck__(cls, instance: object) -> bool:
        is_paged = cls is KVCache and isinstance(instance, DynamicCache) and paging_of(instance)
        return bool(is_paged) or super().__instancecheck__(instance)


class KVCache(DynamicCache, metaclass=_AnyPagedCache):
    """A transformers cache that shares an offloaded model's budget, and overflows to the slow tier.

    An offloaded model uses one by itself. Make one to keep it from one `generate` to the next.
    Its type is exactly `DynamicCache`, and `isinstance(cache, KVCache)` says whether it is paged.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not KVCache:
            return super().__new__(cls)
        KVCache.__init__(cache := DynamicCache.__new__(DynamicCache), *args, **kwargs)  # type: ignore[arg-type]
        return cache

    def __init__(self, model: Any) -> None:
        config, tapes = getattr(model, "config", None), module_wrappers.tapes_of(model)
        if not hasattr(config, "get_text_config"):
            raise ArgumentError(
                f"KVCache takes a transformers model, not a {type(model).__name__}. Give it the "
                "model that overspill.offload or overspill.load returned."
            )
        if tapes is None:
            raise ArgumentError(
                "KVCache shares a model's budget, and this model has none. Call overspill.offload "
                "on it first, without only_weights=True."
            )
        DynamicCache.__init__(self, config=config)
        _page(self, tapes, is_read_directly=False)


def begin_call(cache: Any, tapes: Tapes) -> None:
    """Page a cache that has reached a model, in place, since its caller goes on using it."""
    for part, is_cross_attention in _parts(cache):
        if paging := paging_of(part):
            if not paging.source.annex.is_open:
                paging.drop_prefetch()
                paging = _page(part, tapes, is_read_directly=is_cross_attention)
            paging.thread = threading.get_ident()
            paging.is_read_directly |= is_cross_attention
        elif _is_pageable(type(part)) and not part.offloading:
            _page(part, tapes, is_read_directly=is_cross_attention)


def end_call(cache: Any, tapes: Tapes) -> None:
    """Spill the layers that were in use, and report what is outside the budget."""
    annex, outside = tapes.annex, 0
    if not annex.is_usable():
        return
    for part, _ in _parts(cache):
        if paging := paging_of(part):
            with paging.source.annex.lock:
                paging.end_pass()
        if not annex.has_warned("KV cache"):
            others = (value for name, value in vars(part).items() if name != "layers")
            layers = () if paging else getattr(part, "layers", ())
            held = (getattr(layer, "__dict__", None) for layer in layers)
            outside += ordinary_bytes(tensors_in((*others, *held)), annex.device)
            outside += paging.outside_bytes() if paging else 0
    if outside > GRANULE and outside > annex.space.budget.room():
        is_paged = all(paging_of(part) for part, _ in _parts(cache))
        why = _LAYERS_NOT_PAGED if is_paged else _CACHE_NOT_PAGED.format(type(cache).__name__)
        annex.warn_outside("KV cache", outside, why, least=GRANULE)


def paging_of(cache: Any) -> Paging | None:
    paging = _pagings.get(cache) if isinstance(cache, Hashable) else None
    if paging is not None and paging.layers is not cache.layers:
        paging.drop_prefetch()
        paging = _page(cache, paging.source, is_read_directly=paging.is_read_directly)
    return paging


def _parts(cache: Any) -> list[tuple[Any, bool]]:
    """Each with whether it is for cross-attention."""
    if hasattr(cache, "self_attention_cache"):
        return [(cache.self_attention_cache, False), (cache.cross_attention_cache, True)]
    return [(cache, False)]


def _is_pageable(kind: type) -> bool:
    is_transformers = kind.__module__.startswith("transformers.") and issubclass(kind, DynamicCache)
    return is_transformers and getattr(kind, "update", None) is DynamicCache.update


def _page(cache: Any, tapes: Tapes, *, is_read_directly: bool) -> Paging:
    _wrap_methods()
    paging = _pagings[cache] = Paging(tapes, cache.layers, is_read_directly=is_read_directly)
    return paging


@functools.cache
def _wrap_methods() -> None:
    """They do as before for a cache that is not paged, and in compiled code."""
    kind: Any = DynamicCache
    for name in ("update", *_CHANGES):
        _wrap(name, _update if name == "update" else functools.partial(_change_each, name))
    kind.__copy__, kind.__deepcopy__, kind.__reduce_ex__ = _copy, _deepcopy, _reduce
    ForkingPickler.register(kind, functools.partial(_reduce, protocol=4, is_shared=True))
    kind._paging = property(paging_of)


def _wrap(name: str, paged: Callable[..., Any]) -> None:
    own = vars(DynamicCache).get(name)

    @functools.wraps(getattr(DynamicCache, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        original = own.__get__(self) if own else getattr(super(DynamicCache, self), name)
        if torch.compiler.is_compiling() or (paging := paging_of(self)) is None:
            return original(*args, **kwargs)
        return paged(paging, original, *args, **kwargs)

    setattr(DynamicCache, name, method)


@compat.untraced
def _update(
    paging: Paging,
    original: Callable[..., Any],
    /,
    key_states: torch.Tensor,
    value_states: torch.Tensor,
    layer_idx: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    new = (key_states, value_states)
    with paging.source.annex.lock:  # another thread's `layer.keys` would rewrite the tape
        return paging.update(layer_idx, new, lambda: original(*new, layer_idx, *args, **kwargs))


@compat.untraced
def _change_each(name: str, paging: Paging, _: object, /, *args: Any, **kwargs: Any) -> None:
    """One layer at a time is in ordinary memory."""
    with paging.source.annex.lock:  # outside a model's call, only this keeps the pages still
        paging.drop_prefetch()
        for index, layer in enumerate(paging.layers):
            getattr(layer, name)(*args, **kwargs)
            paging[index].place()


def _copy(cache: Any) -> Any:
    """The two share their layers."""
    if (paging := paging_of(cache)) is None:
        return _reconstruct(cache, None, *cache.__reduce_ex__(4))
    twin = object.__new__(type(cache))
    vars(twin).update(vars(cache))
    _pagings[twin] = paging
    return twin


def _deepcopy(cache: Any, memo: dict[int, Any]) -> Any:
    if (paging := paging_of(cache)) is None:
        return _reconstruct(cache, memo, *cache.__reduce_ex__(4))
    twin = memo[id(cache)] = object.__new__(type(cache))
    layers = memo[id(cache.layers)] = list(cache.layers)
    vars(twin).update(copy.deepcopy(vars(cache), memo))
    copied = _page(twin, paging.source, is_read_directly=paging.is_read_directly)
    for index in range(len(layers)):
        layers[index] = _copy_layer(paging, index, memo)
        copied.take(index)
    return twin


def _reduce(cache: Any, protocol: int, *, is_shared: bool = False) -> Any:
    """It is stored as an ordinary cache, which opens without Overspill.

    A layer with only keys and values is read from its pages, unless another process is to map it.
    """
    reduced: Any = object.__reduce_ex__(cache, protocol)
    if (paging := paging_of(cache)) is None or not isinstance(reduced[2], dict):
        return reduced
    memo: dict[int, Any] = {}
    layers = [
        _copy_layer(paging, index, memo) if is_shared or paging[index].has_others else layer
        for index, layer in enumerate(cache.layers)
    ]
    return *reduced[:2], reduced[2] | {"layers": layers}, *reduced[3:]


def _copy_layer(paging: Paging, index: int, memo: dict[int, Any]) -> Any:
    """`deepcopy` alone would copy a view's whole tape, and its memo would keep every copy alive."""
    with paging.source.annex.lock:
        paging.drop_prefetch()
        layer = paging.layers[index]
        if not paging[index].regions():
            return copy.deepcopy(layer, memo)
        views = filter(strides.is_tape_view, vars(layer).values())
        apart = {id(view): strides.unpaged_copy(view) for view in views}
        own = {key: value for key, value in memo.items() if key not in (id(memo), "torch")}
        twin = memo[id(layer)] = own[id(layer)] = object.__new__(type(layer))
        vars(twin).update(copy.deepcopy(vars(layer), own | apart))
        return twin
