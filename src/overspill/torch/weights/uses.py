"""Recording which weights operators use. None of this runs without a trace."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch

from overspill._base.sizes import GRANULE
from overspill.memory import tracing
from overspill.memory.native import Event
from overspill.memory.staging import Extent
from overspill.memory.tracing import Happening, Use
from overspill.torch import compat
from overspill.torch.storage import span, storage_key
from overspill.torch.weights.registry import ADOPTED, WEIGHTS, Watched

_Read = tuple[int, int, Use]
"""An address, a size, and how."""
Reads = Callable[[Watched, torch.Tensor, Sequence[Any]], Iterable[_Read]]
"""What an operator with those arguments has just read of a view of a weight."""

_recorded: Counter[int] = Counter()  # by the weight's address


def recorded(
    stand_in: Callable[..., Any], positions: Sequence[int], reads: Reads
) -> Callable[..., Any]:
    """Where a kernel calls other products with the weight, only those are recorded."""

    def record(keys: Any, *args: Any, **kwargs: Any) -> Any:
        weight, tensor = _weight_among([args[position] for position in positions])
        if weight is None or not tracing.is_on() or weight.pager.target.is_capturing():
            return stand_in(keys, *args, **kwargs)
        before, start = _recorded[weight.address], time.monotonic_ns()
        tracing.enter_use(weight.name)
        try:
            result = stand_in(keys, *args, **kwargs)
        finally:
            tracing.leave_use()
        duration = time.monotonic_ns() - start
        if _recorded[weight.address] == before:
            _recorded[weight.address] += 1
            parts = list(reads(weight, tensor, args))
            for index, part in enumerate(parts):
                share = duration // len(parts)
                tracing.use(*part, start + index * share, share)
        return result

    return compat.untraced(record)


def copied(homes: Iterable[torch.Tensor], what: Happening) -> None:
    """By a lane, whose copies are not timed."""
    how = Use.STAGED | (Use.WRITTEN if what is Happening.SENT else Use.READ)
    for home in homes:
        weight = WEIGHTS.get(storage_key(home))  # asking for its address would lower its mark
        address = weight.address + _offset(home) if weight else home.data_ptr()
        tracing.record(Event(what, address, home.nbytes, tracing.WHAT_IS_SPILLED))
        tracing.use(address, home.nbytes, how)


def product(weight: Watched, tensor: torch.Tensor, _: Sequence[Any]) -> Iterator[_Read]:
    extent = Extent(weight.buffer, weight.offset + _offset(tensor), span(tensor))
    source, is_staged = weight.pager.served_from(extent)
    yield source.buffer.address + source.offset, source.size, Use.STAGED if is_staged else Use.READ


def _look_up(weight: Watched, table: torch.Tensor, args: Sequence[Any]) -> Iterator[_Read]:
    return _rows(weight, table, args[1].flatten().tolist())


def _pick(weight: Watched, tensor: torch.Tensor, args: Sequence[Any]) -> Iterator[_Read]:
    indices, *others = args[1]
    by_rows = not others and indices.dtype in (torch.int32, torch.int64)
    return _rows(weight, tensor, indices.flatten().tolist() if by_rows else range(len(tensor)))


def _groups(weight: Watched, tensor: torch.Tensor, args: Sequence[Any]) -> Iterator[_Read]:
    rows, _, ends, *_ = (*args, None)
    if ends is None or rows.dim() != 2 or tensor.dim() != 3:
        return _rows(weight, tensor, range(len(tensor)))
    groups = enumerate(pairwise([0, *ends.tolist()]))
    return _rows(weight, tensor, (index for index, (start, end) in groups if end > start))


SELECTIONS: dict[str, tuple[Sequence[int], Reads]] = {
    "embedding": ([0], _look_up),
    "index.Tensor": ([0], _pick),
    "_grouped_mm": ([1], _groups),
}
"""Operators that read only some rows. To learn which, the host waits for the device."""


def _rows(weight: Watched, tensor: torch.Tensor, rows: Iterable[int]) -> Iterator[_Read]:
    """The rows that start in one granule count as lying together."""
    start, size = weight.address + _offset(tensor), tensor.nbytes // len(tensor)
    granules: dict[int, list[int]] = {}
    for row in sorted({row % len(tensor) for row in rows}):
        address = start + row * tensor.stride(0) * tensor.itemsize
        granules.setdefault(address // GRANULE, []).append(address)
    for addresses in granules.values():
        yield addresses[0], len(addresses) * size, Use.READ


def _weight_among(tensors: Sequence[torch.Tensor]) -> tuple[Watched | None, torch.Tensor]:
    """A product with no rows, as for an expert that nothing chose, reads nothing."""
    for tensor in tensors if all(tensor.numel() for tensor in tensors) else ():
        key = storage_key(tensor)
        weight = WEIGHTS.get(key) or ADOPTED.get(key)
        if weight and _offset(tensor) + span(tensor) <= weight.nbytes:
            return weight, tensor
    return None, tensors[0]


def _offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize
