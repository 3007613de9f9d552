"""Giving restored tensors the strides, the alignment and the shared storage that they had."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from overspill.state.job.overlap import Claim, clusters
from overspill.state.job.schema import Spec, footprint_of
from overspill.state.job.tensors import WIDEST_ALIGNMENT, TensorItem, offset_of
from overspill.torch import compat
from overspill.torch.storage import span, storage_key


def shared(items: Iterable[TensorItem]) -> dict[str, Spec]:
    """The specs of those that overlap in one storage, each with its place there."""
    named = {item.spec.name: item for item in items if item.spec.nbytes and item.can_be_copied}
    storages: dict[int, list[str]] = {}
    for name, item in named.items():
        storages.setdefault(storage_key(item.value), []).append(name)
    specs = {}
    for names in (each for each in storages.values() if len(each) > 1):
        for group in clusters(Claim(name, named[name].footprint()) for name in names):
            offsets = {name: offset_of(named[name].value) for name, _ in group}
            origin = min(offsets.values()) // WIDEST_ALIGNMENT * WIDEST_ALIGNMENT
            for name, offset in offsets.items():
                place = {"offset": offset - origin, "storage": group[0].name}
                specs[name] = named[name].in_full()._replace(**place)  # type: ignore[arg-type]
    return specs


def lay_out(group: Sequence[tuple[TensorItem, Spec]]) -> None:
    """Point the tensors of one kept storage at their places in it. Each stays the same object.

    A tensor whose memory something else uses stays as it is.
    """
    movable = [(item.value, spec) for item, spec in group if _can_move(item)]
    if not movable:
        return
    start = min(spec.offset for _, spec in group)
    end = max(footprint_of(spec).end for _, spec in group)
    for item, spec in group:
        is_whole = item.can_be_copied and (spec.offset, span(item.value)) == (start, end - start)
        shift = offset_of(item.value) - spec.offset
        is_aligned = not any(shift % each.itemsize for _, each in group)
        if is_whole and is_aligned and _fits(item, spec, is_alone=len(group) == 1):
            storage = item.value.untyped_storage()
            movable = [each for each in movable if each[0] is not item.value]
            break
    else:
        storage, shift = torch.UntypedStorage(end, device=movable[0][0].device), 0
    for tensor, spec in movable:
        if tensor.device == storage.device:
            _move(tensor, storage, spec.offset + shift, spec.strides or ())


def _can_move(item: TensorItem) -> bool:
    """A storage that NumPy, another process or a pager uses cannot be resized."""
    if item.is_paged or item.value.grad_fn is not None:
        return False
    return compat.tensors_on(item.value.untyped_storage()) == 1


def _fits(item: TensorItem, spec: Spec, *, is_alone: bool) -> bool:
    """Others may only be put in memory that the tensor fills."""
    if item.spec.strides != spec.strides:
        return False
    if not _can_move(item):
        return footprint_of(spec).is_dense()
    is_aligned = (offset_of(item.value) - spec.offset) % WIDEST_ALIGNMENT == 0
    return is_aligned and (is_alone or footprint_of(spec).is_dense())


def _move(
    tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, strides: Sequence[int]
) -> None:
    size, steps = tensor.itemsize, [step // tensor.itemsize for step in strides]
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        view = tensor.new_empty(0).set_(storage, offset // size, tensor.shape, steps)
        once = tuple(slice(None) if step else slice(1) for step in steps)  # it may be expanded
        view[once].copy_(tensor[once])
        tensor.data = view
