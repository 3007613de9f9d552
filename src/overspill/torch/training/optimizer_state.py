"""Each tensor of optimizer state gets a backing buffer, in a heap whose start is resident."""

from collections.abc import Iterable, Iterator

import torch

from overspill.memory.heap import Heap
from overspill.torch.auxiliary_pool import BACKING_STORAGES, AuxiliaryPool
from overspill.torch.storage import is_plain, ordinary_bytes, tensors_in, view_on
from overspill.torch.training.activations import LEAST_PAGED
from overspill.torch.weights import pointers
from overspill.torch.weights.registry import offloaded

_WHAT = "optimizer's state"


class StateOffloader:
    def __init__(self, pool: AuxiliaryPool, gradients: Heap) -> None:
        self.pool, self.heap, self._gradients = pool, Heap(pool.space), gradients
        self.share = self._placed_bytes = self._unmovable_bytes = 0
        self.has_stepped = False

    def has_grown(self) -> bool:
        """Return whether there is new state since `place`. The card may have been full then."""
        return self.heap.used_bytes > self._placed_bytes

    def place(self) -> bool:
        buffer = self.heap.buffer
        is_done = self.pool.move_pages({buffer: buffer.round_down(self.share)} if buffer else {})
        if is_done:
            self._placed_bytes = self.heap.used_bytes
        return is_done

    def spills(self, tensor: object) -> bool:
        """Return whether it is a weight, a gradient or state with pages in the slow tier."""
        if not (isinstance(tensor, torch.Tensor) and is_plain(tensor)):
            return False
        if weight := offloaded(tensor):
            return weight.extent.buffer.slow_bytes > 0
        if tensor.untyped_storage().resizable():
            return False
        where = (tensor.data_ptr(), tensor.nbytes)
        return self.heap.spills(*where) or self._gradients.spills(*where)

    def allocate_for(
        self, values: Iterable[object], *, is_loaded: bool = False
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield a new backing buffer for each unpaged tensor that may move, with the tensor.

        The caller points it there only once the copy is queued, so that Ctrl-C loses nothing.
        """
        for tensor in self._unpaged(values):
            if not _may_move(tensor, is_loaded=is_loaded):
                self._unmovable_bytes += tensor.numel() * tensor.itemsize * (not is_loaded)
                continue
            with self.pool.lock:
                share = min(self.share, self.heap.fast_bytes + self.pool.budget.room())
                backing = self.pool.allocate(self.heap, tensor.nbytes, _WHAT, share)
                self.pool.budget.counters.optimizer_bytes = self.heap.used_bytes
            if backing is not None:
                yield view_on(backing.untyped_storage(), tensor), tensor

    def page(self, values: Iterable[object], *, is_loaded: bool = False) -> None:
        """Move one tensor at a time, so that each frees its memory before the next takes any."""
        for backing, tensor in self.allocate_for(values, is_loaded=is_loaded):
            tensor.data = backing.copy_(tensor)

    def keep_if_captured(self, values: Iterable[object]) -> None:
        """A CUDA graph may hold the address of any state that is there before a step."""
        if pointers.captures != self.pool.captures_before:
            for tensor in filter(is_plain, self._unpaged(values)):
                pointers.keep(tensor.untyped_storage())

    def end_step(self) -> None:
        nbytes, self._unmovable_bytes, self.has_stepped = self._unmovable_bytes, 0, True
        self.pool.warn_outside(
            _WHAT,
            nbytes,
            "The optimizer keeps views of it or its addresses, or it is in very small tensors or "
            "tensor subclasses. Use one of PyTorch's optimizers, or leave that much memory free.",
        )

    def report_compiled(self, values: Iterable[object]) -> None:
        if _WHAT not in self.pool.reported:
            why = "A compiled step does not page new state. Take the first step without compiling."
            nbytes = ordinary_bytes(self._unpaged(values), self.pool.device)
            self.pool.warn_outside(_WHAT, nbytes, why)

    def _unpaged(self, values: Iterable[object]) -> Iterator[torch.Tensor]:
        for tensor in (each for each in tensors_in(values) if each.device == self.pool.device):
            if not (is_plain(tensor) and (offloaded(tensor) or self.heap.holds(tensor.data_ptr()))):
                yield tensor


def _may_move(tensor: torch.Tensor, *, is_loaded: bool) -> bool:
    if tensor.requires_grad or not is_plain(tensor) or tensor.nbytes < LEAST_PAGED:
        return False
    # Memory that PyTorch did not allocate may be another library's array. A checkpoint's is not.
    is_ours = tensor.untyped_storage().resizable() or tensor.untyped_storage() in BACKING_STORAGES
    return (is_ours or is_loaded) and pointers.may_move(tensor)
