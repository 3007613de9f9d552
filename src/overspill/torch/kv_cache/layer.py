"""A cache's layer stays in ordinary memory while it fits the budget, and is then evicted to pages.

Keys and values that only ever gain tokens go into a paged KV buffer. Any other large tensor, such
as an indexer's keys or recurrent state, gets a region, where the layer's own code uses it in place.
"""

import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from overspill._base.errors import NoRoomError
from overspill._base.sizes import ALIGNMENT, GRANULE, round_up
from overspill.memory.budget import Charge
from overspill.torch import compat
from overspill.torch.backends import return_freed_memory
from overspill.torch.compat import caches
from overspill.torch.compat.caches import KV_NAMES
from overspill.torch.kv_cache import strides
from overspill.torch.kv_cache.paged_buffer import KV, FetchedRows, KVRegion, PagedKVBuffer
from overspill.torch.kv_cache.pool import KVPool
from overspill.torch.kv_cache.write_back import ATTENTION_OVERRIDES, WriteBack
from overspill.torch.patches import Patch
from overspill.torch.storage import is_plain, ordinary_bytes, span, tensors_in
from overspill.torch.weights import pointers

_GROWTH_RESERVED = 16

_Path = tuple[Any, ...]
"""A path names a layer's tensor by attribute and key. `KV_NAMES` stands for keys and values."""

_owners: weakref.WeakKeyDictionary[Any, tuple[weakref.ref["PagedLayer"], KVPool]]
_owners = weakref.WeakKeyDictionary()
"""This says what gave each layer its buffer. A layer may outlive its cache and its `PagedLayer`."""


