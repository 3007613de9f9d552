"""This is `overspill.copy`. Between two GPUs it uses bounce buffers, and needs no peer access."""

import contextlib
import ctypes
import functools
import itertools
import threading
from ctypes import byref, c_uint64
from typing import Any, NamedTuple

import numpy as np

from overspill._base.errors import ArgumentError
from overspill._base.sizes import MIB
from overspill.arrays import access
from overspill.arrays.array import Array
from overspill.arrays.devices import current_streams, driver, stream_of
from overspill.arrays.dtypes import DType
from overspill.arrays.layout import Layout
from overspill.arrays.pager import ArrayMemory, PagedMemory
from overspill.memory.budget import ClientCounters
from overspill.memory.gpu import Gpu
from overspill.memory.pipeline import TwoWayPipeline

_BOUNCE_BYTES, _BOUNCE_BUFFERS = 8 * MIB, 4
_DEVICE_ORDINAL = 9


class _CopyEnd(NamedTuple):
    address: int
    layout: Layout
    ordinal: int | None = None  # It is None for the host's memory.
    memory: ArrayMemory | None = None
    producer: int | None = None  # `__cuda_array_interface__` says to follow this stream.

    def cuts(self) -> set[int]:
        """Return the offsets at which its tier changes, since no copy may cross those."""
        start, size = self.layout.offset, self.layout.nbytes
        runs = self.memory.region.runs(start, size) if isinstance(self.memory, PagedMemory) else []
        return {0, size, *(offset - start for offset, _, _ in runs)}


class _GpuCopier:
    """A copier queues copies from one GPU to another, or within one."""

    def __init__(self, source: int, target: int) -> None:
        self.lock = threading.Lock()
        self._gpus = giver, taker = Gpu(driver(), source), Gpu(driver(), target)
        self._events = {gpu: gpu.event() for gpu in self._gpus}
        self._pipeline = TwoWayPipeline(giver, taker, _BOUNCE_BUFFERS, ClientCounters())
        self._bounce = giver.pinned(_BOUNCE_BUFFERS * _BOUNCE_BYTES) if source != target else 0
        self._slots = itertools.cycle(range(_BOUNCE_BUFFERS))

    def copy(self, to: _CopyEnd, source: _CopyEnd, stream: int | None) -> None:
        (giver, taker), writing = self._gpus, self._pipeline.write_stream
        reading = self._pipeline.fetch_stream if self._bounce else writing
        owners = [gpu for gpu in self._gpus if stream is not None and _has_stream(gpu, stream)]
        if stream is not None and not owners:
            raise ArgumentError("The stream belongs to neither GPU. Give one that does.")
        ordered = []
        for gpu, ours, end in (giver, reading, source), (taker, writing, to):
            streams = [stream or 0] if gpu in owners else current_streams(gpu)
            if end.memory:
                end.memory.use_on(streams[0])
            streams += [] if end.producer is None else [end.producer]
            gpu.wait_for_streams(ours, streams, self._events[gpu])
            ordered += [(gpu, theirs, ours) for theirs in streams]
        for start, stop in itertools.pairwise(sorted(to.cuts() | source.cuts())):
            if self._bounce:
                self._copy_across(to.address + start, source.address + start, stop - start)
            else:
                taker.copy(to.address + start, source.address + start, stop - start, writing)
        for gpu, theirs, ours in ordered:
            gpu.wait_for_streams(theirs, [ours], self._events[gpu])
        if None in (to.ordinal, source.ordinal):
            taker.finish(writing)

    def _copy_across(self, to: int, source: int, size: int) -> None:
        pipeline = self._pipeline
        for offset, slot in zip(range(0, size, _BOUNCE_BYTES), self._slots, strict=False):
            bounce = self._bounce + slot * _BOUNCE_BYTES
            runs = [(0, min(_BOUNCE_BYTES, size - offset), False)]
            pipeline.recycle(slot)
            pipeline.fetch(slot, bounce, source + offset, runs)
            pipeline.acquire(slot, pipeline.write_stream)
            pipeline.write_back(slot, to + offset, bounce, runs)


copier = functools.cache(_GpuCopier)


def copy(dst: Any, src: Any, *, stream: Any = None) -> None:
    """Copy between arrays of one shape and dtype, on any two GPUs or the host.

    Each may be an `Array`, a NumPy array, or a GPU array of PyTorch, CuPy or Numba. Two GPUs need
    no peer access. A copy between GPUs is only queued: it follows the work on each one's current
    streams, and later work there waits for it. With the host at one end, it is done on return.

    Args:
        stream: Takes the place of the current streams, on the GPU that it belongs to.
    """
    to, source = _end(dst, "dst"), _end(src, "src")
    ours, theirs = to.layout.dtype, source.layout.dtype
    if to.layout.shape != source.layout.shape or not _is_alike(ours, theirs):
        raise ArgumentError(
            f"Cannot copy {source.layout.shape} of {theirs} into {to.layout.shape} of {ours}: "
            "nothing is converted. Make them alike, with reshape() and view() if need be."
        )
    if abs(to.address - source.address) < (size := to.layout.nbytes):
        raise ArgumentError("dst and src overlap. Copy through a third array.")
    stream = None if stream is None else stream_of(stream)
    if not size:
        return
    with contextlib.ExitStack() as declared:
        for end in (source, to):
            if isinstance(end.memory, PagedMemory):
                window = end.memory.window(end.layout, writes=end is to)
                declared.enter_context(access.use(end.memory.pager, [window], promotes=False))
        if ordinals := [end.ordinal for end in (source, to) if end.ordinal is not None]:
            with (pair := copier(ordinals[0], ordinals[-1])).lock:
                pair.copy(to, source, stream)
        else:
            ctypes.memmove(to.address, source.address, size)


def _has_stream(gpu: Gpu, stream: int) -> bool:
    """Return whether the stream is that GPU's. Every GPU has the default streams."""
    gpu.call("cuStreamGetCtx", stream, byref(context := c_uint64()))
    return context.value == gpu.context


def _end(given: Any, role: str) -> _CopyEnd:
    if isinstance(given, Array):
        end = _CopyEnd(given._address, given._layout, given._memory.device.ordinal, given._memory)
    else:
        end = _foreign_end(given, role)
    _, shape, strides, dtype = end.layout
    steps = zip(shape, strides, Layout.packed(shape, dtype).strides, strict=True)
    if dtype.hasobject or (end.layout.nbytes and any(n > 1 and a != b for n, a, b in steps)):
        raise ArgumentError(f"{role} must be plain elements in rows with no gaps. Make it so.")
    return end


def _foreign_end(given: Any, role: str) -> _CopyEnd:
    cuda = getattr(given, "__cuda_array_interface__", None)
    if cuda is None and not isinstance(given, np.ndarray):
        raise ArgumentError(
            f"{role} must be an Array, a NumPy array, or a GPU array of PyTorch, CuPy or Numba, "
            f"not a {type(given).__name__}. For a tensor on the CPU, give tensor.numpy()."
        )
    interface = cuda or given.__array_interface__
    address, is_read_only = interface["data"]
    if is_read_only and role == "dst":
        raise ArgumentError("dst is read-only. Copy into an array that can be written to.")
    if not isinstance(dtype := getattr(given, "dtype", None), np.dtype):
        has_names = any(field[0] for field in interface.get("descr") or [])
        dtype = np.lib.format.descr_to_dtype(interface["descr" if has_names else "typestr"])
    layout = Layout.packed(tuple(interface["shape"]), dtype)
    layout = layout._replace(strides=tuple(interface.get("strides") or layout.strides))
    if not cuda or not layout.nbytes:
        return _CopyEnd(address, layout)
    ordinal = driver().ask("cuPointerGetAttribute", _DEVICE_ORDINAL, address)
    producer = interface.get("stream")
    return _CopyEnd(address, layout, ordinal, producer=producer and stream_of(producer))


def _is_alike(one: DType, other: DType) -> bool:
    """Compare dtypes. CUDA's interface gives those that NumPy lacks, like bfloat16, as bytes."""
    are_unnamed = all(each.kind == "V" and each.names is None for each in (one, other))
    is_opaque = are_unnamed and np.void in (one.type, other.type)
    return one == other or (is_opaque and one.itemsize == other.itemsize)
