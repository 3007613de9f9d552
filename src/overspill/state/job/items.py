"""NumPy's arrays and a space's, as bytes that can be read and written where they lie."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from overspill._base.errors import ArgumentError, UnsupportedError
from overspill.arrays import access
from overspill.arrays.array import Array
from overspill.arrays.devices import Card
from overspill.arrays.dtypes import DType, dtype_of
from overspill.arrays.pager import Paged
from overspill.memory.hashing import ALIGNMENT
from overspill.state.job import values
from overspill.state.job.overlap import Footprint
from overspill.state.job.schema import ARRAY, NUMPY, Spec, footprint_of, require, row_major

Stretch = tuple[int, int]
"""Where some of an item's bytes start and end."""


class Item(ABC):
    value: Any
    spec: Spec
    ordinal: int | None = None
    """Its GPU."""
    needs_copy = False
    """Whether `opened` makes one."""
    can_be_copied = True
    """Whether a copy in plain memory can stand for it in a `load_state_dict`."""

    @property
    def is_paged(self) -> bool:
        return False

    @abstractmethod
    def opened(self, stretch: Stretch | None, *, writes: bool) -> AbstractContextManager[int]:
        """Give the address of its first byte. With a stretch, only those bytes need be there.

        Work that is queued on the GPU may still write them.
        """

    @abstractmethod
    def footprint(self) -> Footprint: ...

    def in_full(self) -> Spec:
        """With what only matters where the item is made anew and handed to the caller."""
        return self.spec

    def identity(self) -> object:
        """The same for two views of the very same elements."""
        return id(self.value)

    def can_be_written(self) -> bool:
        return not (self.needs_copy and self.spec.nbytes and self.footprint().may_repeat())


class HostItem(Item):
    def __init__(self, array: NDArray[Any], name: str) -> None:
        if (
            array.dtype.hasobject
            or not array.itemsize
            or type(array) not in (np.ndarray, np.memmap)
        ):
            raise ArgumentError(
                f"Cannot keep {name!r}: its bytes do not say all. Make it a plain array or a list."
            )
        self.value = array
        self.needs_copy = not array.flags.c_contiguous
        self.can_be_copied = type(array) is np.ndarray
        # The gaps in a slice of a mapped file may be larger than memory.
        has_strides = self.needs_copy and (self.can_be_copied or self.footprint().is_dense())
        strides = array.strides if has_strides else row_major(array.shape, array.itemsize)
        shape = (_encoded(array.dtype), array.itemsize, array.shape)
        self.spec = Spec(name, NUMPY, *shape, False, strides=strides)

    @contextlib.contextmanager
    def opened(self, stretch: Stretch | None, *, writes: bool) -> Iterator[int]:
        if not self.needs_copy:
            yield self.value.ctypes.data
            return
        index, offset = covering(self.spec, stretch)
        plain = self.value[index].copy()
        yield plain.ctypes.data - offset
        if writes:
            self.value[index] = plain

    def footprint(self) -> Footprint:
        array = self.value
        return Footprint(array.ctypes.data, array.itemsize, array.shape, array.strides)

    def can_be_written(self) -> bool:
        return bool(self.value.flags.writeable) and super().can_be_written()


class ArrayItem(Item):
    can_be_copied = False

    def __init__(self, array: Array, name: str) -> None:
        if not array._layout.is_contiguous or array._address % ALIGNMENT:
            raise ArgumentError(f"Cannot keep the slice {name!r}. Give the whole array.")
        self.value, memory = array, array._memory
        self.ordinal = memory.device.ordinal if isinstance(memory.device, Card) else None
        page_size = memory.region.page_size if isinstance(memory, Paged) else 0
        shape = (_encoded(array.dtype), array.dtype.itemsize, array.shape)
        self.spec = Spec(name, ARRAY, *shape, self.ordinal is not None, (), page_size)
        self.spec = self.spec._replace(strides=row_major(array.shape, array.dtype.itemsize))

    @contextlib.contextmanager
    def opened(self, stretch: Stretch | None, *, writes: bool) -> Iterator[int]:
        with contextlib.ExitStack() as declared:
            if isinstance(memory := self.value._memory, Paged):
                window = memory.window(self.value._layout, writes=writes)
                declared.enter_context(access.use(memory.pager, [window], brings=False))
            yield self.value._address

    def footprint(self) -> Footprint:
        itemsize, shape = self.spec.itemsize, self.spec.shape
        return Footprint(self.value._address, itemsize, shape, row_major(shape, itemsize))


def covering(spec: Spec, stretch: Stretch | None) -> tuple[tuple[slice, ...], int]:
    """The index of a block of the item that holds the stretch, and the byte at which it starts."""
    index: list[slice] = []
    offset = 0
    if stretch and 0 < stretch[1] - stretch[0] < spec.nbytes:
        for step in row_major(spec.shape, spec.itemsize):
            first, last = (stretch[0] - offset) // step, (stretch[1] - 1 - offset) // step
            index.append(slice(first, last + 1))
            offset += first * step
            if first != last:
                break
    return tuple(index), offset


def with_strides(array: NDArray[Any], spec: Spec) -> NDArray[Any]:
    """A copy with the strides that were kept."""
    place = footprint_of(spec)
    memory = np.empty(place.end - place.start, np.uint8)
    copy: NDArray[Any] = place.within(memory, place.start).view(array.dtype)
    copy[...] = array
    return copy


def dtype_in(spec: Spec) -> DType:
    try:
        described = values.decode(spec.dtype, {})
        is_name = isinstance(described, str)
        dtype: DType = np.dtype(described) if is_name else np.lib.format.descr_to_dtype(described)
    except (TypeError, ValueError, SyntaxError):
        raise UnsupportedError(
            f"This NumPy has no dtype {spec.dtype!r:.80}, which {spec.name!r} has. Upgrade it."
        ) from None
    is_plain = not (dtype.hasobject or dtype.subdtype)
    require(is_plain and dtype.itemsize == spec.itemsize, f"the dtype of {spec.name!r:.80}")
    return dtype


@functools.lru_cache(64)
def _encoded(dtype: DType) -> Any:
    if dtype.names:
        return values.encode(dtype.descr, "", lambda *_: None)
    with contextlib.suppress(ArgumentError):
        if dtype_of(dtype.name) == dtype:
            return dtype.name
    return dtype.str
