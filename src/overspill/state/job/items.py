"""An item gives access to the bytes of one tensor or array. These ones need no PyTorch."""

import contextlib
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from overspill._base.errors import ArgumentError, UnsupportedError
from overspill.arrays import access
from overspill.arrays.array import Array
from overspill.arrays.devices import ArrayDevice
from overspill.arrays.dtypes import DType, dtype_of
from overspill.arrays.pager import PagedMemory
from overspill.memory.hashing import ALIGNMENT
from overspill.state.job.footprints import Footprint
from overspill.state.job.schema import ItemSpec, decode_value, encode_value, expect, row_major

Buffer = NDArray[np.uint8]
ByteRange = tuple[int, int]
Items = dict[str, "StateItem"]


class StateItem(Protocol):
    """This is what `DeviceIO` needs of a tensor or an array, whatever library it is from."""

    value: Any
    spec: ItemSpec
    ordinal: int | None = None  # This is its GPU, if it is on one.
    needs_copy: bool = False  # This says whether `opened` makes a contiguous copy.
    can_be_copied: bool = True  # A copy in ordinary memory can replace it in `load_state_dict`.

    def opened(self, part: ByteRange | None, *, writes: bool) -> AbstractContextManager[int]:
        """Yield the address of its first byte. Given a `part`, only those bytes need be there.

        Work that is queued on the GPU may still write them.
        """

    def footprint(self) -> Footprint: ...

    def identity(self) -> object:
        """Return a key that is equal for two views of exactly the same elements."""
        return id(self.value)

    def is_paged(self) -> bool:
        return False

    def is_writable(self) -> bool:
        is_read_only = isinstance(self.value, np.ndarray) and not self.value.flags.writeable
        repeats = self.needs_copy and self.spec.nbytes and self.footprint().may_overlap_itself()
        return not (is_read_only or repeats)


class NumpyItem(StateItem):
    def __init__(self, array: NDArray[Any], name: str) -> None:
        is_plain = type(array) in (np.ndarray, np.memmap) and not array.dtype.hasobject
        if not (is_plain and array.itemsize):
            raise ArgumentError(
                f"Cannot save {name!r}: its bytes do not describe it. Make it a plain array or a "
                "list."
            )
        self.value = array
        self.needs_copy = not array.flags.c_contiguous
        self.can_be_copied = type(array) is np.ndarray
        # The gaps in a slice of a mapped file may be larger than memory, so they are not restored.
        has_strides = self.needs_copy and (self.can_be_copied or self.footprint().is_dense())
        strides = array.strides if has_strides else row_major(array.shape, array.itemsize)
        elements = encode_dtype(array.dtype), array.itemsize, array.shape
        self.spec = ItemSpec(name, "numpy", *elements, on_gpu=False, strides=strides)

    @contextlib.contextmanager
    def opened(self, part: ByteRange | None, *, writes: bool) -> Iterator[int]:
        if not self.needs_copy:
            yield self.value.ctypes.data
            return
        index, offset = covering_block(self.spec, part)
        contiguous = self.value[index].copy()
        yield contiguous.ctypes.data - offset
        if writes:
            self.value[index] = contiguous

    def footprint(self) -> Footprint:
        array = self.value
        return Footprint(array.ctypes.data, array.itemsize, array.shape, array.strides)

    def with_strides(self, saved: ItemSpec) -> StateItem:
        """Return a copy that has the saved strides."""
        place = saved.footprint()
        memory = np.empty(place.end - place.start, np.uint8)
        copy: NDArray[Any] = place.view_in(memory, place.start).view(self.value.dtype)
        copy[...] = self.value
        return NumpyItem(copy, saved.name)


class ArrayItem(StateItem):
    """This is an `overspill.Array`, whose pager is told of each access."""

    can_be_copied = False

    def __init__(self, array: Array, name: str) -> None:
        if not array._layout.is_contiguous or array._address % ALIGNMENT:
            raise ArgumentError(f"Cannot save the slice {name!r}. Give the whole array.")
        self.value, memory = array, array._memory
        self.ordinal = memory.device.ordinal if isinstance(memory.device, ArrayDevice) else None
        elements = encode_dtype(array.dtype), array.dtype.itemsize, array.shape
        self.spec = ItemSpec(name, "array", *elements, on_gpu=self.ordinal is not None)
        self.spec.page_size = memory.region.page_size if isinstance(memory, PagedMemory) else 0
        self.spec.strides = row_major(array.shape, array.dtype.itemsize)

    @contextlib.contextmanager
    def opened(self, part: ByteRange | None, *, writes: bool) -> Iterator[int]:
        with contextlib.ExitStack() as declared:
            if isinstance(memory := self.value._memory, PagedMemory):
                window = memory.window(self.value._layout, writes=writes)
                declared.enter_context(access.use(memory.pager, [window], promotes=False))
            yield self.value._address

    def footprint(self) -> Footprint:
        return self.spec.footprint()._replace(address=self.value._address)


def covering_block(spec: ItemSpec, part: ByteRange | None) -> tuple[tuple[slice, ...], int]:
    """Return the index of a block of the item that holds those bytes, and the block's offset."""
    index: list[slice] = []
    offset = 0
    if part and 0 < part[1] - part[0] < spec.nbytes:
        for step in row_major(spec.shape, spec.itemsize):
            first, last = (part[0] - offset) // step, (part[1] - 1 - offset) // step
            index.append(slice(first, last + 1))
            offset += first * step
            if first != last:
                break
    return tuple(index), offset


@functools.lru_cache(64)
def encode_dtype(dtype: DType) -> Any:
    if dtype.names:
        return encode_value(dtype.descr, "", lambda *_: None)
    with contextlib.suppress(ArgumentError):
        if dtype_of(dtype.name) == dtype:
            return dtype.name
    return dtype.str


def decode_dtype(spec: ItemSpec) -> DType:
    try:
        dtype: DType = np.lib.format.descr_to_dtype(decode_value(spec.dtype, {}))
    except (TypeError, ValueError, SyntaxError):
        raise UnsupportedError(
            f"This NumPy has no dtype {spec.dtype!r:.80}, which {spec.name!r} has. Upgrade it."
        ) from None
    is_plain = not (dtype.hasobject or dtype.subdtype)
    expect(is_plain and dtype.itemsize == spec.itemsize, f"the dtype of {spec.name!r:.80}")
    return dtype
