"""`overspill.KVCache`. Its layers are transformers' own, with views of tapes for their tensors."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from overspill._errors import ArgumentError
from overspill.policy.layout import GRANULE
from overspill.torch import doors
from overspill.torch.cache.paging import Paging, pair_in
from overspill.torch.cache.tape import Pair
from overspill.torch.cache.tapes import Tapes


class KVCache(DynamicCache):
    """A transformers cache that shares an offloaded model's budget, and overflows to the slow tier.

    An offloaded model uses one by itself. Make one to keep it from one `generate` to the next.
    """

    def __init__(self, model: Any) -> None:
        config, tapes = getattr(model, "config", None), doors.tapes_of(model)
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
        super().__init__(config=config)
        self._paging = Paging(tapes, self.layers)

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> Pair:
        if torch.compiler.is_compiling():
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        if (paging := self._paging).layers is not self.layers:
            paging = self._paging = Paging(paging.source, self.layers)
        if paging.tapes and (whole := paging.extend(layer_idx, (key_states, value_states))):
            return whole
        whole = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        if whole[0].nbytes + whole[1].nbytes > paging.allowed.get(layer_idx, GRANULE):
            paging.take(layer_idx)
        return whole

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self._change_each(lambda layer: layer.reorder_cache(beam_idx))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_each(lambda layer: layer.batch_repeat_interleave(repeats))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._change_each(lambda layer: layer.batch_select_indices(indices))

    def reset(self) -> None:
        self._change_each(lambda layer: layer.reset())

    def __copy__(self) -> KVCache:
        """The two share their layers."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> KVCache:
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(self._without_layers(), memo))
        twin.layers = list(self.layers)
        twin._paging = Paging(self._paging.source, twin.layers)
        with self._still():
            for index, layer in enumerate(self.layers):
                twin.layers[index] = copy.deepcopy(layer, memo | self._apart(index))
                twin._paging.take(index)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """It is stored as an ordinary cache, which opens without Overspill."""
        with self._still():
            layers = [copy.deepcopy(each, self._apart(n)) for n, each in enumerate(self.layers)]
        return DynamicCache, (), {**self._without_layers(), "layers": layers}

    def _without_layers(self) -> dict[str, Any]:
        return {name: v for name, v in vars(self).items() if name not in ("layers", "_paging")}

    def _apart(self, index: int) -> dict[int, Any]:
        """For `deepcopy`, which would copy a view's whole tape."""
        pair = pair_in(self.layers[index]) if index in self._paging.tapes else None
        return {id(t): t.clone(memory_format=torch.contiguous_format) for t in pair or ()}

    def _change_each(self, change: Callable[[Any], None]) -> None:
        """One layer at a time is in ordinary memory."""
        with self._still():
            for index, layer in enumerate(self.layers):
                change(layer)
                self._paging.take(index)

    def _still(self) -> AbstractContextManager[object]:
        """Outside a model's call, only this keeps another thread from moving the pages."""
        return self._paging.source.annex.lock


class _ConvertedKVCache(KVCache):
    """Whoever made it as a `DynamicCache` may make another with `type(cache)(...)`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return DynamicCache(*args, **kwargs)


def page(cache: Any, tapes: Tapes) -> None:
    """Make an ordinary cache a paged one, in place, since its caller goes on using it."""
    cache = getattr(cache, "self_attention_cache", cache)
    if type(cache) is DynamicCache and not cache.offloading:
        cache._paging = Paging(tapes, cache.layers)  # type: ignore[attr-defined]
        cache.__class__ = _ConvertedKVCache
    elif isinstance(cache, KVCache):
        if not cache._paging.source.annex.is_open:
            cache._paging = Paging(tapes, cache.layers)
        cache._paging.thread = threading.get_ident()
