"""Where one layer of a cache is: in ordinary memory while it fits, and then on pages.

Keys and values that only ever gain tokens go on a tape. Any other large tensor, such as an
indexer's keys or recurrent state, gets a region, where the layer's own code uses it in place.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from transformers import cache_utils

from overspill._base.errors import NoRoomError
from overspill._base.sizes import ALIGNMENT, GRANULE, round_up
from overspill.memory.budget import Charge
from overspill.torch import compat, pointers
from overspill.torch.backends import return_freed_memory
from overspill.torch.kv_cache import strides
from overspill.torch.kv_cache.moves import Move, override_attention
from overspill.torch.kv_cache.paged_buffer import Fetched, Pair, Tape
from overspill.torch.kv_cache.pool import Tapes
from overspill.torch.kv_cache.prefetch import Prefetch
from overspill.torch.kv_cache.region import Region
from overspill.torch.storage import is_plain, ordinary_bytes, span, tensors_in

_SIMPLE = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
"""They hold only keys and values, and return and keep the last so many tokens."""
_PAIR = strides.PAIR
_GROWTH_RESERVED = 16

_Slot = tuple[Any, ...]
"""Names a tensor of a layer: an attribute, and a key if that is a dict. `_PAIR` names the two."""

_taped: weakref.WeakKeyDictionary[Any, tuple[weakref.ref[PagedLayer], Tapes]]
_taped = weakref.WeakKeyDictionary()
"""What put each layer on a tape. A layer may outlive its cache, and so its `PagedLayer`."""


def _is_paged(kind: type) -> bool:
    """Nothing is known of a class from elsewhere, and a static layer must keep its addresses."""
    kinds = (cache_utils.DynamicLayer, cache_utils.LinearAttentionLayer)
    is_known = kind.__module__.startswith("transformers.") and issubclass(kind, kinds)
    return is_known and not issubclass(kind, cache_utils.StaticLayer)


def _only_appends(kind: type) -> bool:
    if kind in _SIMPLE:
        return True
    definer = next((base for base in kind.__mro__ if "update" in vars(base)), None)
    return _is_paged(kind) and definer in _SIMPLE


def pair_in(layer: Any) -> Pair | None:
    """Its keys and values, if they can go on a tape."""
    if not _only_appends(type(layer)):
        return None
    keys, values = map(vars(layer).get, _PAIR)
    if keys is None or values is None:
        return None
    return (keys, values) if _can_be_paged((keys, values)) else None


def _can_be_paged(pair: Pair) -> bool:
    keys, values = pair
    if not (is_plain(keys) and is_plain(values) and keys.dim() == values.dim() == 4):
        return False
    is_filled = keys.shape[2] == values.shape[2] and keys.numel() > 0 and values.numel() > 0
    return is_filled and not (keys.requires_grad or values.requires_grad)


class PagedLayer:
    """Whoever replaces a layer's tensors is obeyed: they are found to be off their pages.

    For each token, a tape costs the host nearly what its layer does, which only the link hides.
    """

    def __init__(
        self, source: Tapes, layers: list[Any], index: int, *, is_read_directly: bool
    ) -> None:
        self.layer = layers[index]
        self.tape: Tape | None = None
        self.moves: list[Move] = []
        self.allowed = GRANULE
        """What keys and values may take of ordinary memory before `place_pair` is due."""
        self.captures = self._first_captures = pointers.captures
        """As of the latest update, after which no earlier graph may use keys and values."""
        self._may_tape = _only_appends(type(self.layer)) and not is_read_directly
        self.has_others = _is_paged(type(self.layer)) and not (
            self._may_tape and type(self.layer) in _SIMPLE
        )
        self._source, self._layers = source, layers
        self._name = f"KV cache, layer {index}"
        self._regions: dict[_Slot, Region] = {}
        self._claims: dict[_Slot, tuple[Charge, int]] = {}

    def regions(self) -> list[Region]:
        return [*self._regions.values(), *([self.tape] if self.tape else ())]

    def place(self, *, may_stay: bool = True, is_ours: bool = False) -> None:
        """With `is_ours`, whoever else holds its tensors has given them up."""
        was_counted, self.moves = len(self._claims), []
        self.place_pair(may_stay=may_stay)
        self.settle(may_stay=may_stay, is_ours=is_ours)
        if len(self._claims) < was_counted:
            return_freed_memory(self._source.annex.device)

    def give_way(self) -> None:
        if self._claims:
            self.place(may_stay=False)

    def place_pair(self, *, may_stay: bool = True) -> None:
        """Count keys and values against the budget if there is room, or start to move them."""
        tape, self.tape, self.allowed = self.tape, None, GRANULE
        was_counted = self._claims.pop(_PAIR, None) is not None
        pair = pair_in(self.layer) if self._may_tape else None
        if pair is None or not self._may_page(*pair):
            return
        if tape is None or not tape.rows_of(pair):
            if any(map(_overlaps, pair)):  # no copy could be given such strides again
                return
            nbytes = sum(tensor.untyped_storage().nbytes() for tensor in pair)
            if tape is None and (nbytes <= GRANULE or (may_stay and self._claim(_PAIR, nbytes))):
                self.allowed = round_up(nbytes, GRANULE)
                return
            try:
                if tape is None or tape.is_viewed() or not tape.fits(pair, 0):
                    tape = None  # first, so that its pages can be the new one's
                    tape = self._new_tape(pair)
                tape.make_room(pair[0].shape[2], resident=may_stay)
            except NoRoomError as error:
                self._source.annex.warn_full("KV cache", error)
                return
            self._start_moves(tape.take_rows(range(pair[0].shape[2])))
            if was_counted:  # the layers before it have been freed by now
                return_freed_memory(self._source.annex.device)
        self.tape, self.allowed = tape, 0

    def restride(self) -> None:
        """Lay out keys and values as they would be unpaged, on the tape's pages if it can.

        They are then no rows of the tape, so the next update is the layer's own.
        """
        annex, attributes = self._source.annex, vars(self.layer)
        names = [name for name in _PAIR if strides.is_tape_view(attributes.get(name))]
        if not names or annex.backend.is_capturing():  # a copy would be recorded, and not made
            for name in names:
                strides.forget_layout(attributes[name])
            return
        self.moves = [move for move in self.moves if move.key not in _PAIR]
        _synchronize(annex.device)  # the caller knows of no copy, and may be on any stream
        copies = [strides.unpaged_copy(attributes[name]) for name in names]
        sizes = (round_up(copy.untyped_storage().nbytes(), ALIGNMENT) for copy in copies)
        *starts, end = itertools.accumulate(sizes, initial=0)
        attributes.update(zip(names, copies, strict=True))
        try:
            if tape := self._empty_tape((copies[0], copies[-1]), end):
                attributes.update(zip(names, map(tape.copy_in, copies, starts), strict=True))
        except NoRoomError as error:
            annex.warn_full("KV cache", error)
        _synchronize(annex.device)

    def settle(self, *, may_stay: bool = True, is_ours: bool = False) -> None:
        """Its tensors are no longer in use. Move those that have no room, unless they are held."""
        if not self._source.annex.is_usable():
            return
        if self.moves and any(move.is_replaced() for move in self.moves):
            self.moves = []
            self.place_pair(may_stay=may_stay)
        if self.has_others and (is_ours or self._first_captures == pointers.captures):
            self._place_others(may_stay=may_stay)
        moves = self.moves
        if not is_ours:
            if self.captures != pointers.captures:
                return
            moves = [move for move in moves if not move.is_address_kept()]
        for move in moves:
            move.copy(self._source.annex)
        for move in moves:
            move.switch()
        done = [move for move in moves if is_ours or not move.undo_if_held()]
        self.moves = [move for move in self.moves if move not in done]

    def prefetch(self) -> Prefetch | None:
        pair = pair_in(self.layer) if self.captures == pointers.captures else None
        return Prefetch.start(self.tape, pair) if pair and self.tape else None

    def begin_update(self, new: Pair) -> range | None:
        """Return its rows on the tape, if the new ones can follow them there."""
        self.moves = [move for move in self.moves if move.key not in _PAIR]
        self.captures = pointers.captures
        if not (self.tape and _can_be_paged(new) and self._may_page(*new)):
            return None
        rows = (pair := pair_in(self.layer)) and self.tape.rows_of(pair)
        if not rows or not self.tape.fits(new, rows.stop):
            return None
        try:
            self.tape.make_room(rows.stop + new[0].shape[2])
        except NoRoomError:
            return None
        return rows

    def extend(self, rows: range, fetched: Fetched | None, new: Pair) -> Pair:
        """Do what the layer's `update` does."""
        layer, tape, count = self.layer, self.tape, new[0].shape[2]
        assert tape is not None
        whole = tape.gather(rows, fetched, new)
        returned, kept = _lengths_after(layer, len(rows), count)
        vars(layer)["keys"], vars(layer)["values"] = _last(whole, kept)
        live = range(rows.stop + count - kept, rows.stop + count)
        # A window slides back to the start once it has left its own length behind. A view from
        # before this update must stop being the cache, as it does after `torch.cat`.
        if live.start > kept or tape.is_viewed():
            del tape
            self.place_pair()
        else:
            tape.write(rows.stop, new)
            self._start_moves(tape.views(live))
            for move in self.moves[-2:]:
                move.note_copied()
        return _last(whole, returned)

    def outside_bytes(self) -> int:
        """What is neither on pages nor counted, beyond what any layer may have."""
        is_pair_placed = self._may_tape and not self.moves and self._is_pair_placed()
        if is_pair_placed and type(self.layer) in _SIMPLE:
            return 0
        regions = self.regions()
        tensors = tensors_in(vars(self.layer).values())
        outside = (t for t in tensors if not (is_plain(t) and any(r.holds(t) for r in regions)))
        allowed = sum(nbytes for _, nbytes in self._claims.values()) + GRANULE * self.has_others
        return max(0, ordinary_bytes(outside, self._source.annex.device) - allowed)

    def _is_pair_placed(self) -> bool:
        keys, values = map(vars(self.layer).get, _PAIR)
        if keys is None or values is None:
            return True
        return self.tape.holds(keys) if self.tape else keys.nbytes + values.nbytes <= self.allowed

    def _empty_tape(self, pair: Pair, nbytes: int) -> Tape | None:
        """Return a tape of that size that nothing views, unless no pages can be had any more."""
        tape, self.tape = self.tape, None
        if tape and (tape.is_viewed() or nbytes > tape.buffer.capacity):
            tape = None
        if self._source.annex.is_usable():
            tape = tape or self._new_tape(pair, nbytes)
            tape.grow(nbytes)
        if tape and nbytes <= tape.buffer.size:
            self.tape, self.allowed, tape.end = tape, 0, 0
        return self.tape

    def _new_tape(self, pair: Pair, least: int = 0) -> Tape:
        strides.install(_restride)
        _taped[self.layer] = weakref.ref(self), self._source
        return Tape(self._source, pair, self._share_among(), self._name, least)

    def _start_moves(self, homes: Pair) -> None:
        if homes[0].is_cuda:
            override_attention()
        owner = vars(self.layer)
        for name, home in zip(_PAIR, homes, strict=True):
            strides.record_layout(home, owner[name])
            self.moves.append(Move(owner, name, home))

    def _place_others(self, *, may_stay: bool) -> None:
        regions, self._regions = self._regions, {}
        claims = {slot: self._claims.pop(slot) for slot in list(self._claims) if slot != _PAIR}
        for slot, owner, key in self._others():
            tensor, region = owner[key], regions.pop(slot, None)
            is_moving = any(move.owner is owner and move.key == key for move in self.moves)
            if region and (is_moving or region.holds(tensor)):
                self._regions[slot] = region
                continue
            if (nbytes := tensor.untyped_storage().nbytes()) <= GRANULE or _overlaps(tensor):
                continue
            if may_stay and slot in claims and nbytes <= claims[slot][1]:
                self._claims[slot] = claims[slot]
                continue
            claims.pop(slot, None)
            if may_stay and region is None and self._claim(slot, nbytes):
                continue
            try:
                if region is None or region.is_viewed() or not _fits(tensor, region):
                    region = None  # first, so that its pages can be the new one's
                    capacity = _GROWTH_RESERVED * nbytes
                    region = Region(self._source, capacity, self._share_among(), self._name)
                self.moves.append(Move(owner, key, region.view_like(tensor, resident=may_stay)))
                self._regions[slot] = region
            except NoRoomError as error:
                self._source.annex.warn_full("KV cache", error)

    def _others(self) -> Iterator[tuple[_Slot, dict[Any, Any], Any]]:
        """The tensors that are for no tape, each as the dict that holds it and its key there."""
        attributes = vars(self.layer)
        for name, value in list(attributes.items()):
            if isinstance(value, dict):
                keys = [key for key, each in value.items() if self._is_pageable(each)]
                yield from (((name, key), value, key) for key in keys)
            elif not (self._may_tape and name in _PAIR) and self._is_pageable(value):
                yield (name,), attributes, name

    def _is_pageable(self, value: object) -> bool:
        if not (isinstance(value, torch.Tensor) and is_plain(value) and value.numel()):
            return False
        return not value.requires_grad and value.device == self._source.annex.device

    def _claim(self, slot: _Slot, nbytes: int) -> bool:
        nbytes = round_up(nbytes, GRANULE)
        if claim := self._source.claim(nbytes, self._share_among()):
            self._claims[slot] = claim, nbytes
        return claim is not None

    def _share_among(self) -> int:
        """The layers with keys and values divide the room, or else all do."""
        return sum(_only_appends(type(layer)) for layer in self._layers) or len(self._layers)

    def _may_page(self, *tensors: torch.Tensor) -> bool:
        annex = self._source.annex
        return all(tensor.device == annex.device for tensor in tensors) and annex.is_usable()


