"""A copy of a layer's spilled rows, made ahead of their use, and the proof that it is current.

It is made only if the layer's own two tensors are the only way to the rows. Until it is used, those
two have a class that notices any use of their data. The version counter would miss `keys.data`, and
a tensor over our own pages cannot carry the copy-on-write flag.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

from overspill.torch import compat
from overspill.torch.kv_cache.paged_buffer import Fetched, Pair, Tape

_plain: Any = torch.Tensor
_METADATA = frozenset(
    (
        *(getattr(_plain, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
        *(_plain.size, _plain.dim, _plain.numel),
    )
)


class _Untouched(torch.Tensor):
    """It turns into a plain tensor at its first use."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _METADATA and (used := compat.find_tensors(cls, (args, kwargs))):
            for tensor in used:
                tensor.__class__ = torch.Tensor
            return function(*args, **kwargs or {})
        with compat.without_subclasses():
            return function(*args, **kwargs or {})


class Prefetch:
    def __init__(self, tape: Tape, pair: Pair, rows: range) -> None:
        self._pair = [weakref.ref(tensor) for tensor in pair]
        self._fetched = tape.fetch(rows)
        for tensor in pair:
            tensor.__class__ = _Untouched

    @classmethod
    def start(cls, tape: Tape, pair: Pair) -> Prefetch | None:
        is_shared = tape.is_viewed(but_for=2) or any(map(compat.native_references, pair))
        if is_shared or tape.is_address_kept() or not (rows := tape.rows_of(pair)):
            return None
        return cls(tape, pair, rows)

    def end(self) -> Fetched | None:
        """Return the copy, if it is still current."""
        untouched: list[Any] = [each for ref in self._pair if type(each := ref()) is _Untouched]
        for tensor in untouched:
            tensor.__class__ = torch.Tensor
        return self._fetched if len(untouched) == len(self._pair) else None
