"""One layer's keys and values, a row for each token, so that growing only adds pages."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from overspill._base.sizes import GIB, round_up
from overspill.memory import tracing
from overspill.torch import compat
from overspill.torch.copy_streams import Transfer
from overspill.torch.kv_cache.pool import Tapes
from overspill.torch.kv_cache.region import Region

Pair = tuple[torch.Tensor, torch.Tensor]
"""Keys and values, each `[batch, head, token, width]`."""

_TOKENS_RESERVED = 1 << 18
_MOST_RESERVED = 32 * GIB
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class _Field(NamedTuple):
    """Where the keys or the values lie in a row."""

    offset: int
    batch: int
    heads: int
    width_bytes: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor, offset: int) -> _Field:
        batch, heads, _, width = tensor.shape
        return cls(offset, batch, heads, width * tensor.itemsize, tensor.dtype)

    @property
    def end(self) -> int:
        return round_up(self.offset + self.batch * self.heads * self.width_bytes, 16)


class Fetched(NamedTuple):
    rows: range
    contents: torch.Tensor
    transfer: Transfer


def _fields_of(keys: torch.Tensor, values: torch.Tensor) -> tuple[_Field, _Field]:
    first = _Field.of(keys, 0)
    return first, _Field.of(values, first.end)


class Tape(Region):
    def __init__(self, tapes: Tapes, pair: Pair, layers: int, name: str, least: int = 0) -> None:
        self.end = 0
        """Rows up to here are in use."""
        self._fields = _fields_of(*pair)
        self._row = self._fields[1].end
        # Copies go by the widest word, which is several times faster.
        self._word = _WORDS[math.gcd(8, *(field.width_bytes for field in self._fields))]
        capacity = min(self._row * _TOKENS_RESERVED, _MOST_RESERVED)
        capacity = max(capacity, 2 * self._row * pair[0].shape[2], least)
        super().__init__(tapes, capacity, layers, name)

    def fits(self, pair: Pair, start: int) -> bool:
        end = (start + pair[0].shape[2]) * self._row
        return _fields_of(*pair) == self._fields and end <= self.buffer.capacity

    def rows_of(self, pair: Pair) -> range | None:
        """If the pair is `views`, or was cut from them along the tokens."""
        start = (compat.address_for_reading(pair[0]) - self.buffer.address) // self._row
        rows = range(start, start + pair[0].shape[2])
        if not 0 <= start <= rows.stop <= self.end or _fields_of(*pair) != self._fields:
            return None
        for tensor, field in zip(pair, self._fields, strict=True):
            address = self.buffer.address + start * self._row + field.offset
            where = (compat.address_for_reading(tensor), tensor.stride())
            if where != (address, self._strides(field, field.dtype)):
                return None
        return rows if pair[1].shape[2] == len(rows) else None

    def views(self, rows: range) -> Pair:
        keys, values = (self._view(self._as(f.dtype), f, rows) for f in self._fields)
        return keys, values

    def make_room(self, rows: int, *, resident: bool = True) -> None:
        self.grow(rows * self._row, resident=resident)

    def take_rows(self, rows: range) -> Pair:
        """Make these the last rows in use, and return their views, for the caller to fill."""
        self.forget_addresses()
        self.end = rows.stop
        if self.tapes.annex.is_traced:
            self._note_use(rows, tracing.UseFlags.WRITTEN)
        return self.views(rows)

    def write(self, start: int, pair: Pair) -> None:
        homes = self.take_rows(range(start, start + pair[0].shape[2]))
        for home, tensor in zip(homes, pair, strict=True):
            home.copy_(tensor)

    def spills(self) -> bool:
        return self.end * self._row > self.buffer.fast_bytes

    def fetch(self, rows: range) -> Fetched | None:
        """Start to copy those that are spilled, as they lie."""
        rows = rows[max(0, self.buffer.fast_bytes // self._row - rows.start) :]
        if not rows:
            return None
        home = self._as(torch.uint8)[rows.start * self._row : rows.stop * self._row]
        copy = torch.empty_like(home)
        return Fetched(rows, copy.view(self._word), self.tapes.annex.fetch([(copy, home)]))

    def gather(self, rows: range, fetched: Fetched | None, new: Pair) -> Pair:
        """The rows and then the new ones, just as `torch.cat` lays them out for an ordinary cache.

        An attention kernel may choose its order of summing by the strides.
        """
        pieces = [(self._as(self._word), rows)]
        if fetched and rows.start <= fetched.rows.start and rows.stop == fetched.rows.stop:
            fetched.transfer.finish()
            at_home = rows[: len(rows) - len(fetched.rows)]
            pieces = [(pieces[0][0], at_home), (fetched.contents, range(len(fetched.rows)))]
        if self.tapes.annex.is_traced:
            self._note_use(pieces[0][1], tracing.UseFlags.READ)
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

    def _note_use(self, rows: range, how: tracing.UseFlags) -> None:
        tracing.use(self.buffer.address + rows.start * self._row, len(rows) * self._row, how)

    def _strides(self, field: _Field, dtype: torch.dtype) -> tuple[int, ...]:
        width = field.width_bytes // dtype.itemsize
        return field.heads * width, width, self._row // dtype.itemsize, 1

    def _view(self, memory: torch.Tensor, field: _Field, rows: range) -> torch.Tensor:
        strides = self._strides(field, memory.dtype)
        offset = (rows.start * self._row + field.offset) // memory.itemsize
        return memory.as_strided((field.batch, field.heads, len(rows), strides[1]), strides, offset)
