"""This module saves and loads an `overspill.Space` and its arrays."""

import contextlib
import gc
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from overspill._base.errors import ArgumentError
from overspill.arrays import access
from overspill.arrays.array import Array
from overspill.arrays.devices import ArrayDevice
from overspill.arrays.layout import Layout
from overspill.arrays.pager import ArrayMemory, PagedMemory
from overspill.memory.hashing import ALIGNMENT, PAGE
from overspill.state.job.adapters import StateAdapter
from overspill.state.job.device_io import DeviceIO
from overspill.state.job.footprints import Footprint
from overspill.state.job.items import ByteRange, NumpyItem, StateItem, decode_dtype, encode_dtype
from overspill.state.job.schema import ItemSpec, row_major

_UNNAMED = "an array of the shape"  # `Space.array` starts an unnamed array's label with this.


class ArrayItem(StateItem):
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


def is_space(value: object) -> bool:
    """Recognise a `Space` by its members, because that class is in a layer above this one."""
    return hasattr(type(value), "_rename") and hasattr(value, "_pager")


def _is_referenced(space: Any, name: str) -> bool:
    """Return whether the program has the array or a view of it, and would miss its replacement."""
    expected = 2  # The owner has one reference, and the argument of `getrefcount` is another.
    return max(sys.getrefcount(space[name]), sys.getrefcount(space[name]._memory)) > expected


class SpaceAdapter(StateAdapter):
    kind = "space"
    loads_in_place = True

    def __init__(self, space: Any, key: str) -> None:
        super().__init__(space, key)
        self._names = set(space)
        self._referenced = {name for name in space if _is_referenced(space, name)}

    def state(self, part: int) -> Any:
        self.value._require_open()
        return {name: self.value[name] for name in self.value}

    def check(self, parts: Sequence[Any]) -> None:
        for name in sorted(self._names - parts[0].keys()):
            raise self.mismatch(f"the array {name!r} is only in this one")
        for name in sorted(self._referenced):
            array, saved = self.value[name], parts[0][name]
            if (array.dtype, array.shape) != (decode_dtype(saved), saved.shape):
                here = f"{array.dtype} {array.shape}"
                raise self.mismatch(f"the array {name!r} is {here}, and was {saved.describe()}")

    def allocate(self, spec: ItemSpec) -> Any:
        array = self.value.array(spec.shape, decode_dtype(spec), page_size=spec.page_size or None)
        self.value._rename(array, spec.name.removeprefix(self.key and f"{self.key}."))
        return array

    def load(self, part: int, state: Any) -> None:
        for name in set(self.value) - self._names - state.keys():
            del self.value[name]  # The source deleted it during the migration.
        for name, array in state.items():
            if name not in self.value or self.value[name] is not array:  # It has two names.
                self.value._rename(array, name)

    def require_no_loss(self, items: Collection[StateItem]) -> None:
        """Raise if the space has an array with data that is not among the state's items."""
        if self._unsaved_array(items):
            gc.collect()  # The program may have dropped it.
            if label := self._unsaved_array(items):
                raise ArgumentError(
                    f"The space has {label} with data but no name, which would be lost. Make it "
                    "with name=, or give it a key of its own in the state. If it is scratch, drop "
                    "it first or make it in another space."
                )

    def _unsaved_array(self, items: Collection[StateItem]) -> str | None:
        """Return the label of such an array. One of zeros holds nothing that a new one lacks."""
        with (pager := self.value._pager):
            unnamed = [each for each in pager.residency.regions if each.label.startswith(_UNNAMED)]
            starts = [item.footprint().start for item in items] if unnamed else []
            for region in unnamed:
                address, size = region.buffer.address, region.buffer.size
                if any(address <= start < address + size for start in starts):
                    continue
                layout = Layout.packed((size,), np.dtype("uint8"))
                array = ArrayItem(Array(ArrayMemory(pager.device, address), layout), "array")
                zeros = NumpyItem(np.zeros(PAGE, np.uint8), "zeros")
                with contextlib.closing(DeviceIO()) as io:
                    digests = io.scan({"array": array, "zeros": zeros})
                if (digests["array"] != digests["zeros"]).any():
                    return str(region.label)
        return None
