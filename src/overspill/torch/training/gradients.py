"""Gradients that have no room are evicted while the backward pass runs on."""

import weakref
from collections import deque
from typing import NamedTuple

import torch

from overspill.memory.budget import Charge, Tally
from overspill.memory.heap import Heap
from overspill.torch import compat
from overspill.torch.auxiliary_pool import AuxiliaryPool
from overspill.torch.compat import training as internals
from overspill.torch.copy_streams import PendingCopy
from overspill.torch.storage import bytes_of, fills_storage, is_plain, ordinary_bytes, view_on
from overspill.torch.training.activations import LEAST_PAGED, ActivationOffloader
from overspill.torch.weights import pointers


class _GradientEviction(NamedTuple):
    gradient: torch.Tensor
    storage: weakref.ref[torch.UntypedStorage]
    backing: torch.Tensor
    pending: PendingCopy
    charge: Charge


class GradientOffloader:
    """A gradient keeps its identity, and is valid at every moment, for hooks too."""

    def __init__(self, pool: AuxiliaryPool, heap: Heap, activations: ActivationOffloader) -> None:
        self.resident = Tally()
        self._pool, self._heap, self._activations = pool, heap, activations
        self._charges: dict[int, Charge] = {}
        self._latest: tuple[torch.Tensor, bool] | None = None  # with whether it has other hooks
        self._evicting: deque[_GradientEviction] = deque()
        self._in_flight, self._unmovable = Tally(), Tally()
        self._room = self._to_evict = 0
        self._backward_pass, self._captures = -1, pointers.captures
        self._uncounted: dict[int, int] = {}  # bytes, by the id of a parameter

    def begin_step(self, expected_bytes: int, in_flight: int) -> None:
        """Plan to evict the first gradients, since they have the most compute to overlap with."""
        self.finish()
        self._captures, self._uncounted, room = pointers.captures, {}, self._activations.room
        self._room = room if expected_bytes <= room else max(0, room - in_flight)
        self._to_evict = expected_bytes - self._room
        self._activations.headroom = min(expected_bytes, min(room, in_flight) // 2)

    def add(self, param: torch.Tensor) -> None:
        """Note a new gradient. It is placed when the next arrives, after its other hooks."""
        self._place_latest()
        if (gradient := param.grad) is None:
            return
        if self._backward_pass != (backward_pass := compat.backward_pass()):
            self._backward_pass = backward_pass
            internals.after_backward(self.finish)
            internals.after_backward(self._report)
        if gradient.requires_grad or not is_plain(gradient):
            self._uncounted[id(param)] = ordinary_bytes([gradient], self._pool.device)
        elif gradient.nbytes < LEAST_PAGED or not fills_storage(gradient):  # as in a bucket
            self._uncounted[id(param)] = gradient.nbytes
        elif gradient.untyped_storage().resizable():
            self._latest = gradient, internals.count_gradient_hooks(param) > 1

    def finish(self) -> None:
        with self._pool.lock:
            self._place_latest()
            while self._finish_eviction():
                pass

    def _report(self) -> None:
        over = min(self._unmovable.total, self.resident.total - self._activations.room)
        self._pool.warn_outside(
            "gradients",
            sum(self._uncounted.values()) + max(0, over),
            "Other code keeps views of them or their addresses, or they are sparse, very small or "
            "parts of a bucket. Let go of them, or leave that much memory free.",
        )

    def _place_latest(self) -> None:
        if self._latest is None:
            return
        (gradient, has_hooks), self._latest = self._latest, None
        key = id(gradient.untyped_storage())
        is_placed = key in self._charges or any(id(e.storage()) == key for e in self._evicting)
        if is_placed or not fills_storage(gradient):  # it may have become part of a bucket
            return
        must_go = self._to_evict > 0 or self.resident.total + gradient.nbytes > self._room
        if must_go and not self._may_move(gradient):
            self._keep(gradient.untyped_storage(), self._unmovable)
        elif not (must_go and self._start_eviction(gradient, has_hooks)):
            self._keep(gradient.untyped_storage())
        while self._in_flight.total > self._activations.headroom and len(self._evicting) > 1:
            self._finish_eviction()
        self._activations.keep_within_room(self._finish_eviction)

    def _may_move(self, gradient: torch.Tensor) -> bool:
        """A CUDA graph may hold its address. One that was added to may be older than this step."""
        since = self._pool.captures_before if internals.version(gradient) else self._captures
        return since == pointers.captures and pointers.may_move(gradient, native_references=1)

    def _keep(self, storage: torch.UntypedStorage, *tallies: Tally) -> None:
        unpaged = self._pool.budget.unpaged
        self._charges[id(storage)] = Charge(storage.nbytes(), unpaged, self.resident, *tallies)
        weakref.finalize(storage, self._charges.pop, id(storage)).atexit = False

    def _start_eviction(self, gradient: torch.Tensor, has_hooks: bool) -> bool:
        if (backing := self._pool.allocate(self._heap, gradient.nbytes, "gradients")) is None:
            return False
        if has_hooks:  # they may be writing to it on another stream
            self._pool.space.drain()
        storage = weakref.ref(gradient.untyped_storage())
        pending = self._pool.evict([(backing, bytes_of(gradient.untyped_storage()))])
        compat.mark_clean(gradient)
        charge = Charge(gradient.nbytes, self._pool.budget.unpaged, self._in_flight)
        self._evicting.append(_GradientEviction(gradient, storage, backing, pending, charge))
        self._to_evict -= gradient.nbytes
        return True

    def _finish_eviction(self) -> bool:
        if not self._evicting:
            return False
        gradient, storage, backing, pending, _ = self._evicting.popleft()
        pending.wait()
        if gradient.untyped_storage() is storage() and self._may_move(gradient):
            if not compat.is_clean(gradient):
                self._pool.space.drain()
                backing.copy_(bytes_of(gradient.untyped_storage()))
            gradient.data = view_on(backing.untyped_storage(), gradient)
        elif (held := storage()) is not None:  # someone took hold of it meanwhile
            self._keep(held, self._unmovable)
        return True
