"""The public `Array`, and the `Chunk`s that a sweep gives."""

from __future__ import annotations

import operator
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from overspill._base.errors import ArgumentError, UnsupportedError
from overspill.arrays import access, advice, exports
from overspill.arrays.devices import Card, stream_of
from overspill.arrays.dtypes import DType, dtype_of
from overspill.arrays.layout import Layout
from overspill.arrays.pager import Memory, Paged
from overspill.arrays.prefetcher import Route
from overspill.arrays.region import Window
from overspill.arrays.sweep import Pieces, sweep
from overspill.policy.paging.prefetch import piece_bytes

_NO_ORDERING = -1  # DLPack's word for it


class Array:
    """Elements at an address that never changes, which kernels can always read and write.

    `Space.array` makes one. Slices, and the views that frameworks take of it, share its memory,
    which lives until the last of them is gone.
    """

    __slots__ = ("__weakref__", "_kept", "_layout", "_memory", "_name")

    def __init__(self, memory: Memory, layout: Layout, name: str | None = None) -> None:
        if not isinstance(memory, Memory):
            raise ArgumentError(
                "An array is made by a space: overspill.Space().array(shape, dtype)."
            )
        self._memory, self._layout, self._name = memory, layout, name

    @property
    def name(self) -> str | None:
        """None for a slice."""
        return self._name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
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
        """`"cuda:N"` or `"cpu"`."""
        return self._memory.device.name

    @property
    def address(self) -> int:
        """Of the first element, for a kernel.

        Nothing shows when a bare pointer is last used. So once the address of an array or of a
        slice has been read, its sweeps use every piece in place. A chunk's has no such cost.
        """
        self._memory.admit(None)
        self._memory.export(None)
        return self._address

    @property
    def _address(self) -> int:
        """For our own work, which is declared, and is queued in the primary context."""
        return self._memory.address + self._layout.offset

    @property
    def page_size(self) -> int:
        return self._paged("page_size").region.page_size

    @property
    def resident_bytes(self) -> int:
        """How much of the pages that hold its elements is in fast memory now."""
        region, _, pages, *_ = self._window("resident_bytes")
        return sum(region.buffer.page_sizes[page] for page in pages if region.is_resident(page))

    def __getitem__(self, index: Any) -> Array:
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

    def reshape(self, *shape: int | Iterable[int]) -> Array:
        """The same elements in another shape, of which one length may be -1."""
        return Array(self._memory, self._layout.reshaped(shape[0] if len(shape) == 1 else shape))

    def view(self, dtype: Any) -> Array:
        """The same bytes as elements of another type."""
        return Array(self._memory, self._layout.retyped(dtype_of(dtype)))

    def numpy(self, *, writable: bool = True) -> NDArray[Any]:
        """Wait for the GPU, and return a view for the CPU, which holds its pages on the host.

        Args:
            writable: If False, read-mostly pages keep their copies on the GPU too.
        """
        memory, layout = self._memory, self._layout
        if not isinstance(memory, Paged) and not isinstance(memory.device, Card):
            keeper = memory.export(layout)
            return exports.as_numpy(memory.address, layout, keeper, writable=writable)
        window = self._window("numpy()", writes=writable)
        start, claim = access.view(self._paged("numpy()").pager, window)
        return exports.as_numpy(start, layout, (claim, memory), writable=writable)

    def prefetch(self, where: Any = "device") -> None:
        """Wait for the GPU, and move the pages to `"device"` or `"host"`, evicting others.

        If the program has no pointer to the array, it returns while they are on their way in.
        Taking an address or a view then waits for them.
        """
        pager = self._paged("prefetch()").pager
        to_device = advice.is_device(where, pager.device)
        access.prefetch(pager, self._window("prefetch()"), to_device=to_device)

    def advise(
        self, *, read_mostly: bool | None = None, preferred: Any = None, accessed_by: Any = None
    ) -> None:
        """Say how the pages are used. What is not given stays as it was.

        Args:
            read_mostly: Whether they may have a copy on each side. A declared write drops one,
                and any other write is found by hashing the page.
            preferred: `"device"` evicts them last, `"host"` never brings them in for a use, and
                `"any"` undoes either.
            accessed_by: Who must reach them where they are: `"device"`, `"host"`, another GPU, or
                a list of those.
        """
        pager = self._paged("advise()").pager
        advice.advise(pager, self._window("advise()"), read_mostly, preferred, accessed_by)

    def chunks(
        self,
        rows: int | None = None,
        *,
        reads: bool = True,
        writes: bool = True,
        halo: int = 0,
        stream: Any = None,
    ) -> Chunks:
        """Sweep the first axis in pieces, each in fast memory, with the next ones on their way.

        Args:
            rows: How many to a piece. The default depends on the array's size, never the budget.
            reads: If False, nothing is fetched, and each piece arrives as zeros.
            writes: If False, a piece is sent back only if hashing shows that it was written.
            halo: So many more rows on each side, where there are any. It needs `writes=False`.
            stream: Where pieces that are taken through DLPack are used. By default on any stream.
        """
        memory, layout = self._paged("chunks()"), self._layout
        layout.require_contiguous("chunks")
        if not self.shape:
            raise ArgumentError("An array with no axes has no rows to sweep. Reshape it to (1,).")
        if not (reads or writes) or (halo and writes):
            raise ArgumentError(
                "Pieces with a halo overlap, so they can only be read. Add writes=False."
                if writes
                else "A sweep that neither reads nor writes does nothing. Drop one of the two."
            )
        if rows is None:
            rows = max(1, piece_bytes(self.nbytes) * len(self) // max(1, self.nbytes))
        pieces = Pieces(layout, _count("rows", rows, least=1), _count("halo", halo, least=0))
        lane = None if stream is None else stream_of(stream)
        route = Route(memory, pieces, pieces.largest, reads, writes, lane, halo > 0)
        return Chunks(self._chunks(route, pieces))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(writable=not copy), dtype=dtype, copy=copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not isinstance(self._memory.device, Card):
            raise AttributeError("An array on the CPU has no CUDA interface. Use DLPack.")
        self._memory.admit(None)
        self._kept = self._memory.export(self._layout)  # the consumer holds this array
        interface = exports.interface(self._memory.address, self._layout) | {"stream": None}
        if self.dtype.names:
            interface["descr"] = self.dtype.descr
        return interface if self.size else interface | {"data": (0, False)}

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self._memory.device
        return (
            (exports.DL_CUDA, device.ordinal) if isinstance(device, Card) else (exports.DL_CPU, 0)
        )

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
        memory.admit(None if stream == _NO_ORDERING else stream_of(stream or 0))
        keeper = memory.export(self._layout)
        return exports.as_capsule(memory.address, self._layout, keeper, device, max_version)

    def _chunks(self, route: Route, pieces: Pieces) -> Generator[Chunk, None, None]:
        passing = sweep(route, self._layout)
        try:
            for index, memory in enumerate(passing):
                rows = pieces.rows(index)
                yield Chunk(memory, Layout.packed((len(rows), *self.shape[1:]), self.dtype), rows)
        finally:
            passing.close()

    def _paged(self, purpose: str) -> Paged:
        if not isinstance(self._memory, Paged):
            raise UnsupportedError(
                f"{purpose} is for a space's arrays. A chunk, and imported memory, stay on the "
                "device: reach them with a kernel, or with overspill.copy()."
            )
        return self._memory

    def _window(self, purpose: str, *, writes: bool = False) -> Window:
        return self._paged(purpose).window(self._layout, writes=writes)


class Chunk(Array):
    """Rows `start` to `stop` of the array that is swept, until the next chunk is asked for."""

    __slots__ = ("_rows",)

    def __init__(self, memory: Memory, layout: Layout, rows: range) -> None:
        super().__init__(memory, layout)
        self._rows = rows

    @property
    def start(self) -> int:
        return self._rows.start

    @property
    def stop(self) -> int:
        return self._rows.stop


class Chunks(Iterator[Chunk]):
    """A sweep. It ends when it is exhausted, closed or dropped, or at the end of `with`."""

    def __init__(self, chunks: Generator[Chunk, None, None]) -> None:
        self._chunks = chunks

    def __next__(self) -> Chunk:
        return next(self._chunks)

    def close(self) -> None:
        """What was written is kept."""
        self._chunks.close()

    def __enter__(self) -> Chunks:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _count(name: str, given: Any, *, least: int) -> int:
    if isinstance(given, bool) or not hasattr(given, "__index__") or given < least:
        raise ArgumentError(f"{name}= takes a whole number from {least} up, not {given!r:.80}.")
    return operator.index(given)
