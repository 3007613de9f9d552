"""`overspill.copy`. Between two GPUs it goes through host pages, and needs no peer access."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from overspill._base.errors import ArgumentError
from overspill._base.sizes import MIB
from overspill.arrays import access
from overspill.arrays.array import Array
from overspill.arrays.devices import Card, driver, stream_of
from overspill.arrays.dtypes import DType
from overspill.arrays.layout import Layout
from overspill.arrays.pager import Paged

_PAGE, _PAGES = 8 * MIB, 4
_DEVICE_ORDINAL = 9


class _End(NamedTuple):
    address: int
    layout: Layout
    ordinal: int | None
    """None for the host's memory."""
    array: Array | None = None
    producer: int | None = None
    """The stream that `__cuda_array_interface__` says to follow."""

    def cuts(self) -> set[int]:
        """Where its tier changes. The driver judges a whole copy by its first byte."""
        if self.array is None or not isinstance(memory := self.array._memory, Paged):
            return set()
        start = self.layout.offset
        return {offset - start for offset, _, _ in memory.region.runs(start, self.layout.nbytes)}


class _Bridge:
    """From one GPU to another, or to itself. Each page's events carry over from copy to copy."""

    def __init__(self, source: int, target: int) -> None:
        self.lock = threading.Lock()
        self.source, self.target = Card(source), Card(target)
        giver, taker = self.source.gpu, self.target.gpu
        self.outward, self.inward = giver.stream(), taker.stream()
        self._marks = {id(giver): giver.event(), id(taker): taker.event()}
        self._filled = [giver.event() for _ in range(_PAGES)]
        self._emptied = [taker.event() for _ in range(_PAGES)]
        self._pages = 0
        if source != target:
            self._pages = giver.pinned(_PAGES * _PAGE)
        self._turn = 0

    def order(self, card: Card, stream: int, *, after: int) -> None:
        card.gpu.record(self._marks[id(card.gpu)], after)
        card.gpu.wait(stream, self._marks[id(card.gpu)])

    def carry(self, to: int, source: int, size: int) -> None:
        giver, taker = self.source.gpu, self.target.gpu
        for offset in range(0, size, _PAGE):
            self._turn = turn = (self._turn + 1) % _PAGES
            page, length = self._pages + turn * _PAGE, min(_PAGE, size - offset)
            giver.wait(self.outward, self._emptied[turn])
            giver.copy(page, source + offset, length, self.outward)
            giver.record(self._filled[turn], self.outward)
            taker.wait(self.inward, self._filled[turn])
            taker.copy(to + offset, page, length, self.inward)
            taker.record(self._emptied[turn], self.inward)


bridge = functools.cache(_Bridge)


def copy(dst: Any, src: Any, stream: Any) -> None:
    to, source = _end(dst, "dst"), _end(src, "src")
    _check(to, source)
    lane = None if stream is None else stream_of(stream)
    if not (size := source.layout.nbytes):
        return
    with contextlib.ExitStack() as declared:
        for end in (source, to):
            if end.array is not None and isinstance(memory := end.array._memory, Paged):
                window = end.array._window("copy()", writes=end is to)
                declared.enter_context(access.use(memory.pager, [window], brings=False))
        ordinals = [end.ordinal for end in (source, to) if end.ordinal is not None]
        if not ordinals:
            ctypes.memmove(to.address, source.address, size)
            return
        with (way := bridge(ordinals[0], ordinals[-1])).lock:
            _queue(way, to, source, lane)


