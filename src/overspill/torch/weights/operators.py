"""This module overrides ATen kernels in PyTorch's dispatcher, while any weight spills.

An override sits below autograd, autocast and `torch.compile`. It finds a weight by its storage and
calls the original kernel, so the model's code, its parameters and its gradients are untouched.

To add an operator whose weight should be prefetched, add a row to `GEMMS`.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from overspill.memory import tracing
from overspill.torch import compat
from overspill.torch.patches import Kernel, Patch, override_kernels
from overspill.torch.weights import autocast, trace_events
from overspill.torch.weights.experts import StackedExperts
from overspill.torch.weights.prefetcher import Prefetcher
from overspill.torch.weights.registry import WEIGHTS
from overspill.torch.weights.weight import Weight


class GemmOperand(NamedTuple):
    """These are the positions of an argument that may be a weight, and of the other operand."""

    position: int
    other: int
    summed_dim: int
    """The GEMM sums over this dimension of the other operand."""


_MM = (GemmOperand(1, 0, -1), GemmOperand(0, 1, -2))
_ADDMM = (GemmOperand(2, 1, -1), GemmOperand(1, 2, -2))
GEMMS: dict[str, tuple[GemmOperand, ...]] = {
    "mm": _MM,
    "mm.out": _MM,
    "bmm": _MM,
    "bmm.out": _MM,
    "addmm": _ADDMM,
    "addmm.out": _ADDMM,
    "_addmm_activation": _ADDMM,
    "baddbmm": _ADDMM,
    "baddbmm.out": _ADDMM,
    "convolution": (GemmOperand(1, 0, 1),),
    "convolution_backward": (GemmOperand(2, 1, 1),),
}
"""These operators only read those arguments, and keep no reference to them."""

discover: Callable[[torch.Tensor], None] | None = None
"""Under `overspill run`, this is shown each unknown operand, and may register it."""


@functools.cache
def gemm_overrides(device_type: str) -> Patch:
    wrappers = {name: partial(_gemm, operands) for name, operands in GEMMS.items()}
    return Patch(partial(_override, {**wrappers, "embedding": _embedding}, device_type))


@functools.cache
def expert_overrides(device_type: str) -> Patch:
    """Return the overrides that see routing. They are apart, since they slow all indexing."""
    wrappers = {"index.Tensor": _index, "_grouped_mm": _grouped_mm}
    return Patch(partial(_override, wrappers, device_type))


def _override(wrappers: Mapping[str, Callable[..., Kernel]], device: str, undo: ExitStack) -> None:
    def wrap(name: str, original: Kernel) -> Kernel:
        kernel = compat.untraced(wrappers[name](original))
        positions = [operand.position for operand in GEMMS.get(name, ())]
        return trace_events.recorded(name, kernel, positions) if tracing.is_on() else kernel

    override_kernels(wrappers, wrap, device.upper(), undo)


def _gemm(operands: tuple[GemmOperand, ...], original: Kernel) -> Kernel:
    first, second, _ = operands[0]

    def gemm(keys: Any, *args: Any, **kwargs: Any) -> Any:
        autocast.limit_cache(args[first], args[second])
        for position, other_position, summed_dim in operands:
            tensor = args[position]
            entry = WEIGHTS.get(id(tensor.untyped_storage())) or _discovered(tensor)
            if entry and entry[1].spills:
                shape = args[other_position].shape
                if len(shape) < 2 or not (tensor.numel() and shape.numel()):
                    break
                rows, kernel = shape.numel() // shape[summed_dim], partial(original, keys, **kwargs)
                return entry[1].gemm(entry[0], rows, kernel, args, position)
        return original(keys, *args, **kwargs)

    return gemm


def _discovered(tensor: torch.Tensor) -> tuple[Weight, Prefetcher] | None:
    if discover is None:
        return None
    discover(tensor)
    return WEIGHTS.get(id(tensor.untyped_storage()))


def _embedding(original: Kernel) -> Kernel:
    def embedding(keys: Any, table: Any, indices: Any, *args: Any, **kwargs: Any) -> Any:
        entry = WEIGHTS.get(id(table.untyped_storage())) or _discovered(table)
        if entry and table.dim() == 2:
            entry[1].lookup(entry[0], lambda: indices.numel() * table.shape[1] * table.itemsize)
        return original(keys, table, indices, *args, **kwargs)

    return embedding


def _index(original: Kernel) -> Kernel:
    def index(keys: Any, tensor: Any, indices: Any) -> Any:
        result = original(keys, tensor, indices)  # a wrong index gives PyTorch's own error
        chosen, *others = indices
        if not others and getattr(chosen, "dtype", None) in (torch.int32, torch.int64):
            _note_routing(tensor, lambda experts: experts.note_indices(chosen))
        return result

    return index


def _grouped_mm(original: Kernel) -> Kernel:
    def grouped_mm(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(keys, *args, **kwargs)
        rows, tensor, ends, *_ = (*args, None)
        if ends is not None and rows.dim() == 2:
            _note_routing(tensor, lambda experts: experts.note_groups(ends, len(rows)))
        return result

    return grouped_mm


def _note_routing(tensor: torch.Tensor, note: Callable[[StackedExperts], int]) -> None:
    if tensor.dim() == 3 and (entry := WEIGHTS.get(id(tensor.untyped_storage()))):
        weight, prefetcher = entry
        experts = prefetcher.experts.get(weight.block)
        if experts and len(tensor) == experts.count:
            prefetcher.lookup(weight, partial(note, experts))
