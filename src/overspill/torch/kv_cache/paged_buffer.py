"""A paged KV buffer stores a layer with a row for each token, so that growing only adds pages."""

import math
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from overspill._base.sizes import ALIGNMENT, GIB, GRANULE, round_up
from overspill.memory import tracing
from overspill.torch import compat
from overspill.torch.auxiliary_pool import Keepalive
from overspill.torch.compat.caches import without_subclasses
from overspill.torch.copy_streams import PendingCopy
from overspill.torch.kv_cache.pool import KVPool
from overspill.torch.storage import bytes_at, bytes_of, span, view_on
from overspill.torch.weights import pointers

KV = tuple[torch.Tensor, torch.Tensor]
"""These are keys and values, each of shape `[batch, head, token, width]`."""

_TOKENS_RESERVED = 1 << 18
_MOST_RESERVED = 32 * GIB
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_GETTERS = [getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")]
_READS_NO_DATA = {*_GETTERS, torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel}


class KVRegion:
    """A region is a growing range of pages, which knows whether any tensor still views it."""

    def __init__(self, kv_pool: KVPool, capacity: int, layers: int, name: str) -> None:
        """It may keep resident an even share among so many layers."""
        self.kv_pool, self._layers = kv_pool, layers
        self.buffer, self._keepalive = kv_pool.allocate(round_up(capacity, GRANULE))
        self._storages: weakref.WeakSet[Keepalive] = weakref.WeakSet()
        self._by_dtype: dict[torch.dtype, torch.Tensor] = {}
        self._own_references = 0
        tracing.name(self.buffer.address, self.buffer.capacity, name, tracing.NameKind.CACHE)

    def is_viewed(self, but_for: int = 0) -> bool:
        """Return whether more than so many tensors view it."""
        if not self._by_dtype:
            return bool(self._storages)
        return len(self._storages) > 1 or self._references() > self._own_references + but_for

    def is_address_kept(self) -> bool:
        """Return whether the program has asked for an address in it since `forget_addresses`."""
        memory = self._by_dtype.get(torch.uint8)
        return memory is not None and pointers.is_kept(memory.untyped_storage())

    def forget_addresses(self) -> None:
        if self.is_address_kept():
            self._by_dtype = {}

    def holds(self, tensor: torch.Tensor) -> bool:
        return 0 <= compat.address_for_reading(tensor) - self.buffer.address < self.buffer.size

    def grow(self, nbytes: int, *, resident: bool = True) -> None:
        if nbytes > self.buffer.size:
            self._by_dtype = {}
            self.kv_pool.grow(self.buffer, nbytes, self._layers if resident else 0)

    def view_like(self, tensor: torch.Tensor, *, resident: bool) -> torch.Tensor:
        """Return a view with the tensor's strides and alignment, which can decide a sum's order."""
        offset = int(tensor.storage_offset()) % (ALIGNMENT // tensor.itemsize)
        self.grow(offset * tensor.itemsize + span(tensor), resident=resident)
        return self.memory(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)

    def copy_in(self, tensor: torch.Tensor, start: int) -> torch.Tensor:
        """Copy the tensor's whole storage to that offset, and return the same view of the copy."""
        source = bytes_of(tensor.untyped_storage())
        with torch.inference_mode(False):
            return view_on(self._bytes(start, len(source)).copy_(source).untyped_storage(), tensor)

    def memory(self, dtype: torch.dtype) -> torch.Tensor:
        """Return all of the region as one flat tensor."""
        if dtype not in self._by_dtype:
            with torch.inference_mode(False):
                if not self._by_dtype:
                    self._by_dtype = {torch.uint8: self._bytes(0, self.buffer.size)}
                    self._own_references = self._references()
                if dtype is not torch.uint8:
                    self._by_dtype[dtype] = self._by_dtype[torch.uint8].view(dtype)
                    self._own_references += 1
        return self._by_dtype[dtype]

    def _bytes(self, start: int, nbytes: int) -> torch.Tensor:
        self._storages.add(keepalive := Keepalive(self._keepalive))
        return bytes_at(self.buffer.address + start, nbytes, self.kv_pool.pool.device, keepalive)

    def _references(self) -> int:
        storage = self._by_dtype[torch.uint8].untyped_storage()
        return compat.tensors_on(storage) + sys.getrefcount(storage)


class _UntouchedTensor(torch.Tensor):
    """A tensor of this class turns back into a plain one at the first use of its data.

    The version counter would miss `keys.data`, and our pages cannot carry the copy-on-write flag.
    """

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _READS_NO_DATA and (used := compat.find_tensors(cls, (args, kwargs))):
            for tensor in used:
                tensor.__class__ = torch.Tensor
            return function(*args, **kwargs or {})
        with without_subclasses():
            return function(*args, **kwargs or {})


class FetchedRows(NamedTuple):
    """This is a copy of spilled rows in ordinary memory."""

    rows: range
    contents: torch.Tensor
    pending: PendingCopy
    watched: Sequence[weakref.ref[torch.Tensor]]

    def stop_watching(self) -> bool:
        """Return whether the copy is still current."""
        untouched: list[Any] = [t for ref in self.watched if type(t := ref()) is _UntouchedTensor]
        for tensor in untouched:
            tensor.__class__ = torch.Tensor
        return len(untouched) == len(self.watched)


class _RowField(NamedTuple):
    """A field says where the keys or the values lie in a row."""

    offset: int
    batch: int
    heads: int
    width_bytes: int
    dtype: torch.dtype


def _row_layout(kv: KV) -> tuple[list[_RowField], int]:
    """Return the two fields of a row, and its size."""
    fields, end = [], 0
    for tensor in kv:
        batch, heads, _, width = tensor.shape
        fields.append(_RowField(end, batch, heads, width * tensor.itemsize, tensor.dtype))
        end = round_up(end + batch * heads * width * tensor.itemsize, 16)
    return fields, end


class PagedKVBuffer:
    def __init__(self, kv_pool: KVPool, kv: KV, layers: int, name: str, least: int = 0) -> None:
        self.end = 0
        """The rows up to here are in use."""
        self._pool = kv_pool.pool
        self._fields, self._row = _row_layout(kv)
        # Copies go by the widest word, which is several times faster.
        self._word = _WORDS[math.gcd(8, *(field.width_bytes for field in self._fields))]
        capacity = min(self._row * _TOKENS_RESERVED, _MOST_RESERVED)
        capacity = max(capacity, 2 * self._row * kv[0].shape[2], least)
        self.region = KVRegion(kv_pool, capacity, layers, name)
        self._buffer = self.region.buffer

    def fits(self, kv: KV, start: int) -> bool:
        end = (start + kv[0].shape[2]) * self._row
        return _row_layout(kv)[0] == self._fields and end <= self._buffer.capacity

    def rows_of(self, kv: KV) -> range | None:
        """Return the rows that these tensors are, if they are `views` or a slice of its tokens."""
        start = (compat.address_for_reading(kv[0]) - self._buffer.address) // self._row
        rows = range(start, start + kv[0].shape[2])
        if not 0 <= start <= rows.stop <= self.end or _row_layout(kv)[0] != self._fields:
            return None
        for tensor, field in zip(kv, self._fields, strict=True):
            address = self._buffer.address + start * self._row + field.offset
            where = (compat.address_for_reading(tensor), tensor.stride())
            if where != (address, self._strides(field, field.dtype)):
                return None
        return rows if kv[1].shape[2] == len(rows) else None

    def views(self, rows: range) -> KV:
        keys, values = (self._view(self.region.memory(f.dtype), f, rows) for f in self._fields)
        return keys, values

    def make_room(self, rows: int, *, resident: bool = True) -> None:
        self.region.grow(rows * self._row, resident=resident)

    def take_rows(self, rows: range) -> KV:
        """Make these the last rows in use, and return their views for the caller to fill."""
        self.region.forget_addresses()
        self.end = rows.stop
        self._trace(rows, tracing.UseFlags.WRITTEN)
        return self.views(rows)

    def write(self, start: int, kv: KV) -> None:
        views = self.take_rows(range(start, start + kv[0].shape[2]))
        for view, tensor in zip(views, kv, strict=True):
            view.copy_(tensor)

    def spills(self) -> bool:
        return self.end * self._row > self._buffer.fast_bytes

    def fetch(self, rows: range, watched: Sequence[torch.Tensor] = ()) -> FetchedRows | None:
        """Start to copy those of the rows that are spilled, and watch those tensors for a use."""
        rows = rows[max(0, self._buffer.fast_bytes // self._row - rows.start) :]
        if not rows:
            return None
        backing = self.region.memory(torch.uint8)[rows.start * self._row : rows.stop * self._row]
        pending = self._pool.fetch([(copy := torch.empty_like(backing), backing)])
        for tensor in watched:
            tensor.__class__ = _UntouchedTensor
        return FetchedRows(rows, copy.view(self._word), pending, list(map(weakref.ref, watched)))

    def prefetch(self, kv: KV) -> FetchedRows | None:
        """Fetch a layer's rows ahead of their use, if its two tensors are the only way to them."""
        is_shared = self.region.is_viewed(but_for=2) or any(map(compat.native_references, kv))
        if is_shared or self.region.is_address_kept() or not (rows := self.rows_of(kv)):
            return None
        return self.fetch(rows, kv)

    def gather(self, rows: range, fetched: FetchedRows | None, new: KV) -> KV:
        """Return the rows and then the new tokens, laid out as `torch.cat` would.

        An attention kernel may choose its order of summing by the strides.
        """
        pieces = [(self.region.memory(self._word), rows)]
        if fetched and rows.start <= fetched.rows.start and rows.stop == fetched.rows.stop:
            fetched.pending.wait()
            resident = rows[: len(rows) - len(fetched.rows)]
            pieces = [(pieces[0][0], resident), (fetched.contents, range(len(fetched.rows)))]
        self._trace(pieces[0][1], tracing.UseFlags.READ)
        whole = []
        for field, tensor in zip(self._fields, new, strict=True):
            batch, heads, count, width = tensor.shape
            whole.append(result := tensor.new_empty(batch, heads, len(rows) + count, width))
            words, done = result.view(self._word), 0
            for memory, part in pieces:
                if part:
                    words.narrow(2, done, len(part)).copy_(self._view(memory, field, part))
                    done += len(part)
            result.narrow(2, done, count).copy_(tensor)
        return whole[0], whole[1]

    def _trace(self, rows: range, how: tracing.UseFlags) -> None:
        if self._pool.is_traced:
            tracing.use(self._buffer.address + rows.start * self._row, len(rows) * self._row, how)

    def _strides(self, field: _RowField, dtype: torch.dtype) -> tuple[int, ...]:
        width = field.width_bytes // dtype.itemsize
        return field.heads * width, width, self._row // dtype.itemsize, 1

    def _view(self, memory: torch.Tensor, field: _RowField, rows: range) -> torch.Tensor:
        strides = self._strides(field, memory.dtype)
        offset = (rows.start * self._row + field.offset) // memory.itemsize
        return memory.as_strided((field.batch, field.heads, len(rows), strides[1]), strides, offset)