def _queue(way: _Bridge, to: _End, source: _End, stream: int | None) -> None:
    is_across = way.source.ordinal != way.target.ordinal
    outward = way.outward if is_across else way.inward
    sides = [(way.source, outward, source), (way.target, way.inward, to)]
    owners = [card for card, _, _ in sides if stream is not None and card.gpu.has(stream)]
    if stream is not None and not owners:
        raise ArgumentError("The stream belongs to neither GPU of the copy. Give one that does.")
    followers = []
    for card, lane, end in sides:
        streams = [stream or 0] if card in owners else card.current_streams()
        if end.array is not None:
            end.array._memory.admit(streams[0])
        for each in streams if end.producer is None else [*streams, end.producer]:
            way.order(card, lane, after=each)
            followers.append((card, each, lane))
    for offset, size in _parts(to, source):
        if is_across:
            way.carry(to.address + offset, source.address + offset, size)
        else:
            way.target.gpu.copy(to.address + offset, source.address + offset, size, way.inward)
    for card, each, lane in followers:
        way.order(card, each, after=lane)
    if None in (to.ordinal, source.ordinal):
        way.target.gpu.finish(way.inward)


def _parts(to: _End, source: _End) -> Iterator[tuple[int, int]]:
    cuts = sorted({0, source.layout.nbytes} | to.cuts() | source.cuts())
    return ((start, end - start) for start, end in itertools.pairwise(cuts))


def _end(given: Any, role: str) -> _End:
    if isinstance(given, Array):
        device = given._memory.device
        ordinal = device.ordinal if isinstance(device, Card) else None
        return _End(given._address, given._layout, ordinal, given)
    cuda = getattr(given, "__cuda_array_interface__", None)
    if cuda is None and not isinstance(given, np.ndarray):
        raise ArgumentError(
            f"{role} must be an Array, a NumPy array, or a GPU array of PyTorch, CuPy or Numba, "
            f"not a {type(given).__name__}. For a tensor on the CPU, give tensor.numpy()."
        )
    interface = cuda or given.__array_interface__
    (address, is_read_only), shape = interface["data"], tuple(interface["shape"])
    if is_read_only and role == "dst":
        raise ArgumentError("dst is read-only. Copy into an array that can be written to.")
    layout = Layout.packed(shape, _dtype(given, interface))
    layout = layout._replace(strides=tuple(interface.get("strides") or layout.strides))
    if not cuda or not layout.nbytes:
        return _End(address, layout, None)
    ordinal = driver().ask("cuPointerGetAttribute", _DEVICE_ORDINAL, address)
    producer = interface.get("stream")
    return _End(address, layout, ordinal, None, producer and stream_of(producer))


def _dtype(given: Any, interface: dict[str, Any]) -> DType:
    if isinstance(own := getattr(given, "dtype", None), np.dtype):
        return own
    fields = interface.get("descr") or []
    has_names = any(field[0] for field in fields)
    return np.lib.format.descr_to_dtype(fields) if has_names else np.dtype(interface["typestr"])


def _is_alike(one: DType, other: DType) -> bool:
    """CUDA's interface gives bfloat16, and other types that NumPy lacks, as bare bytes."""
    are_unnamed = all(each.kind == "V" and each.names is None for each in (one, other))
    is_opaque = are_unnamed and np.void in (one.type, other.type)
    return one == other or (is_opaque and one.itemsize == other.itemsize)


def _check(to: _End, source: _End) -> None:
    for role, (_, layout, *_) in (("dst", to), ("src", source)):
        packed = Layout.packed(layout.shape, layout.dtype).strides
        steps = zip(layout.shape, layout.strides, packed, strict=True)
        if layout.dtype.hasobject or (layout.nbytes and any(n > 1 and a != b for n, a, b in steps)):
            raise ArgumentError(f"{role} must be plain elements in rows with no gaps. Make it so.")
    ours, theirs = to.layout.dtype, source.layout.dtype
    if to.layout.shape != source.layout.shape or not _is_alike(ours, theirs):
        raise ArgumentError(
            f"Cannot copy {source.layout.shape} of {theirs} into {to.layout.shape} of {ours}: "
            "nothing is converted. Make them alike, with reshape() and view() if need be."
        )
    if abs(to.address - source.address) < to.layout.nbytes:
        raise ArgumentError("dst and src overlap. Copy through a third array.")