@compat.untraced
def _restride(layer: Any) -> None:
    if layer not in _taped:  # it was given another layer's `vars`
        for name in _PAIR:
            if strides.is_tape_view(view := vars(layer).get(name)):
                vars(layer)[name] = strides.unpaged_copy(view)
        return
    owner, source = _taped[layer]
    with source.annex.lock:
        (owner() or PagedLayer(source, [layer], 0, is_read_directly=False)).restride()


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _overlaps(tensor: torch.Tensor) -> bool:
    return span(tensor) < tensor.nbytes


def _fits(tensor: torch.Tensor, region: Region) -> bool:
    return span(tensor) + ALIGNMENT <= region.buffer.capacity


def _lengths_after(layer: Any, before: int, count: int) -> tuple[int, int]:
    """How many tokens the layer returns and keeps, by its own code run on tensors with no data."""
    attributes = vars(layer)
    attributes["keys"] = attributes["values"] = torch.empty(0, 0, before, 0, device="cpu")
    new = torch.empty(0, 0, count, 0, device="cpu")
    returned, _ = layer.update(new, new)
    return returned.shape[2], attributes["keys"].shape[2]


def _last(pair: Pair, count: int) -> Pair:
    start = pair[0].shape[2] - count
    return (pair[0][:, :, start:], pair[1][:, :, start:]) if start else pair
