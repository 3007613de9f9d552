"""`overspill.KVCache`. Its layers are transformers' own, with views of tapes for their tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import DynamicCache

from overspill._errors import ArgumentError, NoRoomError
from overspill.policy.layout import GRANULE
from overspill.torch import doors
from overspill.torch.cache.tape import Fetched, Pair, Tape
from overspill.torch.cache.tapes import Tapes
from overspill.torch.storage import is_plain

_PAGED_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)
"""Those that are known to return, and to keep, the last so many tokens."""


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
        self._paging = _Paging(tapes)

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
        paging = self._paging
        if paging.tapes and (whole := paging.extend(self, layer_idx, (key_states, value_states))):
            return whole
        whole = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        if paging.tapes or whole[0].nbytes + whole[1].nbytes >= GRANULE:
            paging.take(self, layer_idx)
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
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> KVCache:
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(self._without_layers(), memo))
        twin.layers, twin._paging = list(self.layers), _Paging(self._paging.source)
        for index, layer in enumerate(self.layers):
            twin.layers[index] = copy.deepcopy(layer, memo | self._apart(index))
            twin._paging.take(twin, index)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """It is stored as an ordinary cache, which opens without Overspill."""
        layers = [copy.deepcopy(each, self._apart(n)) for n, each in enumerate(self.layers)]
        return DynamicCache, (), {**self._without_layers(), "layers": layers}

    def _without_layers(self) -> dict[str, Any]:
        return {name: v for name, v in vars(self).items() if name not in ("layers", "_paging")}

    def _apart(self, index: int) -> dict[int, Any]:
        """For `deepcopy`, which would copy a view's whole tape."""
        pair = _pair_in(self.layers[index]) if index in self._paging.tapes else None
        return {id(t): t.clone(memory_format=torch.contiguous_format) for t in pair or ()}

    def _change_each(self, change: Callable[[Any], None]) -> None:
        """One layer at a time is in ordinary memory."""
        for index, layer in enumerate(self.layers):
            change(layer)
            if index in self._paging.tapes:
                self._paging.take(self, index)


def page(cache: Any, tapes: Tapes) -> None:
    """Make an ordinary cache a paged one, in place, since its caller goes on using it."""
    cache = getattr(cache, "self_attention_cache", cache)
    if type(cache) is DynamicCache and not cache.offloading:
        cache._paging = _Paging(tapes)  # type: ignore[attr-defined]
        cache.__class__ = KVCache
    elif isinstance(cache, KVCache) and not cache._paging.source.annex.is_open:
        cache._paging = _Paging(tapes)


def _pair_in(layer: Any) -> Pair | None:
    keys, values = getattr(layer, "keys", None), getattr(layer, "values", None)
    if type(layer) not in _PAGED_LAYERS or keys is None or values is None:
        return None
    return (keys, values) if _can_be_paged((keys, values)) else None


def _can_be_paged(pair: Pair) -> bool:
    keys, values = pair
    if not (is_plain(keys) and is_plain(values) and keys.dim() == values.dim() == 4):
        return False
    is_filled = keys.shape[2] == values.shape[2] and keys.numel() > 0 and values.numel() > 0
    return is_filled and not (keys.requires_grad or values.requires_grad)


class _Paging:
    """Whoever replaces a layer's tensors is obeyed: they are found to be off the tape."""

    def __init__(self, source: Tapes) -> None:
        self.source = source
        self.tapes: dict[int, Tape] = {}
        self._ahead: dict[int, Fetched | None] = {}
        self._last_index = -1

    def take(self, cache: KVCache, index: int) -> None:
        """Put a layer on a tape, unless it is smaller than a page."""
        layer: Any = cache.layers[index]
        tape = self.tapes.pop(index, None)
        self._ahead.pop(index, None)
        if (pair := _pair_in(layer)) is None or not self._may_page(pair):
            return
        if tape is not None and tape.rows_of(pair):
            self.tapes[index] = tape
            return
        if tape is None and pair[0].nbytes + pair[1].nbytes < GRANULE:
            return
        try:
            if tape is None or tape.is_viewed() or not tape.fits(pair, 0):
                tape = None  # first, so that its pages can be the new one's
                paged = sum(type(each) in _PAGED_LAYERS for each in cache.layers)
                tape = Tape(self.source, pair, paged)
            tape.make_room(pair[0].shape[2])
        except NoRoomError as error:
            self.source.annex.warn_full("KV cache", error)
            return
        layer.keys, layer.values = tape.write(0, pair)
        self.tapes[index] = tape

    def extend(self, cache: KVCache, index: int, new: Pair) -> Pair | None:
        """What `update` returns, or None if the layer must take the ordinary way."""
        if index <= self._last_index:  # no copy outlives a pass
            self._ahead.clear()
            if self.source.annex.is_usable():
                self.source.note_pass(id(self), [tape.buffer for tape in self.tapes.values()])
        self._last_index = index
        rows = self._rows(cache, index)
        if rows is None or not (_can_be_paged(new) and self._may_page(new)):
            return None
        layer: Any = cache.layers[index]
        tape, count = self.tapes[index], new[0].shape[2]
        if not tape.fits(new, rows.stop):
            return None
        try:
            tape.make_room(rows.stop + count)
        except NoRoomError:
            return None
        fetched = self._ahead.pop(index) if index in self._ahead else tape.fetch(rows)
        self._fetch_next(cache, index)
        whole = tape.gather(rows, fetched, new)
        del fetched
        returned, kept = _lengths_after(layer, len(rows), count)
        live = range(rows.stop + count - kept, rows.stop + count)
        # A window slides back to the start once it has left its own length behind.
        if live.start > kept or (rows.stop < tape.end and tape.is_viewed()):
            layer.keys, layer.values = _last(whole, kept)
            del tape
            self.take(cache, index)
        else:
            tape.write(rows.stop, new)
            layer.keys, layer.values = tape.views(live)
        return _last(whole, returned)

    def _may_page(self, pair: Pair) -> bool:
        annex = self.source.annex
        return pair[0].device == pair[1].device == annex.device and annex.is_usable()

    def _rows(self, cache: KVCache, index: int) -> range | None:
        pair = _pair_in(cache.layers[index]) if index in self.tapes else None
        return pair and self.tapes[index].rows_of(pair)

    def _fetch_next(self, cache: KVCache, index: int) -> None:
        if self._ahead:
            return
        for later in range(index + 1, len(cache.layers)):
            if later in self.tapes and self.tapes[later].spills():
                rows = self._rows(cache, later)
                self._ahead[later] = self.tapes[later].fetch(rows) if rows else None
                return


def _lengths_after(layer: Any, before: int, count: int) -> tuple[int, int]:
    """How many tokens the layer returns and keeps, by its own code run on tensors with no data."""
    layer.keys = layer.values = torch.empty(0, 0, before, 0, device="cpu")
    new = torch.empty(0, 0, count, 0, device="cpu")
    returned, _ = layer.update(new, new)
    return returned.shape[2], layer.keys.shape[2]


def _last(pair: Pair, count: int) -> Pair:
    start = pair[0].shape[2] - count
    return (pair[0][:, :, start:], pair[1][:, :, start:]) if start else pair
