"""Gradients: those that have no room go to the slow tier while the backward pass runs on."""

from __future__ import annotations

import weakref
from collections import deque
from typing import NamedTuple

import torch

from overspill.memory.budget import Charge, Tally
from overspill.memory.heap import Heap
from overspill.torch import compat, pointers
from overspill.torch.copy_streams import Transfer
from overspill.torch.runtime import Annex
from overspill.torch.storage import (
    bytes_of,
    fills_storage,
    is_plain,
    ordinary_bytes,
    storage_key,
    view_on,
)
from overspill.torch.training.activations import LEAST_PAGED, Stash


class _Leaving(NamedTuple):
    gradient: torch.Tensor
    storage: weakref.ref[torch.UntypedStorage]
    home: torch.Tensor
    transfer: Transfer
    claim: Charge


class _Waiting(NamedTuple):
    gradient: torch.Tensor
    has_hooks: bool


class Gradients:
    """A gradient keeps its identity, and is valid at every moment, for hooks too."""

    def __init__(self, annex: Annex, heap: Heap, stash: Stash) -> None:
        self.resident = Tally()
        self._annex = annex
        self._heap = heap
        self._stash = stash
        self._claims: dict[int, Charge] = {}
        self._waiting: deque[_Waiting] = deque()
        self._leaving: deque[_Leaving] = deque()
        self._in_flight = Tally()
        self._held_back = Tally()
        self._quota = self._to_send = 0
        self._backward_pass = -1
        self._captures = pointers.captures
        self._uncounted: dict[int, int] = {}  # bytes, by the id of a parameter

    def begin(self, expected_bytes: int, flow: int) -> None:
        """Those that come first are sent, since they have the most arithmetic to hide behind."""
        self.finish()
        self._captures = pointers.captures
        self._uncounted.clear()
        room = self._stash.room
        self._quota = room if expected_bytes <= room else max(0, room - flow)
        self._to_send = expected_bytes - self._quota
        self._stash.headroom = min(expected_bytes, min(room, flow) // 2)

    def arrive(self, param: torch.Tensor) -> None:
        """It waits for the next, by when its other hooks have run and autograd has let go of it."""
        self._place_waiting()
        gradient = param.grad
        if gradient is None:
            return
        if self._backward_pass != (backward_pass := compat.backward_pass()):
            self._backward_pass = backward_pass
            compat.after_backward(self.finish)
            compat.after_backward(self._report)
        if gradient.requires_grad or not is_plain(gradient):
            self._uncounted[id(param)] = ordinary_bytes([gradient], self._annex.device)
        elif gradient.nbytes < LEAST_PAGED or not fills_storage(gradient):  # as in a bucket
            self._uncounted[id(param)] = gradient.nbytes
        elif gradient.untyped_storage().resizable():
            self._waiting.append(_Waiting(gradient, compat.gradient_hooks(param) > 1))

    def finish(self) -> None:
        with self._annex.lock:
            self._place_waiting()
            while self._finish_one():
                pass

    def _report(self) -> None:
        over = min(self._held_back.total, self.resident.total - self._stash.room)
        self._annex.warn_outside(
            "gradients",
            sum(self._uncounted.values()) + max(0, over),
            "Other code keeps views of them or their addresses, or they are sparse, very small or "
            "parts of a bucket. Let go of them, or leave that much memory free.",
        )

    def _place_waiting(self) -> None:
        while self._waiting:
            gradient, has_hooks = self._waiting.popleft()
            key = storage_key(gradient)
            if key in self._claims or any(id(each.storage()) == key for each in self._leaving):
                continue
            if not fills_storage(gradient):  # it has become part of a bucket
                continue
            must_leave = self._to_send > 0 or self.resident.total + gradient.nbytes > self._quota
            if must_leave and not self._may_move(gradient):
                self._keep(gradient.untyped_storage(), self._held_back)
            elif not (must_leave and self._send(gradient, has_hooks)):
                self._keep(gradient.untyped_storage())
            while self._in_flight.total > self._stash.headroom and len(self._leaving) > 1:
                self._finish_one()
            self._stash.keep_within_room(self._finish_one)

    def _may_move(self, gradient: torch.Tensor) -> bool:
        """A CUDA graph may hold its address. One that was added to may be older than this round."""
        since = self._annex.captures if compat.version(gradient) else self._captures
        return since == pointers.captures and pointers.may_move(gradient, native_references=1)

    def _keep(self, storage: torch.UntypedStorage, *tallies: Tally) -> None:
        held = self._annex.space.budget.unpaged
        self._claims[id(storage)] = Charge(storage.nbytes(), held, self.resident, *tallies)
        weakref.finalize(storage, self._claims.pop, id(storage)).atexit = False

    def _send(self, gradient: torch.Tensor, has_hooks: bool) -> bool:
        if (home := self._annex.lend(self._heap, gradient.nbytes, "gradients")) is None:
            return False
        if has_hooks:  # they may be writing to it on another stream
            self._annex.space.drain()
        storage = gradient.untyped_storage()
        transfer = self._annex.send([(home, bytes_of(storage))])
        compat.mark_clean(gradient)
        claim = Charge(gradient.nbytes, self._annex.space.budget.unpaged, self._in_flight)
        self._leaving.append(_Leaving(gradient, weakref.ref(storage), home, transfer, claim))
        self._to_send -= gradient.nbytes
        return True

    def _finish_one(self) -> bool:
        if not self._leaving:
            return False
        gradient, storage, home, transfer, _ = self._leaving.popleft()
        transfer.finish()
        if gradient.untyped_storage() is storage() and self._may_move(gradient):
            if not compat.is_clean(gradient):
                self._annex.space.drain()
                home.copy_(bytes_of(gradient.untyped_storage()))
            gradient.data = view_on(home.untyped_storage(), gradient)
        elif (held := storage()) is not None:  # someone took hold of it meanwhile
            self._keep(held, self._held_back)
        return True
