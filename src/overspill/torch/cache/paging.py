"""Where each layer of one cache is: in ordinary memory while it fits, and then on a tape."""

from __future__ import annotations

import threading
from typing import Any

import torch
from transformers import cache_utils

from overspill._errors import NoRoomError
from overspill._sizes import round_up
from overspill.memory.tally import Claim
from overspill.policy.layout import GRANULE
from overspill.torch.cache.tape import Fetched, Pair, Tape
from overspill.torch.cache.tapes import Tapes
from overspill.torch.storage import is_plain
from overspill.torch.targets import return_freed_memory

_PAGED_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)
"""Those that are known to return, and to keep, the last so many tokens."""


def pair_in(layer: Any) -> Pair | None:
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


class Paging:
    """Whoever replaces a layer's tensors is obeyed: they are found to be off the tape.

    A tape costs the host 0.6 of what its layer does, for each token, which only the link hides.
    """

    def __init__(self, source: Tapes, layers: list[Any]) -> None:
        self.source, self.layers = source, layers
        self.tapes: dict[int, Tape] = {}
        self.allowed: dict[int, int] = {}
        """What a layer may take of ordinary memory, if not one page, before `take` is due."""
        self._claims: dict[int, Claim] = {}
        self._ahead: dict[int, Fetched | None] = {}
        self._last_index = -1
        self.thread = threading.get_ident()
        """That of the model's latest call with the cache."""
        source.users.add(self)

    def take(self, index: int, *, may_stay: bool = True) -> None:
        """Count a layer against the budget if there is room, and otherwise put it on a tape."""
        layer, tape = self.layers[index], self.tapes.pop(index, None)
        was_counted = self._claims.pop(index, None) is not None
        self._ahead.pop(index, None)
        self.allowed.pop(index, None)
        pair = None if index in self.source.unpaged_layers else pair_in(layer)
        if pair is None or not self._may_page(pair):
            return
        if tape is None or not tape.rows_of(pair):
            nbytes = sum(tensor.untyped_storage().nbytes() for tensor in pair)
            if tape is None and (nbytes <= GRANULE or (may_stay and self._claim(index, nbytes))):
                return
            try:
                if tape is None or tape.is_viewed() or not tape.fits(pair, 0):
                    tape = None  # first, so that its pages can be the new one's
                    tape = Tape(self.source, pair, self._paged_layers())
                    tape.name(f"KV cache, layer {index}")
                tape.make_room(pair[0].shape[2], resident=may_stay)
            except NoRoomError as error:
                self.source.annex.warn_full("KV cache", error)
                return
            layer.keys, layer.values = tape.write(0, pair)
        self.tapes[index], self.allowed[index] = tape, 0
        if was_counted:
            del pair
            return_freed_memory(self.source.annex.device)

    def give_way(self) -> None:
        """Leave ordinary memory, unless another thread may be using the cache."""
        for index in list(self._claims) if self.thread == threading.get_ident() else ():
            self.take(index, may_stay=False)

    def _claim(self, index: int, nbytes: int) -> bool:
        nbytes = round_up(nbytes, GRANULE)
        if claim := self.source.claim(nbytes, self._paged_layers()):
            self._claims[index], self.allowed[index] = claim, nbytes
        return claim is not None

    def _paged_layers(self) -> int:
        return sum(type(layer) in _PAGED_LAYERS for layer in self.layers)

    def extend(self, index: int, new: Pair) -> Pair | None:
        """What `update` returns, or None if the layer must take the ordinary way."""
        if index <= self._last_index:  # no copy outlives a pass
            self._ahead.clear()
            if self.source.annex.is_usable():
                self.source.note_pass(self, [tape.buffer for tape in self.tapes.values()])
        self._last_index = index
        rows = self._rows(index)
        if rows is None or not (_can_be_paged(new) and self._may_page(new)):
            return None
        layer, tape, count = self.layers[index], self.tapes[index], new[0].shape[2]
        if not tape.fits(new, rows.stop):
            return None
        try:
            tape.make_room(rows.stop + count)
        except NoRoomError:
            return None
        fetched = self._ahead.pop(index) if index in self._ahead else tape.fetch(rows)
        self._fetch_next(index)
        whole = tape.gather(rows, fetched, new)
        del fetched
        returned, kept = _lengths_after(layer, len(rows), count)
        live = range(rows.stop + count - kept, rows.stop + count)
        # A window slides back to the start once it has left its own length behind.
        if live.start > kept or (rows.stop < tape.end and tape.is_viewed()):
            layer.keys, layer.values = _last(whole, kept)
            del tape
            self.take(index)
        else:
            tape.write(rows.stop, new)
            layer.keys, layer.values = tape.views(live)
        return _last(whole, returned)

    def _may_page(self, pair: Pair) -> bool:
        annex = self.source.annex
        return pair[0].device == pair[1].device == annex.device and annex.is_usable()

    def _rows(self, index: int) -> range | None:
        pair = pair_in(self.layers[index]) if index in self.tapes else None
        return pair and self.tapes[index].rows_of(pair)

    def _fetch_next(self, index: int) -> None:
        if self._ahead:
            return
        for later in range(index + 1, len(self.layers)):
            if later in self.tapes and self.tapes[later].spills():
                rows = self._rows(later)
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