class PagedLayer:
    """It places one layer's tensors. If someone replaces them, it finds them off their pages.

    A buffer costs the host nearly as much for each token as the layer's compute, which only a busy
    link hides. So a layer gets one as late as it can.
    """

    def __init__(self, kv_pool: KVPool, layers: list[Any], index: int, *, in_place: bool) -> None:
        """With `in_place`, attention reads the layer without `update`, so it keeps its strides."""
        self.layer = layers[index]
        self.buffer: PagedKVBuffer | None = None
        self.write_backs: list[WriteBack] = []
        self.allowed = GRANULE
        """Keys and values may take this much ordinary memory before `place_kv` is due."""
        self.captures = self._first_captures = pointers.captures
        """This is the count at the latest update. No earlier graph may use keys and values."""
        kind = type(self.layer)
        self._may_buffer = caches.only_appends(kind) and not in_place
        self._is_simple = self._may_buffer and kind in caches.SIMPLE_LAYERS
        self.has_others = caches.is_pageable_layer(kind) and not self._is_simple
        self._kv_pool, self._pool, self._layers = kv_pool, kv_pool.pool, layers
        self._name = f"KV cache, layer {index}"
        self._regions: dict[_Path, KVRegion] = {}
        self._charges: dict[_Path, Charge] = {}

    def regions(self) -> list[KVRegion]:
        return [*self._regions.values(), *([self.buffer.region] if self.buffer else ())]

    def place(self, *, may_stay: bool = True, is_ours: bool = False) -> None:
        """Place every tensor anew. With `is_ours`, whoever else holds them has given them up."""
        charges_before, self.write_backs = len(self._charges), []
        self.place_kv(may_stay=may_stay)
        self.write_back(may_stay=may_stay, is_ours=is_ours)
        if len(self._charges) < charges_before:
            return_freed_memory(self._pool.device)

    def evict(self) -> None:
        if self._charges:
            self.place(may_stay=False)

    def place_kv(self, *, may_stay: bool = True) -> None:
        """Count keys and values against the budget if there is room, or start to evict them."""
        buffer, self.buffer, self.allowed = self.buffer, None, GRANULE
        was_counted = self._charges.pop(KV_NAMES, None) is not None
        if not (self._may_buffer and (kv := self._own_kv()) and self._may_page(kv)):
            return
        if buffer is None or not buffer.rows_of(kv):
            if any(map(_overlaps, kv)):  # no copy could be given such strides again
                return
            nbytes = sum(tensor.untyped_storage().nbytes() for tensor in kv)
            if not buffer and (nbytes <= GRANULE or (may_stay and self._charge(KV_NAMES, nbytes))):
                self.allowed = round_up(nbytes, GRANULE)
                return
            try:
                if buffer is None or buffer.region.is_viewed() or not buffer.fits(kv, 0):
                    buffer = None  # first, so that its pages can be the new one's
                    buffer = self._new_buffer(kv)
                buffer.make_room(kv[0].shape[2], resident=may_stay)
            except NoRoomError as error:
                self._pool.warn_full("KV cache", error)
                return
            self._plan_write_backs(buffer.take_rows(range(kv[0].shape[2])), is_copied=False)
            if was_counted:  # the layers before it have been freed by now
                return_freed_memory(self._pool.device)
        self.buffer, self.allowed = buffer, 0

    def restride(self) -> None:
        """Lay out keys and values as they would be unpaged, on the buffer's pages if possible.

        They are then no rows of the buffer, so the next update is the layer's own.
        """
        attributes, names = vars(self.layer), strides.paged_names(self.layer)
        if not names or self._pool.backend.is_capturing():  # a copy would be recorded, and not made
            for name in names:
                delattr(attributes[name], strides.LAYOUT)
            return
        self._cancel_kv_write_backs()
        _synchronize(self._pool.device)  # the caller knows of no copy, and may be on any stream
        copies = [strides.unpaged_copy(attributes[name]) for name in names]
        sizes = (round_up(copy.untyped_storage().nbytes(), ALIGNMENT) for copy in copies)
        *starts, end = itertools.accumulate(sizes, initial=0)
        attributes.update(zip(names, copies, strict=True))
        try:
            if region := self._empty_region((copies[0], copies[-1]), end):
                attributes.update(zip(names, map(region.copy_in, copies, starts), strict=True))
        except NoRoomError as error:
            self._pool.warn_full("KV cache", error)
        _synchronize(self._pool.device)

    def write_back(self, *, may_stay: bool = True, is_ours: bool = False) -> None:
        """Evict the tensors that have no room, now that they are not in use, unless held."""
        if not self._pool.is_usable():
            return
        if any(each.is_stale() for each in self.write_backs):
            self.write_backs = []
            self.place_kv(may_stay=may_stay)
        if self.has_others and (is_ours or self._first_captures == pointers.captures):
            self._place_others(may_stay=may_stay)
        due = self.write_backs
        if not is_ours:
            if self.captures != pointers.captures:
                return
            due = [w for w in due if not pointers.is_kept(w.owner[w.key].untyped_storage())]
        for each in due:
            each.copy_unless_clean(self._pool.budget.counters)
        for each in due:
            each.owner[each.key] = each.backing
        done = [each for each in due if is_ours or not each.undo_if_held()]
        self.write_backs = [each for each in self.write_backs if each not in done]

    def prefetch(self) -> FetchedRows | None:
        kv = self._own_kv() if self.buffer and self.captures == pointers.captures else None
        return self.buffer.prefetch(kv) if kv and self.buffer else None

    def begin_update(self, new: KV) -> range | None:
        """Return the layer's rows in its buffer, if the new tokens can follow them there."""
        self._cancel_kv_write_backs()
        self.captures = pointers.captures
        if not (self.buffer and _is_bufferable(*new) and self._may_page(new)):
            return None
        rows = (kv := self._own_kv()) and self.buffer.rows_of(kv)
        if not rows or not self.buffer.fits(new, rows.stop):
            return None
        try:
            self.buffer.make_room(rows.stop + new[0].shape[2])
        except NoRoomError:
            return None
        return rows

    def append(self, rows: range, fetched: FetchedRows | None, new: KV) -> KV:
        """Do what the layer's own `update` does."""
        assert self.buffer is not None
        whole, count = self.buffer.gather(rows, fetched, new), new[0].shape[2]
        returned, kept = caches.lengths_after_update(self.layer, len(rows), count)
        vars(self.layer).update(zip(KV_NAMES, _last_tokens(whole, kept), strict=True))
        live = range(rows.stop + count - kept, rows.stop + count)
        # A window slides back to the start once it has left its own length behind. A view from
        # before this update must stop being the cache, as it does after `torch.cat`.
        if live.start > kept or self.buffer.region.is_viewed():
            self.place_kv()
        else:
            self.buffer.write(rows.stop, new)
            self._plan_write_backs(self.buffer.views(live), is_copied=True)
        return _last_tokens(whole, returned)

    def outside_bytes(self) -> int:
        """Return the bytes that are neither on pages nor counted, beyond what any layer may use."""
        if self._is_simple and not self.write_backs:
            keys, values = map(vars(self.layer).get, KV_NAMES)
            if keys is None or values is None or keys.nbytes + values.nbytes <= self.allowed:
                return 0
            if self.buffer and self.buffer.region.holds(keys):
                return 0
        regions, tensors = self.regions(), tensors_in(vars(self.layer).values())
        outside = (t for t in tensors if not (is_plain(t) and any(r.holds(t) for r in regions)))
        allowed = sum(each.nbytes for each in self._charges.values()) + GRANULE * self.has_others
        return max(0, ordinary_bytes(outside, self._pool.device) - allowed)

    def _own_kv(self) -> KV | None:
        keys, values = map(vars(self.layer).get, KV_NAMES)
        if keys is None or values is None:
            return None
        return (keys, values) if _is_bufferable(keys, values) else None

    def _empty_region(self, kv: KV, nbytes: int) -> KVRegion | None:
        """Return a buffer's region of that size that nothing views, if pages can still be had."""
        buffer, self.buffer = self.buffer, None
        if buffer and (buffer.region.is_viewed() or nbytes > buffer.region.buffer.capacity):
            buffer = None
        if self._pool.is_usable():
            buffer = buffer or self._new_buffer(kv, nbytes)
            buffer.region.grow(nbytes)
        if buffer is None or nbytes > buffer.region.buffer.size:
            return None
        self.buffer, self.allowed, buffer.end = buffer, 0, 0
        return buffer.region

    def _new_buffer(self, kv: KV, least: int = 0) -> PagedKVBuffer:
        self._kv_pool.patches.add(_PROPERTIES)
        if self._pool.device.type == "cuda":
            self._pool.patches.add(ATTENTION_OVERRIDES)
        _owners[self.layer] = weakref.ref(self), self._kv_pool
        return PagedKVBuffer(self._kv_pool, kv, self._count_layers(), self._name, least)

    def _plan_write_backs(self, views: KV, *, is_copied: bool) -> None:
        for name, view in zip(KV_NAMES, views, strict=True):
            strides.record_layout(view, vars(self.layer)[name])
            self.write_backs.append(WriteBack(vars(self.layer), name, view, is_copied=is_copied))

    def _cancel_kv_write_backs(self) -> None:
        self.write_backs = [each for each in self.write_backs if each.key not in KV_NAMES]

    def _place_others(self, *, may_stay: bool) -> None:
        regions, self._regions = self._regions, {}
        charges = {path: self._charges.pop(path) for path in self._charges.keys() - {KV_NAMES}}
        for path, owner, key in self._others():
            tensor, region = owner[key], regions.pop(path, None)
            is_planned = any(each.owner is owner and each.key == key for each in self.write_backs)
            if region and (is_planned or region.holds(tensor)):
                self._regions[path] = region
                continue
            if (nbytes := tensor.untyped_storage().nbytes()) <= GRANULE or _overlaps(tensor):
                continue
            if may_stay and path in charges and nbytes <= charges[path].nbytes:
                self._charges[path] = charges[path]
                continue
            charges.pop(path, None)
            if may_stay and region is None and self._charge(path, nbytes):
                continue
            try:
                needed = span(tensor) + ALIGNMENT
                if region is None or region.is_viewed() or needed > region.buffer.capacity:
                    region = None  # first, so that its pages can be the new one's
                    capacity = _GROWTH_RESERVED * nbytes
                    region = KVRegion(self._kv_pool, capacity, self._count_layers(), self._name)
                backing = region.view_like(tensor, resident=may_stay)
                self.write_backs.append(WriteBack(owner, key, backing))
                self._regions[path] = region
            except NoRoomError as error:
                self._pool.warn_full("KV cache", error)

    def _others(self) -> Iterator[tuple[_Path, dict[Any, Any], Any]]:
        """Yield the tensors that go in no buffer, each as its path, its dict and its key there."""
        attributes = vars(self.layer)
        for name, value in list(attributes.items()):
            if isinstance(value, dict):
                keys = [key for key, each in value.items() if self._is_pageable(each)]
                yield from (((name, key), value, key) for key in keys)
            elif not (self._may_buffer and name in KV_NAMES) and self._is_pageable(value):
                yield (name,), attributes, name

    def _is_pageable(self, value: object) -> bool:
        is_here = isinstance(value, torch.Tensor) and value.device == self._pool.device
        return is_here and _holds_plain_data(value)

    def _charge(self, path: _Path, nbytes: int) -> bool:
        if charge := self._kv_pool.charge(round_up(nbytes, GRANULE), self._count_layers()):
            self._charges[path] = charge
        return charge is not None

    def _count_layers(self) -> int:
        """Return how many divide the room: the layers with keys and values, or else all."""
        return sum(caches.only_appends(type(layer)) for layer in self._layers) or len(self._layers)

    def _may_page(self, kv: KV) -> bool:
        return kv[0].device == kv[1].device == self._pool.device and self._pool.is_usable()


@compat.untraced
def _restride(layer: Any) -> None:
    if layer not in _owners:  # it was given another layer's `vars`
        for name in strides.paged_names(layer):
            vars(layer)[name] = strides.unpaged_copy(vars(layer)[name])
        return
    owner, kv_pool = _owners[layer]
    with kv_pool.pool.lock:
        (owner() or PagedLayer(kv_pool, [layer], 0, in_place=False)).restride()


_PROPERTIES = Patch(functools.partial(strides.add_properties, _restride))


def _holds_plain_data(tensor: Any) -> bool:
    return is_plain(tensor) and tensor.numel() > 0 and not tensor.requires_grad


def _is_bufferable(keys: torch.Tensor, values: torch.Tensor) -> bool:
    are_plain = _holds_plain_data(keys) and _holds_plain_data(values)
    return are_plain and keys.dim() == values.dim() == 4 and keys.shape[2] == values.shape[2]


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _overlaps(tensor: torch.Tensor) -> bool:
    return span(tensor) < tensor.nbytes


def _last_tokens(kv: KV, count: int) -> KV:
    start = kv[0].shape[2] - count
    return (kv[0][:, :, start:], kv[1][:, :, start:]) if start else kv
