"""This is the fast path for an operator that is called again with the same whole weights.

Decoding is CPU-bound, and choosing how to serve a call takes longer than launching its kernel.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from overspill.torch.patches import Kernel
from overspill.torch.weights.operands import Operand, call_with_aliases
from overspill.torch.weights.registry import WEIGHTS


class _Call(NamedTuple):
    found: Sequence[Operand]
    activations: int
    """The argument at this position gives the number of rows."""


class RepeatedCalls:
    """This remembers one operator's calls, each with its largest weight."""

    def __init__(self, name: str, *, is_custom: bool) -> None:
        self._name, self._is_custom = name, is_custom
        self._position: int | None = None

    def remember(self, args: Sequence[Any], found: Sequence[Operand], read: Sequence[int]) -> None:
        """Remember the call if it is like a GEMM, with activations and whole weights."""
        _, position, largest, prefetcher = found[0]
        if any(w.nbytes != size or each is not prefetcher for size, _, w, each in found):
            return
        others = {*range(len(args))}.intersection(read).difference(each.position for each in found)
        inputs = {at: args[at] for at in others if isinstance(args[at], torch.Tensor)}
        if any(
            each.dtype in (torch.int32, torch.int64) or each.is_nested for each in inputs.values()
        ):
            return
        if matrices := [at for at, each in inputs.items() if each.dim() > 1]:
            self._position = position
            largest.calls[self._name] = _Call(found, max(matrices, key=lambda at: args[at].numel()))

    def serve(self, original: Kernel, args: Sequence[Any]) -> tuple[Any] | None:
        """Return the result in a tuple, if the call is known and at most one weight is spilled."""
        if self._position is None:
            return None
        try:
            entry = WEIGHTS.get(id(args[self._position].untyped_storage()))
            if not (entry and entry[1].spills and (call := entry[0].calls.get(self._name))):
                return None
            found, shape = call.found, args[call.activations].shape
            (after, position, largest, prefetcher), *rest = found
            if position != self._position or args[position].nbytes != after:
                return None
            for size, at, weight, _ in rest:
                if weight.extent.buffer.slow_bytes or args[at].nbytes != size:
                    return None
                if weight.storage() is not args[at].untyped_storage():
                    return None
            rows = shape.numel() // shape[-1]
        except (AttributeError, IndexError, RuntimeError, ZeroDivisionError):  # it is another kind
            return None

        def kernel(*served: Any) -> Any:
            for _, at, weight, _ in rest:  # these are resident, and are only counted
                prefetcher.read(self._name, weight, rows, _do_nothing, served, at, after)
            return call_with_aliases(original, args, found, self._is_custom, *served)

        return (prefetcher.read(self._name, largest, rows, kernel, args, position),)


def _do_nothing(*_: object) -> None:
    pass
