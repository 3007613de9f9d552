"""One model's training, round by round: what it needs, and how the budget is divided for it.

A round is the forward passes up to a backward pass, and that pass.
"""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import nn

from overspill.memory.heap import Heap
from overspill.policy.budget import Demand, Shares, divide, flow_bytes
from overspill.torch import compat
from overspill.torch.backends import return_freed_memory
from overspill.torch.kv_cache.pool import Tapes
from overspill.torch.runtime import Annex
from overspill.torch.training import optimizers
from overspill.torch.training.activations import LEAST_PAGED, Stash
from overspill.torch.training.gradients import Gradients
from overspill.torch.training.growth import Batch, Growth
from overspill.torch.training.parameters import Parameters
from overspill.torch.training.state import State
from overspill.torch.weights.registry import offloaded

_ROUNDS_REMEMBERED = 16
_CALLS_UNTIL_REST = 64
_FORWARDS_UNTIL_DOUBT = 8  # a model in training mode may only lack `eval` and `no_grad`
_TOLERANCE = 1 / 16  # of the budget
_LIKELY_STATE = 2  # times the gradients, as Adam's is


class Training:
    def __init__(self, annex: Annex, tapes: Tapes, models: Sequence[nn.Module]) -> None:
        self._annex = annex
        self._tapes = tapes
        self._heap = Heap(annex.space)
        self._stash = Stash(annex, self._heap)
        self._gradients = Gradients(annex, self._heap, self._stash)
        self.state = State(annex, self._heap)
        self._growth = Growth(annex.backend, annex.space.budget.limit)
        self.parameters = Parameters(
            models, annex.device, functools.partial(_arrive, weakref.ref(self))
        )
        self._peaks: deque[int] = deque(maxlen=_ROUNDS_REMEMBERED)
        self._shares: Shares | None = None
        self._first_module = 0  # the id of the one whose door began the round
        self._input_size = self._idle_calls = 0
        self._forwards = 0  # with gradients, since the last backward pass
        self._saved_per_input = 0.0
        self._standing = 0  # the gradients that were resident when the round began
        self._gradient_bytes = self._placed_state = 0
        self._has_turned = False  # a gradient has arrived in this round
        self._was_called = False  # since the last step
        self._is_in_round = self._was_captured = self._has_unseen_activations = False
        self._allocated: int | None = None  # after the first step that had those
        optimizers.serve(self)

    def hooks_for(
        self, module: nn.Module, arguments: Sequence[object]
    ) -> AbstractContextManager[None] | None:
        """What a call of the module with gradients must run under, if anything."""
        others = compat.pack_hook()
        is_nested = others == self._stash.pack
        if is_nested or not (compat.may_hook_saved_tensors() and self._may_page()):
            return None
        with self._annex.lock:
            self._idle_calls, self._was_called = 0, True
            has_changed = self.parameters.find(module)
            self._forwards += id(module) == self._first_module and not self._has_trained()
            if self._forwards >= _FORWARDS_UNTIL_DOUBT and self._shares and not self._peaks:
                self._rest()
            is_promised = module.training and self._forwards < _FORWARDS_UNTIL_DOUBT
            is_due = self._has_trained() or (is_promised and self._shares is None)
            if is_due or not self._first_module:
                self._begin_round(module, self._batch_of(arguments), is_promised)
            elif has_changed:
                self._divide(is_promised)
        if compat.is_in_distributed_data_parallel():
            self._annex.warn_outside(
                "buckets of DistributedDataParallel",
                self._gradient_bytes,
                "They cannot be paged. Leave that much memory free.",
            )
        if others is not None:
            return None
        _allow_torch_func()
        return torch.autograd.graph.saved_tensors_hooks(self._stash.pack, self._stash.unpack)

    def note_inference(self, module: nn.Module) -> None:
        """After long enough without training, the weights get their memory back."""
        if id(module) != self._first_module:
            return
        self._idle_calls += 1
        if self._idle_calls >= _CALLS_UNTIL_REST and self._may_page():
            with self._annex.lock:
                self._rest()

    def note_gradient(self, param: torch.Tensor) -> None:
        if not self._may_page():
            return
        with self._annex.lock:
            if not self._is_in_round:  # no door saw the forward pass
                self._divide(may_move=False)
            if not (self._has_trained() or self._stash.largest_bytes):
                self._report_unseen_activations()
            self._has_turned = True
            self._gradients.arrive(param)

    def before_state_grows(self) -> bool:
        if not self._may_page():
            return False
        with self._annex.lock:
            self._gradients.finish()
            if self._shares is None:
                self._apply(self._demand())
        return True

    def after_step(self) -> None:
        """A compiled model passes no door, and then a round ends here."""
        with self._annex.lock:
            if not self._was_called and compat.backward_pass() < 0:
                self._end_round()
                self._divide(may_move=True)
            self._was_called = False
            if self._allocated is None and self._has_unseen_activations:
                self._annex.backend.forget_peak()
                self._allocated = self._annex.backend.allocated_bytes()[0]
            self.state.end_step()

    def follow_budget(self) -> None:
        """The space's has changed."""
        with self._annex.lock:
            was_training, self._shares = self._shares is not None, None
            self._growth.resize(self._annex.space.budget.limit)
            self._apply(self._demand() if was_training else self._demand_at_rest())
            if not was_training:
                self._shares = None

    def close(self) -> None:
        self._gradients.finish()
        self.parameters.forget()
        self._free_empty_heaps()

    def _may_page(self) -> bool:
        """A captured graph holds the addresses of gradients and state, so they stay for good."""
        if self._is_in_round and not self._was_captured and self._annex.backend.is_capturing():
            self._was_captured = True
            self._annex.warn_outside(
                "memory for training",
                max(self._peaks, default=0) - self._stash.room,
                "A CUDA graph holds the addresses of activations and gradients, so they are no "
                "longer paged. Train without the graph, or leave that much memory free.",
            )
        return self._annex.is_usable() and not self._was_captured

    def _report_unseen_activations(self) -> None:
        """They passed no hook of ours, so only the allocator's peak in the next round tells."""
        self._has_unseen_activations = True
        if self._allocated:
            self._annex.warn_outside(
                "activations and working memory",
                self._annex.backend.allocated_bytes()[1] - self._allocated - self._gradient_bytes,
                "Activations are not paged under your own saved_tensors_hooks, in some compiled "
                "models, or if forward is called directly. Call the model itself, or leave that "
                "much memory free.",
            )
            self._allocated = 0

    def _rest(self) -> None:
        if self._shares is not None:
            self._apply(self._demand_at_rest())
        self._free_empty_heaps()
        self._shares, self._is_in_round = None, False
        self._first_module = self._idle_calls = 0

    def _free_empty_heaps(self) -> None:
        self._heap.free_if_empty()
        self.state.heap.free_if_empty()

    def _batch_of(self, arguments: Sequence[object]) -> Batch:
        """Integers are taken for tokens, each of which gets a float32 row of the widest layer."""
        tensors = [each for each in arguments if type(each) is torch.Tensor]
        tokens = (each.numel() for each in tensors if each.dtype is torch.int64 and each.dim() == 2)
        largest = 4 * max(tokens, default=0) * self.parameters.widest_layer
        return Batch(max((tensor.numel() for tensor in tensors), default=0), largest)

    def _has_trained(self) -> bool:
        return self._has_turned or self._stash.was_used

    def _begin_round(self, module: nn.Module, batch: Batch, is_promised: bool) -> None:
        space, is_training = self._annex.space, is_promised or self._has_trained()
        self._end_round()
        self._first_module, self._input_size = id(module), batch.size
        if is_training:
            saved = int(self._saved_per_input * batch.size)
            taken = max(
                saved + self._gradients.resident.total, *self._peaks or [space.budget.limit]
            )
            idle = max(0, min(self._gradient_bytes, self._stash.room) - taken)
            self._growth.begin(batch, space.budget.limit - space.budget.room(), idle, saved)
        self._divide(is_training)

    def _end_round(self) -> None:
        stash = self._stash
        self._gradients.finish()
        if self._has_trained():
            self._peaks.append(stash.saved_bytes + self._standing)
            self._forwards = 0
        if self._has_trained() and self._first_module:
            self._saved_per_input = stash.saved_bytes / max(1, self._input_size)
            passing = max(self._peaks[-1], self._gradient_bytes)
            self._growth.learn(stash.largest_bytes, min(stash.room, passing))
        self._first_module, self._has_turned = 0, False
        stash.end()

    def _divide(self, may_move: bool) -> None:
        """Settle the room of activations and gradients, once the others have their shares."""
        space, demand = self._annex.space, self._demand()
        if may_move:
            self._apply(demand)
        self._standing, self._gradient_bytes = self._gradients.resident.total, demand.gradients
        self._stash.room = max(
            0, space.budget.room() + space.budget.unpaged.total - self._growth.squeeze
        )
        self._stash.expect(int(self._saved_per_input * self._input_size))
        self._gradients.begin(demand.gradients, flow_bytes(space.budget.limit))
        self._is_in_round = True

    def _demand_at_rest(self) -> Demand:
        return Demand(
            *self._annex.pager.weight_bytes(), passing=self._annex.space.budget.unpaged.total
        )

    def _demand(self) -> Demand:
        params = list(self.parameters)
        gradients = sum(param.nbytes for param in params if param.nbytes >= LEAST_PAGED)
        state = self.state.heap.used_bytes
        unmeasured = gradients + flow_bytes(self._annex.space.budget.limit)
        return Demand(
            *self._annex.pager.weight_bytes(),
            trained=sum(param.nbytes for param in params if offloaded(param)),
            gradients=gradients,
            passing=max(gradients, *self._peaks or [unmeasured]),
            state=state if self.state.has_stepped else max(state, _LIKELY_STATE * gradients),
        )

    def _apply(self, demand: Demand) -> None:
        annex, heap, budget = self._annex, self.state.heap, self._annex.space.budget.limit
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
        if annex.move(state) and not annex.pager.planner.was_put_off:
            self._shares, self._placed_state = shares, heap.used_bytes

    def _is_close_to(self, shares: Shares, demand: Demand) -> bool:
        """Small changes are not worth a move, unless they decide whether anything spills."""
        if (now := self._shares) is None:
            return False
        fits_now, fits_then = (each.weights >= demand.weights for each in (now, shares))
        change = abs(now.weights - shares.weights) + abs(now.state - shares.state)
        if fits_then and not fits_now and shares.spare:
            return False
        return change <= self._annex.space.budget.limit * _TOLERANCE


@functools.cache
def _allow_torch_func() -> None:
    """What it saves is its own to keep, and is working memory."""
    compat.let_torch_func_suspend(lambda hook: getattr(hook, "__func__", None) is Stash.pack)


@compat.untraced
def _arrive(training: weakref.ref[Training], param: torch.Tensor) -> None:
    if (alive := training()) is not None:
        alive.note_gradient(param)
