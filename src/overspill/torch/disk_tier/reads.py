"""Turning a view of a shelved weight into a plain tensor, reading no more of it than is needed."""

from __future__ import annotations

import torch

from overspill._base.sizes import ALIGNMENT
from overspill.torch.disk_tier.store import Contents
from overspill.torch.storage import span

# Every function here is for a caller that has the shelf's turn. `view` gives only a layout.


def whole(contents: Contents, view: torch.Tensor, *, lent: bool) -> torch.Tensor:
    """If `lent`, it may lie in the scratch, and is good until the next read."""
    shelf, region = contents.shelf, contents.region
    if not view.numel():
        return torch.empty_strided(view.shape, view.stride(), dtype=view.dtype, device=view.device)
    first = int(view.storage_offset()) * view.itemsize
    start, end = first - first % ALIGNMENT, first + span(view)  # kernels differ by alignment
    if contents.packed is not None:
        shelf.unpack(contents, contents.packed)
        memory = shelf.scratch[start:end] if lent else shelf.scratch[start:end].clone()
    else:
        memory = _room(contents, end - start, lent=lent)
        if end - start == region.size:
            shelf.read_whole(region, memory)
        else:
            shelf.read([region.part(start, end - start)], memory)
    return _laid_out(memory[first - start :], view)


def rows(
    contents: Contents, view: torch.Tensor, indices: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Only the rows that `indices` name, and their indices among those. None to read it whole."""
    is_plain = view.is_contiguous() and view.dim() > 1 and view.numel() and indices.numel()
    if contents.packed is not None or not is_plain:
        return None
    unique, inverse = indices.unique(return_inverse=True)
    numbers = unique.tolist()
    if numbers[0] < 0 or numbers[-1] >= len(view):
        return None
    size, first = view.nbytes // len(view), int(view.storage_offset()) * view.itemsize
    memory = _room(contents, size * len(numbers), lent=True)
    parts = [contents.region.part(first + at * size, count * size) for at, count in _runs(numbers)]
    contents.shelf.read(parts, memory)
    table = memory.view(view.dtype).view(len(numbers), *view.shape[1:])
    return table, torch.empty_like(indices).copy_(inverse)


def groups(contents: Contents, view: torch.Tensor, ends: torch.Tensor) -> torch.Tensor | None:
    """All of a layer's experts, of which only those that have rows to multiply are read."""
    region, size = contents.region, view.stride(0) * view.itemsize
    is_bank = not view.storage_offset() and len(view) * size == span(view) == region.size
    if contents.packed is not None or not is_bank or ends.shape != view.shape[:1]:
        return None
    bounds = [0, *ends.tolist()]
    runs = _runs([number for number in range(len(view)) if bounds[number] != bounds[number + 1]])
    memory = _room(contents, region.size, lent=True)
    parts = [region.part(at * size, count * size) for at, count in runs]
    contents.shelf.read(parts, memory, in_place_of=region)
    return _laid_out(memory, view)


def _room(contents: Contents, size: int, *, lent: bool) -> torch.Tensor:
    scratch = contents.shelf.scratch
    return scratch[:size] if lent and size <= len(scratch) else scratch.new_empty(size)


def _laid_out(memory: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    return memory[: span(view)].view(view.dtype).as_strided(view.shape, view.stride())


def _runs(numbers: list[int]) -> list[tuple[int, int]]:
    """The start and length of each run of consecutive ones."""
    runs: list[tuple[int, int]] = []
    for number in numbers:
        start, count = runs.pop() if runs and sum(runs[-1]) == number else (number, 0)
        runs.append((start, count + 1))
    return runs
