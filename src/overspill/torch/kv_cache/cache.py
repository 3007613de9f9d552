"""This module pages transformers' caches: it prefetches the next layer, and evicts the last one.

transformers tests the exact types of a cache and of its layers, and exports their attributes. So a
paged cache keeps both. A few methods of `DynamicCache` are wrapped, and look its `PagedCache` up.
"""

import copy
import functools
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from transformers import DynamicCache

from overspill._base.errors import ArgumentError
from overspill._base.sizes import GRANULE
from overspill.torch import compat, patches
from overspill.torch.compat import caches
from overspill.torch.kv_cache import strides
from overspill.torch.kv_cache.layer import PagedLayer
from overspill.torch.kv_cache.paged_buffer import KV, FetchedRows
from overspill.torch.kv_cache.pool import KVPool, kv_pool_of
from overspill.torch.storage import ordinary_bytes, tensors_in
from overspill.torch.weights import pointers

_CACHE_NOT_PAGED = (
    "Only transformers' DynamicCache is paged, without offloading=True, and this is a {}. Use the "
    "default cache, or leave that much memory free."
)
_LAYERS_NOT_PAGED = (
    "Its layers are of a kind that is not paged, or their tensors need gradients, come from "
    "compiled code or are held by other code. Pass use_cache=False in training, or leave that much "
    "memory free."
)
_by_cache: dict[int, "PagedCache"] = {}


