"""Optimizer state: a home for each tensor, resident as far as its share goes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from overspill.memory.heap import Heap
from overspill.torch.annex import Annex
from overspill.torch.storage import is_alone, is_plain, storage_key, view_on
from overspill.torch.training.stash import LEAST_PAGED
from overspill.torch.weights import WEIGHTS


class State:
    def __init__(self, annex: Annex, gradients: Heap) -> None:
        self.annex = annex
        self.heap = Heap(annex.space)
        self.share = 0
        self.has_stepped = False
        self._gradients = gradients

    def spills(self, tensor: object) -> bool:
        """Whether it is a weight, a gradient or state with pages in the slow tier."""
        if not (isinstance(tensor, torch.Tensor) and is_plain(tensor)):
            return False
        if weight := WEIGHTS.get(storage_key(tensor)):
            return weight.buffer.slow_bytes > 0
        if tensor.untyped_storage().resizable():
            return False
        where = (tensor.data_ptr(), tensor.nbytes)
        return self.heap.spills(*where) or self._gradients.spills(*where)

    def homes_for(self, values: Iterable[object]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """A new home for each tensor that lacks one, and the tensor.

        The caller points it there only once the copy is queued, so that Ctrl-C loses nothing.
        """
        for tensor in filter(self._needs_home, _tensors_in(values)):
            with self.annex.lock:
                share = min(self.share, self.heap.fast_bytes + self.annex.space.room())
                home = self.annex.lend(self.heap, tensor.nbytes, "optimizer's state", share)
                self.annex.space.optimizer_bytes = self.heap.used_bytes
            if home is not None:
                yield view_on(home.untyped_storage(), tensor), tensor

    def take_in(self, values: Iterable[object]) -> None:
        """One at a time, so that each frees its memory before the next takes any."""
        for home, tensor in self.homes_for(values):
            tensor.data = home.copy_(tensor)

    def _needs_home(self, tensor: torch.Tensor) -> bool:
        if tensor.device != self.annex.device or tensor.requires_grad or not is_plain(tensor):
            return False
        if tensor.nbytes < LEAST_PAGED or storage_key(tensor) in WEIGHTS:
            return False
        return not self.heap.holds(tensor.data_ptr()) and is_alone(tensor)


def _tensors_in(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)
