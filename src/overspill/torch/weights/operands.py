"""This module gives a kernel other tensors in its weights' places, which it cannot tell from them.

A staged weight becomes a view of its slot. Any other becomes a view of its own memory with another
storage, since many kernels ask for a pointer that they could write through, and that would lower
the weight's copy-on-write flag. Raising the flag again would race with other threads' reads.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from overspill.torch import compat
from overspill.torch.patches import Kernel
from overspill.torch.storage import byte_offset, bytes_at, storage_key, tensors_in, view_at
from overspill.torch.weights.prefetcher import Prefetcher
from overspill.torch.weights.weight import Weight


class Operand(NamedTuple):
    """An operand is a view of a weight among a call's arguments."""

    size: int
    position: int
    weight: Weight
    prefetcher: Prefetcher


def alias_of(weight: Weight, view: torch.Tensor) -> torch.Tensor:
    """Return the view on another storage at the same address, if it has a flag to lose."""
    if not compat.is_clean(view) or view.is_conj() or view.is_neg():
        return view
    key = dtype, shape, strides, offset = (
        view.dtype,
        view.shape,
        view.stride(),
        view.storage_offset(),
    )
    if (alias := weight.aliases.get(key)) is None:
        with torch.inference_mode(False):
            if (whole := weight.aliases.get(dtype)) is None:
                size = weight.nbytes - weight.nbytes % view.itemsize
                whole = weight.aliases[dtype] = bytes_at(weight.address, size, view.device).view(
                    dtype
                )
            alias = whole.as_strided(shape, strides, offset)
        if view.nbytes == weight.nbytes:  # there may be any number of slices
            weight.aliases[key] = alias
    return alias


def call_with_aliases(
    kernel: Kernel, args: Sequence[Any], found: Sequence[Operand], is_custom: bool, *served: Any
) -> Any:
    """Run a kernel that only reads the weights found in `args`, some of which `served` has staged.

    A custom operator also sees each weight's class and attributes. Should a kernel return a view of
    a weight after all, its caller gets that view on the weight's own storage.
    """
    operands, replaced = list(served), set()
    for _, position, weight, _ in found:
        view, other = args[position], served[position]
        if other is not view or (other := alias_of(weight, view)) is not view:
            replaced.add(id(other.untyped_storage()))
            if is_custom and (type(view) is not torch.Tensor or vars(view)):
                vars(other := compat.as_instance_of(type(view), other)).update(vars(view))
            operands[position] = other
    result = kernel(*operands)
    if replaced:
        for output in (result,) if isinstance(result, torch.Tensor) else tensors_in([result]):
            if compat.has_storage(output) and storage_key(output) in replaced:
                swap = partial(_on_the_weight, output, args, found, operands)
                result = compat.map_tensors(torch.Tensor, swap, result)
    return result


def _on_the_weight(
    output: torch.Tensor,
    args: Sequence[Any],
    found: Sequence[Operand],
    operands: Sequence[Any],
    tensor: torch.Tensor,
) -> torch.Tensor:
    for _, position, weight, _ in found if tensor is output else ():
        view, other = args[position], operands[position]
        start = compat.address_for_reading(other) - byte_offset(view)
        if 0 <= (offset := compat.address_for_reading(output) - start) < weight.nbytes:
            layout = offset // output.itemsize, output.shape, output.stride()
            return view_at(view.untyped_storage(), output.dtype, layout)
    return tensor
