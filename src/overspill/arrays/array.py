"""This module defines the public `Array` and `Chunk`, and how other libraries take their views."""

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from ctypes import c_char_p, c_int32, c_uint8, c_void_p, py_object
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from overspill._base.errors import ArgumentError, UnsupportedError
from overspill.arrays import access
from overspill.arrays.devices import stream_of
from overspill.arrays.dtypes import DType, dlpack_code, dtype_of
from overspill.arrays.layout import Layout, SweepPlan
from overspill.arrays.pager import ArrayMemory, PagedMemory
from overspill.arrays.sweep import sweep

_NO_ORDERING = -1  # With this stream, a consumer of DLPack asks for no synchronization.
_DL_CPU, _DL_CUDA = 1, 2
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorHead(ctypes.Structure):
    """This is the start of a `DLTensor`."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
    )


class Array:
    """An array has an address that never changes, where kernels can always read and write it.

    `Space.array` makes one. Slices, and the views that frameworks take of it, share its memory,
    which lives until the last of them is gone.
    """

    __slots__ = ("__weakref__", "_export", "_layout", "_memory", "_name")

    def __init__(self, memory: ArrayMemory, layout: Layout, name: str | None = None) -> None:
        if not isinstance(memory, ArrayMemory):
            raise ArgumentError("An array is made by a space: Space().array(shape, dtype).")
        self._memory, self._layout, self._name = memory, layout, name

    @property
    def name(self) -> str | None:
        """A slice has no name."""
        return self._name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides are in bytes."""
        return self._layout.strides

    @property
    def dtype(self) -> DType:
        return self._layout.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.nbytes // self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    @property
    def device(self) -> str:
        """The device is `"cuda:N"` or `"cpu"`."""
        return self._memory.device.name

    @property
    def address(self) -> int:
        """This is the address of the first element, for a kernel.

        Nothing shows when a raw pointer is last used. So once the address of an array or of a
        slice has been read, its sweeps use every chunk in place. A chunk's has no such cost.
        """
        self._memory.use_on(None)
        self._memory.export(None)
        return self._address

    @property
    def _address(self) -> int:
        """This address is for our own work, which is declared, and is in the primary context."""
        return self._memory.address + self._layout.offset

    @property
    def page_size(self) -> int:
        return self._paged("page_size").region.page_size

    @property
    def resident_bytes(self) -> int:
        """So many bytes of the pages that hold its elements are in fast memory now."""
        region, _, pages, *_ = self._paged("resident_bytes").window(self._layout)
        return sum(page.size for page in region.pages_at(pages) if page.is_resident)

    def __getitem__(self, index: Any) -> "Array":
        return Array(self._memory, self._layout.indexed(index))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("An array with no axes has no length.")
        return self.shape[0]

    def __repr__(self) -> str:
        name = "" if self._name is None else f", name={self._name!r}"
        return f"{type(self).__name__}({self.shape}, {self.dtype}{name}, device={self.device!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("An array cannot be pickled or copied. Use overspill.copy(), or a.numpy().")

    def reshape(self, *shape: int | Iterable[int]) -> "Array":
        """Return the same elements in another shape, of which one length may be -1."""
        return Array(self._memory, self._layout.reshaped(shape[0] if len(shape) == 1 else shape))

    def view(self, dtype: Any) -> "Array":
        """Return the same bytes as elements of another type."""
        return Array(self._memory, self._layout.retyped(dtype_of(dtype)))

    def numpy(self, *, writable: bool = True) -> NDArray[Any]:
        """Wait for the GPU, and return a view for the CPU, which holds its pages on the host.

        Args:
            writable: If False, read-mostly pages keep their copies on the GPU too.
        """
        memory, layout = self._memory, self._layout
        if not isinstance(memory, PagedMemory) and not memory.device.gpu:
            owner = memory.export(layout)
            return _as_numpy(memory.address, layout, owner, writable=writable)
        memory = self._paged("numpy()")
        start, opened = access.view_on_cpu(memory.pager, memory.window(layout, writes=writable))
        return _as_numpy(start, layout, (opened, memory), writable=writable)

    def prefetch(self, where: Any = "device") -> None:
        """Wait for the GPU, and move the pages to `"device"` or `"host"`, evicting others.

        If the program has no pointer to the array, it returns while they are on their way in.
        Taking an address or a view then waits for them.
        """
        memory = self._paged("prefetch()")
        access.prefetch(memory.pager, memory.window(self._layout), where)

    def advise(
        self, *, read_mostly: bool | None = None, preferred: Any = None, accessed_by: Any = None
    ) -> None:
        """Say how the pages are used. What is not given stays as it was.

        Args:
            read_mostly: Whether they may have a copy on each side. A declared write drops one,
                and any other write is found by hashing the page.
            preferred: `"device"` evicts them last, `"host"` never promotes them for a use, and
                `"any"` undoes either.
            accessed_by: Who must reach them where they are: `"device"`, `"host"`, another GPU, or
                a list of those.
        """
        window = (memory := self._paged("advise()")).window(self._layout)
        access.advise(memory.pager, window, read_mostly, preferred, accessed_by)

    def chunks(
        self,
        rows: int | None = None,
        *,
        reads: bool = True,
        writes: bool = True,
        halo: int = 0,
        stream: Any = None,
    ) -> "Chunks":
        """Sweep the first axis in chunks, each in fast memory, with the next ones on their way.

        Args:
            rows: How many to a chunk. The default depends on the array's size, never the budget.
            reads: If False, nothing is fetched, and each chunk arrives as zeros.
            writes: If False, a chunk is written back only if hashing shows that it was written.
            halo: So many more rows on each side, where there are any. It needs `writes=False`.
            stream: Where chunks that are taken through DLPack are used. By default on any stream.
        """
        memory, stream = self._paged("chunks()"), None if stream is None else stream_of(stream)
        return Chunks(memory, SweepPlan(self._layout, rows, halo, reads, writes, stream))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(writable=not copy), dtype=dtype, copy=copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._memory.device.gpu:
            raise AttributeError("An array on the CPU has no CUDA interface. Use DLPack.")
        self._memory.use_on(None)
        self._export = self._memory.export(self._layout)  # The consumer holds this array.
        interface = _interface(self._memory.address, self._layout) | {"stream": None}
        if self.dtype.names:
            interface["descr"] = self.dtype.descr
        return interface if self.size else interface | {"data": (0, False)}

    def __dlpack_device__(self) -> tuple[int, int]:
        ordinal = self._memory.device.ordinal
        return (_DL_CPU, 0) if ordinal is None else (_DL_CUDA, ordinal)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        memory, device = self._memory, self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError(
                f"An array is shared on {self.device} as it is. Copy or move the view afterwards."
            )
        memory.use_on(None if stream == _NO_ORDERING else stream_of(stream or 0))
        owner, dtype = memory.export(self._layout), self.dtype
        if (code := dlpack_code(dtype)) is None:
            raise BufferError(
                f"DLPack has no type for {dtype}. Export a.view('uint8'), or use a.address."
            )
        # This corrects a capsule of NumPy's, whose deleter is safe on any thread and in an error.
        view = _as_numpy(memory.address, self._layout, owner, writable=True)
        same_size = f"u{dtype.itemsize}" if dtype.itemsize <= 8 else f"c{dtype.itemsize}"
        capsule = view.view(same_size).__dlpack__(max_version=max_version)
        name = _capsule_name(capsule)
        head = _TensorHead.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])
        (head.device_type, head.device_id), head.code = device, code
        return capsule

    def _paged(self, purpose: str) -> PagedMemory:
        if not isinstance(self._memory, PagedMemory):
            raise UnsupportedError(
                f"{purpose} is for a space's arrays. A chunk, and imported memory, stay on the "
                "device: reach them with a kernel, or with overspill.copy()."
            )
        return self._memory


