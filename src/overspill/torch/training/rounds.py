"""One model's training, round by round: what it needs, and how the budget is divided for it.

A round is the forward passes up to a backward pass, and that pass.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from overspill.memory.heap import Heap
from overspill.policy.division import Demand, Shares, divide, flow_bytes
from overspill.torch import internals
from overspill.torch.annex import Annex
from overspill.torch.cache.tapes import Tapes
from overspill.torch.storage import is_plain, storage_key
from overspill.torch.targets import return_freed_memory
from overspill.torch.training import optimizers
from overspill.torch.training.gradients import Gradients
from overspill.torch.training.growth import Batch, Growth
from overspill.torch.training.stash import LEAST_PAGED, Stash
from overspill.torch.training.state import State
from overspill.torch.weights import WEIGHTS

_ROUNDS_REMEMBERED = 16
_CALLS_UNTIL_REST = 64
_TOLERANCE = 1 / 16  # of the budget
_LIKELY_STATE = 2  # times the gradients, as Adam's is


class _Trained(NamedTuple):
    param: weakref.ref[torch.Tensor]
    hook: RemovableHandle | None


class Training:
    def __init__(self, annex: Annex, tapes: Tapes, models: Sequence[nn.Module]) -> None:
        self._annex = annex
        self._tapes = tapes
        self._models = [weakref.ref(model) for model in models]
        self._heap = Heap(annex.space)
        self._stash = Stash(annex, self._heap)
        self._gradients = Gradients(annex, self._heap, self._stash)
        self.state = State(annex, self._heap)
        self._growth = Growth(annex.target, annex.space.budget)
        self._trained: dict[int, _Trained] = {}
        self._peaks: deque[int] = deque(maxlen=_ROUNDS_REMEMBERED)
        self._shares: Shares | None = None
        self._first_module = self._input_size = self._standing = self._idle_calls = 0
        self._gradient_bytes = self._placed_state = 0
        self._has_turned = self._is_in_round = self._was_captured = False
        optimizers.serve(self)

    def hooks_for(
        self, module: nn.Module, arguments: Sequence[object]
    ) -> AbstractContextManager[None] | None:
        """What a call of the module with gradients must run under, if anything."""
        if not self._is_usable() or not internals.may_hook_saved_tensors():
            return None
        with self._annex.lock:
            self._idle_calls = 0
            has_changed = self._find_trained(module)
            if has_changed or self._has_turned or self._stash.was_used or not self._is_in_round:
                self._begin_round(module, _batch_of(module, arguments))
        return torch.autograd.graph.saved_tensors_hooks(self._stash.pack, self._stash.unpack)

    def note_inference(self, module: nn.Module) -> None:
        """After long enough without training, the weights get their memory back."""
        if self._shares is None or id(module) != self._first_module:
            return
        self._idle_calls += 1
        if self._idle_calls >= _CALLS_UNTIL_REST and self._is_usable():
            with self._annex.lock:
                weights, least = self._annex.pager.weight_bytes()
                self._apply(Demand(weights, least, passing=self._annex.space.held.total))
                self._heap.free_if_empty()
                self.state.heap.free_if_empty()
                self._shares, self._is_in_round, self._idle_calls = None, False, 0

    def trains(self, param: torch.Tensor, *, look_again: bool = False) -> bool:
        if look_again and not self.trains(param) and self._annex.is_open:
            with self._annex.lock:
                for model in filter(None, (model() for model in self._models)):
                    self._find_trained(model)
        return id(param) in self._trained and self._trained[id(param)].param() is param

    def before_state_grows(self) -> bool:
        if not self._is_usable():
            return False
        with self._annex.lock:
            self._gradients.finish()
            if self._shares is None:
                self._apply(self._demand())
        return True

    def close(self) -> None:
        self._gradients.finish()
        for _, hook in self._trained.values():
            if hook is not None:
                hook.remove()
        self._trained.clear()
        self._heap.free_if_empty()
        self.state.heap.free_if_empty()

    def _is_usable(self) -> bool:
        """A captured graph holds the addresses of gradients and state, so they stay for good."""
        self._was_captured |= bool(self._trained) and self._annex.target.is_capturing()
        return self._annex.is_usable() and not self._was_captured

    def _find_trained(self, module: nn.Module) -> bool:
        """Adapters may be added, and weights unfrozen, at any time."""
        found = [p for p in module.parameters() if p.requires_grad and not self.trains(p)]
        for param in found:
            hook = None
            if is_plain(param) and param.device == self._annex.device and param.is_leaf:
                hook = param.register_post_accumulate_grad_hook(partial(_arrive, weakref.ref(self)))
            self._trained[id(param)] = _Trained(weakref.ref(param), hook)
        return bool(found)

    def _begin_round(self, module: nn.Module, batch: Batch) -> None:
        stash, space = self._stash, self._annex.space
        has_trained = self._has_turned or stash.was_used
        expected = 0
        self._gradients.finish()
        if has_trained and self._is_in_round:
            self._peaks.append(stash.saved_bytes + self._standing)
            expected = stash.saved_bytes * batch.size // max(1, self._input_size)
            passing = max(self._peaks[-1], self._gradient_bytes)
            self._growth.learn(stash.largest_bytes, min(stash.room, passing))
        if has_trained or not self._is_in_round:
            self._first_module, self._input_size = id(module), batch.size
            if has_trained or module.training:
                self._growth.begin(batch, used=space.budget - space.room())
        self._standing = self._gradients.resident.total
        demand = self._demand()
        if has_trained or module.training:
            self._apply(demand)
        stash.room = max(0, space.room() + space.held.total - self._growth.squeeze)
        stash.begin(expected)
        self._gradients.begin(demand.gradients, flow_bytes(space.budget))
        self._has_turned, self._is_in_round, self._gradient_bytes = False, True, demand.gradients

    def _demand(self) -> Demand:
        self._trained = {key: t for key, t in self._trained.items() if t.param() is not None}
        params = [
            param
            for each in self._trained.values()
            if each.hook and (param := each.param()) is not None and param.requires_grad
        ]
        gradients = sum(param.nbytes for param in params if param.nbytes >= LEAST_PAGED)
        state = self.state.heap.used_bytes
        unmeasured = gradients + flow_bytes(self._annex.space.budget)
        return Demand(
            *self._annex.pager.weight_bytes(),
            trained=sum(param.nbytes for param in params if storage_key(param) in WEIGHTS),
            gradients=gradients,
            passing=max(gradients, *self._peaks or [unmeasured]),
            state=state if self.state.has_stepped else max(state, _LIKELY_STATE * gradients),
        )

    def _apply(self, demand: Demand) -> None:
        annex, heap, budget = self._annex, self.state.heap, self._annex.space.budget
        shares = divide(max(demand.least_weights, budget - self._growth.squeeze), demand)
        self.state.share = shares.state + shares.spare
        self._tapes.set_room(shares.spare)
        has_grown = heap.used_bytes > self._placed_state  # perhaps while the card was full
        if (self._is_close_to(shares, demand) and not has_grown) or not annex.pager.may_move():
            return
        state = {heap.buffer: heap.buffer.round_down(self.state.share)} if heap.buffer else {}
        if heap.fast_bytes > self.state.share:
            annex.move(state)
        return_freed_memory(annex.device)  # the pages may need what activations gave up
        annex.pager.set_share(shares.weights)
        annex.move(state)
        self._shares, self._placed_state = shares, heap.used_bytes

    def _is_close_to(self, shares: Shares, demand: Demand) -> bool:
        """Small changes are not worth a move, unless they decide whether anything spills."""
        if (now := self._shares) is None:
            return False
        fits_now, fits_then = (each.weights >= demand.weights for each in (now, shares))
        change = abs(now.weights - shares.weights) + abs(now.state - shares.state)
        if fits_then and not fits_now and shares.spare:
            return False
        return change <= self._annex.space.budget * _TOLERANCE

    def note_gradient(self, param: torch.Tensor) -> None:
        self._has_turned = True
        if param.grad is not None and self._is_usable():
            with self._annex.lock:
                self._gradients.arrive(param.grad)


def _batch_of(module: nn.Module, arguments: Sequence[object]) -> Batch:
    """Integers are taken for tokens, each of which gets a row of the widest layer, in float32."""
    tensors = [each for each in arguments if type(each) is torch.Tensor]
    tokens = max((t.numel() for t in tensors if t.dtype is torch.int64 and t.dim() == 2), default=0)
    layers = module.modules() if tokens else ()
    widths = (layer.out_features for layer in layers if isinstance(layer, nn.Linear))
    largest = 4 * tokens * max(widths, default=0)
    return Batch(max((tensor.numel() for tensor in tensors), default=0), largest)


@internals.untraced
def _arrive(training: weakref.ref[Training], param: torch.Tensor) -> None:
    if (alive := training()) is not None:
        alive.note_gradient(param)
