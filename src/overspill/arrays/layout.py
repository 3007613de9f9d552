"""This module says where the elements and the chunks of an array lie in its memory, in bytes."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from overspill._base.errors import ArgumentError
from overspill._base.sizes import GRANULE, MIB
from overspill.arrays.dtypes import DType

_MOST_DIMENSIONS = 32
_CHUNKS_PER_SWEEP, _LARGEST_CHUNK = 64, 32 * MIB


class Layout(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    @classmethod
    def packed(cls, shape: tuple[int, ...], dtype: DType, offset: int = 0) -> Self:
        sizes = [max(1, length) for length in shape]
        strides = (dtype.itemsize * math.prod(sizes[axis + 1 :]) for axis in range(len(shape)))
        return cls(offset, shape, tuple(strides), dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> int:
        """Return the distance from the first byte to past the last, gaps included."""
        return _span(self._axes(), self.dtype.itemsize) if self.nbytes else 0

    @property
    def is_contiguous(self) -> bool:
        return self.span == self.nbytes

    def overlaps(self, other: Self) -> bool:
        ends = (self.offset + self.span, other.offset + other.span)
        return max(self.offset, other.offset) < min(ends)

    def pages(self, page_size: int) -> Sequence[int]:
        """Return the pages that hold an element, in order."""
        offset, shape, strides, dtype = self
        if 0 in shape:
            return ()
        if strides and strides[0] * shape[0] == math.prod(shape) * dtype.itemsize:  # It has no gap.
            return range(offset // page_size, (offset + strides[0] * shape[0] - 1) // page_size + 1)
        return _pages(offset, self._axes(), dtype.itemsize, page_size)

    def indexed(self, index: Any) -> Self:
        offset, shape, strides = self.offset, [], []
        keys = self._keys(index)
        for key, length, stride in zip(keys, self.shape, self.strides, strict=False):
            if isinstance(key, slice):
                if (chosen := range(length)[key]).step < 0:
                    raise IndexError("An array cannot be sliced backwards. Reverse a view of it.")
                offset += chosen.start * stride if chosen else 0
                shape.append(len(chosen))
                strides.append(stride * (chosen.step if len(chosen) > 1 else 1))
            elif -length <= key < length:
                offset += key % length * stride
            else:
                raise IndexError(f"The index {key} is outside an axis of length {length}.")
        shape += self.shape[len(keys) :]
        strides += self.strides[len(keys) :]
        return type(self)(offset, tuple(shape), tuple(strides), self.dtype)

    def reshaped(self, given: Any) -> Self:
        self.require_contiguous("reshape")
        shape, count = shape_of(given, least=-1), math.prod(self.shape)
        if shape.count(-1) == 1 and (known := -math.prod(shape)):
            shape = tuple(count // known if length < 0 else length for length in shape)
        if math.prod(shape) != count or -1 in shape:
            raise ArgumentError(f"The shape {given!r} does not hold the array's {count} elements.")
        return self.packed(shape, self.dtype, self.offset)

    def retyped(self, dtype: DType) -> Self:
        if dtype.itemsize == self.dtype.itemsize and not self.offset % dtype.alignment:
            return self._replace(dtype=dtype)
        self.require_contiguous("view")
        *outer, last = self.shape or (1,)
        length, rest = divmod(last * self.dtype.itemsize, dtype.itemsize)
        if rest or self.offset % dtype.alignment:
            raise ArgumentError(
                f"The array's last axis does not start and end on whole elements of {dtype}. "
                "Slice it so that it does."
            )
        return self.packed((*outer, length), dtype, self.offset)

    def require_contiguous(self, purpose: str) -> None:
        if not self.is_contiguous:
            raise ArgumentError(
                f"{purpose}() needs a contiguous array, and this slice has gaps. Slice the first "
                "axis alone, with no step."
            )

    def _axes(self) -> list[tuple[int, int]]:
        return [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] > 1]

    def _keys(self, index: Any) -> list[int | slice]:
        """Return a key for each axis. The last ones may be left out."""
        if type(index) in (int, slice) and self.shape:
            return [index]
        given = index if isinstance(index, tuple) else (index,)
        keys = [_key(key) for key in given if key is not Ellipsis]
        if len(keys) > len(self.shape) or len(given) - len(keys) > 1:
            raise IndexError(f"There are too many indices for the shape {self.shape}.")
        gap = next((at for at, key in enumerate(given) if key is Ellipsis), len(keys))
        return [*keys[:gap], *[slice(None)] * (len(self.shape) - len(keys)), *keys[gap:]]


class SweepPlan(Sequence[tuple[int, int]]):
    """A plan has the arguments of `chunks()`, and computes each chunk's offset and size."""

    def __init__(
        self, layout: Layout, rows: Any, halo: Any, reads: bool, writes: bool, stream: int | None
    ) -> None:
        layout.require_contiguous("chunks")
        if not layout.shape:
            raise ArgumentError("An array with no axes has no rows to sweep. Reshape it to (1,).")
        if halo and writes:
            raise ArgumentError(
                "Chunks with a halo overlap, so they can only be read. Add writes=False."
            )
        if not (reads or writes):
            raise ArgumentError("A sweep that neither reads nor writes does nothing. Drop one.")
        self.layout, self.reads, self.writes, self.stream = layout, reads, writes, stream
        self._row_bytes = layout.nbytes // max(1, length := layout.shape[0])
        if rows is None:  # If the default depended on the budget, so would a sum over chunks.
            size = min(_LARGEST_CHUNK, max(GRANULE, layout.nbytes // _CHUNKS_PER_SWEEP))
            rows = max(1, size * length // max(1, layout.nbytes))
        self._starts = range(0, length, _count("rows", rows, least=1))
        self.halo = _count("halo", halo, least=0)
        self.largest = min(length, self._starts.step + 2 * self.halo) * self._row_bytes

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        rows = self.rows(index)
        return self.layout.offset + rows.start * self._row_bytes, len(rows) * self._row_bytes

    def rows(self, index: int) -> range:
        start, starts = self._starts[index], self._starts
        return range(max(0, start - self.halo), min(starts.stop, start + starts.step + self.halo))


def shape_of(given: Any, least: int = 0) -> tuple[int, ...]:
    try:
        shape = tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        shape = (least - 1,)
    if min(shape, default=0) < least or len(shape) > _MOST_DIMENSIONS:
        raise ArgumentError(
            f"{given!r:.80} is not a shape. Give up to {_MOST_DIMENSIONS} whole numbers that are "
            "not negative, such as (4096, 1024)."
        )
    return shape


def _count(name: str, given: Any, *, least: int) -> int:
    if isinstance(given, bool) or not hasattr(given, "__index__") or given < least:
        raise ArgumentError(f"{name}= takes a whole number from {least} up, not {given!r:.80}.")
    return operator.index(given)


def _key(key: Any) -> int | slice:
    if isinstance(key, slice):
        return key
    has_axes = hasattr(key, "ndim") and key.ndim
    if isinstance(key, bool) or has_axes or not hasattr(key, "__index__"):
        raise IndexError(
            f"An array takes whole numbers, slices and ... as indices, not a {type(key).__name__}. "
            "Index a.numpy() or torch.from_dlpack(a) for more."
        )
    return operator.index(key)


def _span(axes: Sequence[tuple[int, int]], itemsize: int) -> int:
    return itemsize + sum((length - 1) * stride for length, stride in axes)


def _pages(offset: int, axes: Sequence[tuple[int, int]], itemsize: int, page: int) -> Sequence[int]:
    if not axes or axes[0][1] <= page:  # No gap is wide enough to hold a page.
        return range(offset // page, (offset + _span(axes, itemsize) - 1) // page + 1)
    (length, stride), *inner = axes
    starts = range(offset, offset + length * stride, stride)
    return sorted({each for start in starts for each in _pages(start, inner, itemsize, page)})