class Chunk(Array):
    """A chunk is rows `start` to `stop` of the swept array, until the next chunk is asked for."""

    __slots__ = ("start", "stop")

    def __init__(self, memory: ArrayMemory, rows: range, whole: Layout) -> None:
        super().__init__(memory, Layout.packed((len(rows), *whole.shape[1:]), whole.dtype))
        self.start, self.stop = rows.start, rows.stop


class Chunks(Iterator[Chunk], AbstractContextManager["Chunks"]):
    """This is a sweep. It ends when it is exhausted, closed or dropped, or at the end of `with`."""

    def __init__(self, memory: PagedMemory, plan: SweepPlan) -> None:
        self._sweep, self._layout = sweep(memory, plan), plan.layout

    def __next__(self) -> Chunk:
        return Chunk(*next(self._sweep), self._layout)

    def close(self) -> None:
        """End the sweep, and keep what was written."""
        self._sweep.close()

    def __exit__(self, *_: object) -> None:
        self.close()


def _interface(start: int, layout: Layout, *, writable: bool = True) -> dict[str, Any]:
    """Return what NumPy's array interface and CUDA's have in common."""
    return {
        "version": 3,
        "shape": layout.shape,
        "strides": None if layout.is_contiguous else layout.strides,
        "typestr": layout.dtype.str,
        "data": (start + layout.offset, not writable),
    }


def _as_numpy(start: int, layout: Layout, owners: object, *, writable: bool) -> NDArray[Any]:
    """Return a NumPy view that keeps its owners alive."""
    raw = layout._replace(dtype=np.dtype(f"V{layout.dtype.itemsize}"))
    fields = _interface(start, raw, writable=writable)
    return np.asarray(SimpleNamespace(__array_interface__=fields, owners=owners)).view(layout.dtype)
