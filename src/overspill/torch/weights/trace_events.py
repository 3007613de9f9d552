"""This module records in a trace which weights operators read. It never runs without one."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from overspill._base.sizes import GRANULE
from overspill.memory import tracing
from overspill.memory.address_space import Extent
from overspill.memory.native import Event
from overspill.memory.tracing import RecordType, UseFlags
from overspill.torch import compat
from overspill.torch.patches import Kernel
from overspill.torch.storage import byte_offset, span, storage_key, tensors_in
from overspill.torch.weights.registry import WEIGHTS, offloaded
from overspill.torch.weights.weight import Weight

_Read = tuple[int, int, UseFlags]
"""This is an address, a size, and how those bytes were read."""
Reads = Callable[[Weight, torch.Tensor, Sequence[Any]], Iterable[_Read]]
"""This gives what an operator with those arguments has just read of a view of a weight."""
_Views = list[tuple[Weight, torch.Tensor]]

_recorded: Counter[int] = Counter()  # by the weight's address


def recorded(name: str, override: Kernel, positions: Sequence[int]) -> Kernel:
    """Wrap an operator's override. `positions` are those of a GEMM's operands.

    Where a kernel calls other GEMMs with the weight, only those are recorded.
    """
    positions, reads = _SPARSE_READS.get(name, (positions, _gemm))

    def record(keys: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(override, keys, *args, **kwargs)
        return _record(call, args, _weights_among([args[at] for at in positions])[:1], reads)

    return record


def recorded_call(args: Sequence[Any], positions: Sequence[int], call: Callable[[], Any]) -> Any:
    """Make a call that reads the weights at those positions of `args`."""
    return _record(call, args, _weights_among([args[at] for at in positions]), _unstaged)


def _record(call: Callable[[], Any], args: Sequence[Any], views: _Views, reads: Reads) -> Any:
    if not (views and tracing.is_on()) or (views[0][1].is_cuda and compat.is_capturing()):
        return call()
    first = views[0][0]
    prefetcher = WEIGHTS[storage_key(views[0][1])][1]
    before, made, start = _recorded[first.address], prefetcher.order.reads, time.monotonic_ns()
    tracing.enter_use(first.name)
    try:
        result = call()
    finally:
        tracing.leave_use()
    duration = time.monotonic_ns() - start
    if _recorded[first.address] == before:
        _recorded[first.address] += 1
        reads = reads if made == prefetcher.order.reads else _gemm  # experts may be staged whole
        parts = [part for weight, view in views for part in reads(weight, view, args)]
        for index, part in enumerate(parts):
            share = duration // len(parts)
            tracing.use(*part, start + index * share, share)
    return result


def copied(paged: Iterable[torch.Tensor], what: RecordType) -> None:
    """Record copies to or from those paged tensors on a copy stream, which are not timed."""
    how = UseFlags.STAGED | (UseFlags.WRITTEN if what is RecordType.SENT else UseFlags.READ)
    for tensor in paged:
        weight = offloaded(tensor)  # asking for its address would lower its copy-on-write flag
        address = weight.address + byte_offset(tensor) if weight else tensor.data_ptr()
        tracing.record(Event(what, address, tensor.nbytes, tracing.ALL_SPILLED_BYTES))
        tracing.use(address, tensor.nbytes, how)


def _gemm(weight: Weight, tensor: torch.Tensor, args: Sequence[Any]) -> Iterator[_Read]:
    _, prefetcher = WEIGHTS[storage_key(tensor)]
    buffer, offset, _ = weight.extent
    step = prefetcher.step_for(Extent(buffer, offset + byte_offset(tensor), span(tensor)))
    how = UseFlags.STAGED if step.is_staged and prefetcher.spills else UseFlags.READ
    yield step.source.extent.address, step.source.extent.size, how


def _unstaged(weight: Weight, tensor: torch.Tensor, args: Sequence[Any]) -> Iterator[_Read]:
    """The prefetcher saw no whole read, so any indices are taken to choose rows."""
    indices = [t for t in tensors_in(args) if t.dtype is torch.int64 and t.dim() == 1]
    if indices and tensor.dim() > 1:
        return _rows(weight, tensor, indices[0].tolist())
    return iter([(weight.address + byte_offset(tensor), span(tensor), UseFlags.READ)])


def _look_up(weight: Weight, table: torch.Tensor, args: Sequence[Any]) -> Iterator[_Read]:
    return _rows(weight, table, args[1].flatten().tolist())


def _pick(weight: Weight, tensor: torch.Tensor, args: Sequence[Any]) -> Iterator[_Read]:
    indices, *others = args[1]
    by_rows = not others and indices.dtype in (torch.int32, torch.int64)
    return _rows(weight, tensor, indices.flatten().tolist() if by_rows else range(len(tensor)))


def _groups(weight: Weight, tensor: torch.Tensor, args: Sequence[Any]) -> Iterator[_Read]:
    rows, _, ends, *_ = (*args, None)
    if ends is None or rows.dim() != 2 or tensor.dim() != 3:
        return _rows(weight, tensor, range(len(tensor)))
    groups = enumerate(pairwise([0, *ends.tolist()]))
    return _rows(weight, tensor, (index for index, (start, end) in groups if end > start))


_SPARSE_READS: dict[str, tuple[Sequence[int], Reads]] = {
    "embedding": ([0], _look_up),
    "index.Tensor": ([0], _pick),
    "_grouped_mm": ([1], _groups),
}
"""These operators read only some rows. To learn which, the host waits for the device."""


def _rows(weight: Weight, tensor: torch.Tensor, rows: Iterable[int]) -> Iterator[_Read]:
    """The rows that start in one granule count as lying together."""
    start, size = weight.address + byte_offset(tensor), tensor.nbytes // len(tensor)
    granules: dict[int, list[int]] = {}
    for row in sorted({row % len(tensor) for row in rows}):
        address = start + row * tensor.stride(0) * tensor.itemsize
        granules.setdefault(address // GRANULE, []).append(address)
    for addresses in granules.values():
        yield addresses[0], len(addresses) * size, UseFlags.READ


def _weights_among(tensors: Sequence[torch.Tensor]) -> _Views:
    """A GEMM with no rows, as for an expert that nothing chose, reads nothing."""
    found = []
    for tensor in tensors if all(tensor.numel() for tensor in tensors) else ():
        weight = WEIGHTS.get(storage_key(tensor), (None,))[0]
        if weight and byte_offset(tensor) + span(tensor) <= weight.nbytes:
            found.append((weight, tensor))
    return found
