"""Where an array's elements lie in its memory. Strides and offsets are in bytes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from overspill._base.errors import ArgumentError
from overspill.arrays.dtypes import DType

_MOST_DIMENSIONS = 32


class Layout(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    @classmethod
    def packed(cls, shape: tuple[int, ...], dtype: DType, offset: int = 0) -> Layout:
        sizes = [max(1, length) for length in shape]
        strides = (dtype.itemsize * math.prod(sizes[axis + 1 :]) for axis in range(len(shape)))
        return cls(offset, shape, tuple(strides), dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> int:
        """From the first byte to the last, gaps included."""
        return _span(self._axes(), self.dtype.itemsize) if self.nbytes else 0

    @property
    def is_contiguous(self) -> bool:
        return self.span == self.nbytes

    def overlaps(self, other: Layout) -> bool:
        ends = (self.offset + self.span, other.offset + other.span)
        return max(self.offset, other.offset) < min(ends)

    def pages(self, page_size: int) -> Sequence[int]:
        """Those that hold an element, in order."""
        offset, shape, strides, dtype = self
        if 0 in shape:
            return ()
        if strides and strides[0] * shape[0] == math.prod(shape) * dtype.itemsize:  # no gaps
            return range(offset // page_size, (offset + strides[0] * shape[0] - 1) // page_size + 1)
        return _pages(offset, self._axes(), dtype.itemsize, page_size)

    def indexed(self, index: Any) -> Layout:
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
        rest = slice(len(keys), None)
        return Layout(
            offset, (*shape, *self.shape[rest]), (*strides, *self.strides[rest]), self.dtype
        )

    def reshaped(self, given: Any) -> Layout:
        self.require_contiguous("reshape")
        shape, count = shape_of(given, least=-1), math.prod(self.shape)
        if shape.count(-1) == 1 and (known := -math.prod(shape)):
            shape = tuple(count // known if length < 0 else length for length in shape)
        if math.prod(shape) != count or -1 in shape:
            raise ArgumentError(f"The shape {given!r} does not hold the array's {count} elements.")
        return Layout.packed(shape, self.dtype, self.offset)

    def retyped(self, dtype: DType) -> Layout:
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
        return Layout.packed((*outer, length), dtype, self.offset)

    def require_contiguous(self, purpose: str) -> None:
        if not self.is_contiguous:
            raise ArgumentError(
                f"{purpose}() needs a contiguous array, and this slice has gaps. Slice the first "
                "axis alone, with no step."
            )

    def _axes(self) -> list[tuple[int, int]]:
        return [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] > 1]

    def _keys(self, index: Any) -> list[int | slice]:
        """One for each axis, but the last ones may be left out."""
        if type(index) in (int, slice) and self.shape:
            return [index]
        given = index if isinstance(index, tuple) else (index,)
        keys = [_key(key) for key in given if key is not Ellipsis]
        if len(keys) > len(self.shape) or len(given) - len(keys) > 1:
            raise IndexError(f"There are too many indices for the shape {self.shape}.")
        gap = next((at for at, key in enumerate(given) if key is Ellipsis), len(keys))
        return [*keys[:gap], *[slice(None)] * (len(self.shape) - len(keys)), *keys[gap:]]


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
    if not axes or axes[0][1] <= page:  # no gap is wide enough to hold a page
        return range(offset // page, (offset + _span(axes, itemsize) - 1) // page + 1)
    (length, stride), *inner = axes
    starts = range(offset, offset + length * stride, stride)
    return sorted({each for start in starts for each in _pages(start, inner, itemsize, page)})
