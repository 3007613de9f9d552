"""Optimizer state: a home for each tensor, resident as far as its share goes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from overspill.memory.heap import Heap
from overspill.torch import pointers
from overspill.torch.runtime import HOMES, Annex
from overspill.torch.storage import is_plain, ordinary_bytes, tensors_in, view_on
from overspill.torch.training.activations import LEAST_PAGED
from overspill.torch.weights.registry import offloaded

_WHAT = "optimizer's state"


class State:
    def __init__(self, annex: Annex, gradients: Heap) -> None:
        self.annex = annex
        self.heap = Heap(annex.space)
        self.share = 0
        self.has_stepped = False
        self._gradients = gradients
        self._left_bytes = 0

    def spills(self, tensor: object) -> bool:
        """Whether it is a weight, a gradient or state with pages in the slow tier."""
        if not (isinstance(tensor, torch.Tensor) and is_plain(tensor)):
            return False
        if weight := offloaded(tensor):
            return weight.extent.buffer.slow_bytes > 0
        if tensor.untyped_storage().resizable():
            return False
        where = (tensor.data_ptr(), tensor.nbytes)
        return self.heap.spills(*where) or self._gradients.spills(*where)

    def homes_for(
        self, values: Iterable[object], *, is_loaded: bool = False
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """A new home for each tensor that lacks one and may move, and the tensor.

        The caller points it there only once the copy is queued, so that Ctrl-C loses nothing.
        """
        for tensor in filter(self._lacks_home, tensors_in(values)):
            if not _may_move(tensor, is_loaded=is_loaded):
                self._left_bytes += tensor.numel() * tensor.itemsize * (not is_loaded)
                continue
            with self.annex.lock:
                share = min(self.share, self.heap.fast_bytes + self.annex.space.budget.room())
                home = self.annex.lend(self.heap, tensor.nbytes, _WHAT, share)
                self.annex.space.budget.counters.optimizer_bytes = self.heap.used_bytes
            if home is not None:
                yield view_on(home.untyped_storage(), tensor), tensor

    def take_in(self, values: Iterable[object], *, is_loaded: bool = False) -> None:
        """One at a time, so that each frees its memory before the next takes any."""
        for home, tensor in self.homes_for(values, is_loaded=is_loaded):
            tensor.data = home.copy_(tensor)

    def keep_if_captured(self, values: Iterable[object]) -> None:
        """A CUDA graph may hold the address of any state that is there before a step."""
        if pointers.captures != self.annex.captures:
            for tensor in filter(is_plain, filter(self._lacks_home, tensors_in(values))):
                pointers.keep(tensor.untyped_storage())

    def end_step(self) -> None:
        nbytes, self._left_bytes, self.has_stepped = self._left_bytes, 0, True
        self.annex.warn_outside(
            _WHAT,
            nbytes,
            "The optimizer keeps views of it or its addresses, or it is in very small tensors or "
            "tensor subclasses. Use one of PyTorch's optimizers, or leave that much memory free.",
        )

    def report_compiled(self, values: Iterable[object]) -> None:
        if not self.annex.has_warned(_WHAT):
            self.annex.warn_outside(
                _WHAT,
                ordinary_bytes(filter(self._lacks_home, tensors_in(values)), self.annex.device),
                "A compiled step does not page new state. Take the first step without compiling.",
            )

    def _lacks_home(self, tensor: torch.Tensor) -> bool:
        if tensor.device != self.annex.device:
            return False
        if not is_plain(tensor):
            return True
        return not offloaded(tensor) and not self.heap.holds(tensor.data_ptr())


def _may_move(tensor: torch.Tensor, *, is_loaded: bool) -> bool:
    if tensor.requires_grad or not is_plain(tensor) or tensor.nbytes < LEAST_PAGED:
        return False
    # Memory that PyTorch did not allocate may be another library's array. A checkpoint's is not.
    is_ours = tensor.untyped_storage().resizable() or tensor.untyped_storage() in HOMES
    return (is_ours or is_loaded) and pointers.may_move(tensor)