class _AnyPagedCache(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return bool(cls is KVCache and paging_of(instance)) or super().__instancecheck__(instance)


class KVCache(DynamicCache, metaclass=_AnyPagedCache):
    """A KVCache shares an offloaded transformers model's budget, and spills to the slow tier.

    An offloaded model uses one by itself. Make one to keep it from one `generate` to the next.
    Its type is exactly `DynamicCache`, and `isinstance(cache, KVCache)` says whether it is paged.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not KVCache:
            return super().__new__(cls)
        KVCache.__init__(cache := DynamicCache.__new__(DynamicCache), *args, **kwargs)  # type: ignore[arg-type]
        return cache

    def __init__(self, model: Any) -> None:
        if not hasattr(getattr(model, "config", None), "get_text_config"):
            raise ArgumentError(
                f"KVCache takes a transformers model, not a {type(model).__name__}. Give it the "
                "model that overspill.offload or overspill.load returned."
            )
        if (kv_pool := kv_pool_of(model)) is None:
            raise ArgumentError(
                "KVCache shares a model's budget, and this model has none. Call overspill.offload "
                "on it first, without only_weights=True."
            )
        DynamicCache.__init__(self, config=model.config)
        if caches.is_supported():
            PagedCache(self, kv_pool, in_place=False)


class PagedCache:
    """It pages one list of layers. A simple layer of at most one page needs no `PagedLayer`."""

    def __init__(self, cache: Any, kv_pool: KVPool, *, in_place: bool) -> None:
        self.kv_pool, self.layers, self.in_place = kv_pool, cache.layers, in_place
        self.lock = kv_pool.pool.lock
        self.thread = threading.get_ident()
        """This thread made the model's latest call with the cache."""
        self._paged: dict[int, PagedLayer] = {}
        self._prefetched: tuple[int, FetchedRows | None] | None = None
        self._last_index, self._first_captures = -1, pointers.captures
        kv_pool.patches.add(_WRAPPERS)
        kv_pool.caches.add(self)
        self.register(cache)

    def __getitem__(self, index: int) -> PagedLayer:
        paged = self._paged.get(index)
        if paged is None or paged.layer is not self.layers[index]:
            in_place = self.in_place or index in self.kv_pool.cross_attention_layers
            new = PagedLayer(self.kv_pool, self.layers, index, in_place=in_place)
            if paged is None and not new.has_others:  # a graph may have been captured meanwhile
                new.captures = self._first_captures
            paged = self._paged[index] = new
        return paged

    @compat.untraced
    def update(
        self,
        original: Callable[..., KV],
        /,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> KV:
        """Fast path: decoding is CPU-bound, so a cache of short layers calls only `original`."""
        index = layer_idx + len(self.layers) if layer_idx < 0 else layer_idx
        with self.lock:  # another thread's `layer.keys` would rewrite the buffer
            if index <= self._last_index:
                self.end_pass()
            if self._paged or index > self._last_index + 1:
                self._write_back(range(max(0, self._last_index), min(index, len(self.layers))))
            self._last_index = index
            if self._paged and (whole := self._update_buffer(index, (key_states, value_states))):
                return whole
            whole = original(key_states, value_states, layer_idx, *args, **kwargs)
            nbytes = 0 if whole[0] is None else whole[0].nbytes + whole[1].nbytes
            is_short = nbytes <= GRANULE and type(self.layers[index]) in caches.SIMPLE_LAYERS
            if index in self._paged or not is_short:
                (paged := self[index]).captures = pointers.captures
                if nbytes > paged.allowed:
                    paged.place_kv()
            return whole

    def end_pass(self) -> None:
        """Write back every layer. No prefetched copy outlives a pass."""
        self.drop_prefetch()
        self._last_index = -1
        self._write_back(range(len(self.layers)))
        buffers = [each.buffer for paged in self._paged.values() for each in paged.regions()]
        if buffers and self.kv_pool.pool.is_usable():
            self.kv_pool.note_pass(self, buffers)

    def take(self, index: int) -> None:
        """Place a layer that was just filled. The caller gives up the tensors that it put there."""
        with self.lock:
            self.drop_prefetch()
            self[index].place(is_ours=True)

    def evict(self) -> None:
        """Leave ordinary memory, unless another thread may be using the cache."""
        if self.thread == threading.get_ident():
            self.drop_prefetch()
            for paged in list(self._paged.values()):
                paged.evict()

    def outside_bytes(self) -> int:
        """Return what is outside the budget, after `end_pass` has found the large layers."""
        return sum(self[i].outside_bytes() for i in list(self._paged) if i < len(self.layers))

    def drop_prefetch(self) -> FetchedRows | None:
        """Forget the prefetched rows, and return them if they are still current."""
        (_, fetched), self._prefetched = self._prefetched or (0, None), None
        return fetched if fetched and fetched.stop_watching() else None

    @compat.untraced
    def for_each_layer(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Call each layer's method of that name, with one layer at a time in ordinary memory."""
        with self.lock:  # outside a model's call, only this keeps the pages still
            self.drop_prefetch()
            for index, layer in enumerate(self.layers):
                getattr(layer, name)(*args, **kwargs)
                self[index].place()

    def register(self, cache: Any) -> None:
        if earlier := _by_cache.get(id(cache)):
            earlier.drop_prefetch()
        _by_cache[id(cache)] = self
        weakref.finalize(cache, _by_cache.pop, id(cache), None).atexit = False

    def _write_back(self, indices: range) -> None:
        for index in indices:
            if index not in self._paged and type(self.layers[index]) in caches.SIMPLE_LAYERS:
                keys, values = map(vars(self.layers[index]).get, caches.KV_NAMES)
                if keys is None or values is None or keys.nbytes + values.nbytes <= GRANULE:
                    continue
            if (paged := self[index]).write_backs or paged.has_others:
                paged.write_back()

    def _update_buffer(self, index: int, new: KV) -> KV | None:
        """Append to the layer's buffer if it can take the tokens, and prefetch the next layer."""
        if index not in self._paged or index >= len(self.layers) or not self[index].buffer:
            return None
        paged, fetched = self._paged[index], None
        if self._prefetched and (later := self._prefetched[0]) <= index:
            fetched = self.drop_prefetch()
            fetched = fetched if later == index else None
        if not ((rows := paged.begin_update(new)) and paged.buffer):
            return None
        fetched = fetched or paged.buffer.fetch(rows)
        for later in () if self._prefetched else range(index + 1, len(self.layers)):
            if later in self._paged and (buffer := self[later].buffer) and buffer.spills():
                self._prefetched = later, self[later].prefetch()
                break
        return paged.append(rows, fetched, new)


def paging_of(cache: Any) -> PagedCache | None:
    paged = _by_cache.get(id(cache))
    if paged is not None and paged.layers is not cache.layers:
        paged = PagedCache(cache, paged.kv_pool, in_place=paged.in_place)
    return paged


def begin_call(cache: Any, kv_pool: KVPool) -> None:
    """Page a cache that has reached a model, in place, since its caller goes on using it."""
    for part, is_cross_attention in caches.parts(cache):
        if (paged := paging_of(part)) and paged.kv_pool.pool.is_open:
            paged.thread = threading.get_ident()
            paged.in_place |= is_cross_attention
        elif paged or caches.is_pageable(part):
            PagedCache(part, kv_pool, in_place=is_cross_attention)


def end_call(cache: Any, kv_pool: KVPool) -> None:
    """Evict the layers that were in use, and report what is outside the budget."""
    pool, outside, why = kv_pool.pool, 0, _LAYERS_NOT_PAGED
    for part, _ in caches.parts(cache) if pool.is_usable() else ():
        if paged := paging_of(part):
            with paged.lock:
                paged.end_pass()
        if "KV cache" not in pool.reported:
            held = [value for name, value in vars(part).items() if name != "layers"]
            if paged:
                outside += paged.outside_bytes()
            else:
                held += [getattr(layer, "__dict__", None) for layer in getattr(part, "layers", ())]
                why = _CACHE_NOT_PAGED.format(type(cache).__name__)
            outside += ordinary_bytes(tensors_in(held), pool.device)
    if outside > GRANULE and outside > pool.budget.room():
        pool.warn_outside("KV cache", outside, why, least=GRANULE)


def _wrap_methods(undo: ExitStack) -> None:
    """The wrappers do as before for a cache that is not paged, and in compiled code."""
    added = {name: _wrapper_for(name) for name in ("update", *caches.LAYERWISE_METHODS)}
    added |= {"__copy__": _copy, "__deepcopy__": _deepcopy, "__reduce_ex__": _reduce}
    for name, value in {**added, "_paging": property(paging_of)}.items():
        patches.assign(DynamicCache, name, value, undo)
    caches.forking_reducers[DynamicCache] = functools.partial(_reduce, protocol=4, is_shared=True)
    undo.callback(caches.forking_reducers.pop, DynamicCache, None)


_WRAPPERS = patches.Patch(_wrap_methods)


def _wrapper_for(name: str) -> Callable[..., Any]:
    own = vars(DynamicCache).get(name)

    @functools.wraps(getattr(DynamicCache, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        original = own.__get__(self) if own else getattr(super(DynamicCache, self), name)
        if torch.compiler.is_compiling() or (paged := paging_of(self)) is None:
            return original(*args, **kwargs)
        if name == "update":
            return paged.update(original, *args, **kwargs)
        return paged.for_each_layer(name, *args, **kwargs)

    return method


def _copy(cache: Any) -> Any:
    """Return a shallow copy, which shares the layers and so their `PagedCache`."""
    if (paged := paging_of(cache)) is None:
        return caches.default_copy(cache)
    vars(twin := object.__new__(type(cache))).update(vars(cache))
    paged.register(twin)
    return twin


def _deepcopy(cache: Any, memo: dict[int, Any]) -> Any:
    if (paged := paging_of(cache)) is None:
        return caches.default_copy(cache, memo)
    twin = memo[id(cache)] = object.__new__(type(cache))
    layers = memo[id(cache.layers)] = list(cache.layers)
    vars(twin).update(copy.deepcopy(vars(cache), memo))
    paged_twin = PagedCache(twin, paged.kv_pool, in_place=paged.in_place)
    for index in range(len(layers)):
        layers[index] = _copy_layer(paged, index, memo)
        paged_twin.take(index)
    return twin


def _reduce(cache: Any, protocol: int, *, is_shared: bool = False) -> Any:
    """Pickle it as an ordinary cache, which opens without Overspill.

    A layer with only keys and values is read from its pages, unless another process is to map it.
    """
    reduced: Any = object.__reduce_ex__(cache, protocol)
    if (paged := paging_of(cache)) is None or not isinstance(reduced[2], dict):
        return reduced
    memo: dict[int, Any] = {}
    layers = [
        _copy_layer(paged, index, memo) if is_shared or paged[index].has_others else layer
        for index, layer in enumerate(cache.layers)
    ]
    return *reduced[:2], reduced[2] | {"layers": layers}, *reduced[3:]


def _copy_layer(paged: PagedCache, index: int, memo: dict[int, Any]) -> Any:
    """`deepcopy` alone would copy a view's whole buffer, and its memo would keep every copy."""
    with paged.lock:
        paged.drop_prefetch()
        layer = paged.layers[index]
        if not paged[index].regions():
            return copy.deepcopy(layer, memo)
        views = [vars(layer)[name] for name in strides.paged_names(layer)]
        copies = {id(view): strides.unpaged_copy(view) for view in views}
        own = {key: value for key, value in memo.items() if key not in (id(memo), "torch")}
        twin = memo[id(layer)] = own[id(layer)] = object.__new__(type(layer))
        vars(twin).update(copy.deepcopy(vars(layer), own | copies))
        return twin
