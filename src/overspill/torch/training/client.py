"""The training client measures what training needs in each step, and asks the budget for that.

A training step here is the forward passes up to a backward pass, and that pass. With gradient
accumulation, an optimizer's step spans several of them.
"""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from overspill.memory.heap import Heap
from overspill.policy.budget import Demand, Shares, in_flight_bytes
from overspill.torch import compat, patches
from overspill.torch.auxiliary_pool import AuxiliaryPool
from overspill.torch.compat import training as internals
from overspill.torch.training.activations import LEAST_PAGED, ActivationOffloader
from overspill.torch.training.gradients import GradientOffloader
from overspill.torch.training.optimizer_state import StateOffloader
from overspill.torch.training.parameters import TrainedParameters
from overspill.torch.training.reserve import WorkingMemoryReserve
from overspill.torch.weights.registry import offloaded

_STEPS_REMEMBERED = 16
_CALLS_UNTIL_IDLE = 64
_FORWARDS_UNTIL_DOUBT = 8  # a model in training mode may only lack `eval` and `no_grad`
_LIKELY_STATE = 2  # times the gradients, as Adam's is


class TrainingClient:
    def __init__(self, pool: AuxiliaryPool, models: Sequence[nn.Module]) -> None:
        self.pool, self._budget = pool, pool.budget
        self._heap = Heap(pool.space)  # gradients come as activations go, so they share one
        self._activations = ActivationOffloader(pool, self._heap)
        self._gradients = GradientOffloader(pool, self._heap, self._activations)
        self.state = StateOffloader(pool, self._heap)
        self._reserve = WorkingMemoryReserve(pool.backend, pool.budget.limit)
        hook = functools.partial(_on_gradient, weakref.ref(self))
        self.parameters = TrainedParameters(models, pool.device, hook)
        self._peaks: deque[int] = deque(maxlen=_STEPS_REMEMBERED)
        self._has_share = False  # the budget is divided for training
        self._first_module = 0  # the id of the module whose call began the step
        self._input_size = self._idle_calls = self._gradient_bytes = 0
        self._forwards = 0  # with gradients, since the last backward pass
        self._saved_per_input = 0.0
        self._resident_at_start = 0  # the gradients that were resident when the step began
        self._has_gradient = False  # one has arrived in this step
        self._was_called = False  # since the last optimizer step
        self._is_in_step = self._was_captured = self._has_unseen_activations = False
        self._allocated: int | None = None  # after the first optimizer step that had those

    def demand(self) -> Demand:
        self._reserve.follow_limit(self._budget.limit)
        if not self._has_share:
            return Demand(passing=self._budget.unpaged.total, reserve=self._reserve.nbytes)
        gradients, state = self._count_gradient_bytes(), self.state.heap.used_bytes
        unmeasured = gradients + in_flight_bytes(self._budget.limit)
        return Demand(
            trained=sum(param.nbytes for param in self.parameters if offloaded(param)),
            gradients=gradients,
            passing=max(gradients, *self._peaks or [unmeasured]),
            state=state if self.state.has_stepped else max(state, _LIKELY_STATE * gradients),
            reserve=self._reserve.nbytes,
        )

    def resize(self, shares: Shares) -> bool:
        self.state.share = shares.state + shares.spare
        return self.state.heap.fast_bytes > self.state.share

    def place(self) -> bool:
        return self.state.place()

    def hooks_for(
        self, module: nn.Module, arguments: Sequence[object]
    ) -> AbstractContextManager[None] | None:
        """Return the hooks that a call of the module with gradients must run under, if any."""
        in_force, activations = internals.pack_hook(), self._activations
        is_nested = in_force == activations.pack
        if is_nested or not (internals.may_hook_saved_tensors() and self._may_page()):
            return None
        with self.pool.lock:
            self._idle_calls, self._was_called = 0, True
            has_changed = self.parameters.find(module)
            self._forwards += id(module) == self._first_module and not self._ran_backward()
            if self._forwards >= _FORWARDS_UNTIL_DOUBT and self._has_share and not self._peaks:
                self._go_idle()
            will_train = module.training and self._forwards < _FORWARDS_UNTIL_DOUBT
            is_due = self._ran_backward() or (will_train and not self._has_share)
            if is_due or not self._first_module:
                self._begin_step(module, arguments, will_train or self._ran_backward())
            elif has_changed:
                self._plan_step(will_train)
        if internals.is_in_distributed_data_parallel():
            why = "They cannot be paged. Leave that much memory free."
            self.pool.warn_outside("buckets of DistributedDataParallel", self._gradient_bytes, why)
        if in_force is not None:
            return None
        self.pool.patches.add(_ALLOW_TORCH_FUNC)
        return torch.autograd.graph.saved_tensors_hooks(activations.pack, activations.unpack)

    def note_inference(self, module: nn.Module) -> None:
        """After long enough without training, the weights get their memory back."""
        if id(module) == self._first_module:
            self._idle_calls += 1
            if self._idle_calls >= _CALLS_UNTIL_IDLE and self._may_page():
                with self.pool.lock:
                    self._go_idle()

    def note_gradient(self, param: torch.Tensor) -> None:
        if not self._may_page():
            return
        with self.pool.lock:
            if not self._is_in_step:  # no module wrapper saw the forward pass
                self._plan_step(rebalance=False)
            if not (self._ran_backward() or self._activations.largest_bytes):
                self._report_unseen_activations()
            self._has_gradient = True
            self._gradients.add(param)

    def before_state_grows(self) -> bool:
        """Make room for optimizer state, and return whether anything may be paged now."""
        if not self._may_page():
            return False
        with self.pool.lock:
            self._gradients.finish()
            if not self._has_share:
                self._rebalance()
        return True

    def after_optimizer_step(self) -> None:
        with self.pool.lock:
            if not self._was_called and compat.backward_pass() < 0:  # as with a compiled model
                self._end_step()
                self._plan_step(rebalance=True)
            self._was_called = False
            if self._allocated is None and self._has_unseen_activations:
                self.pool.backend.reset_peak()
                self._allocated = self.pool.backend.allocator_stats()[0]
            self.state.end_step()

    def close(self) -> None:
        self._gradients.finish()
        self.parameters.forget()
        self._free_empty_heaps()

    def _may_page(self) -> bool:
        """A captured graph holds the addresses of gradients and state, so they stay for good."""
        if self._is_in_step and not self._was_captured and self.pool.backend.is_capturing():
            self._was_captured = True
            self.pool.warn_outside(
                "memory for training",
                max(self._peaks, default=0) - self._activations.room,
                "A CUDA graph holds the addresses of activations and gradients, so they are no "
                "longer paged. Train without the graph, or leave that much memory free.",
            )
        return self.pool.is_usable() and not self._was_captured

    def _report_unseen_activations(self) -> None:
        """They passed no hook of ours, so only the allocator's peak in the next step tells."""
        self._has_unseen_activations = True
        if self._allocated:
            self.pool.warn_outside(
                "activations and working memory",
                self.pool.backend.allocator_stats()[1] - self._allocated - self._gradient_bytes,
                "Activations are not paged under your own saved_tensors_hooks, in some compiled "
                "models, or if forward is called directly. Call the model itself, or leave that "
                "much memory free.",
            )
            self._allocated = 0

    def _go_idle(self) -> None:
        if self._has_share:
            self._has_share = False
            self._budget.rebalance(self.pool.pager.may_move, force=self.state.has_grown())
        self._free_empty_heaps()
        self._is_in_step, self._first_module, self._idle_calls = False, 0, 0

    def _free_empty_heaps(self) -> None:
        self._heap.free_if_empty()
        self.state.heap.free_if_empty()

    def _ran_backward(self) -> bool:
        return self._has_gradient or self._activations.was_unpacked

    def _count_gradient_bytes(self) -> int:
        return sum(param.nbytes for param in self.parameters if param.nbytes >= LEAST_PAGED)

    def _begin_step(self, module: nn.Module, arguments: Sequence[Any], is_training: bool) -> None:
        self._end_step()
        tensors, limit = [a for a in arguments if type(a) is torch.Tensor], self._budget.limit
        self._first_module = id(module)
        self._input_size = size = max((tensor.numel() for tensor in tensors), default=0)
        if is_training:
            # Integers are taken for tokens, each of which gets a float32 row of the widest layer.
            tokens = (t.numel() for t in tensors if t.dtype is torch.int64 and t.dim() == 2)
            largest = 4 * max(tokens, default=0) * self.parameters.widest_layer
            saved = int(self._saved_per_input * size)
            taken = max(saved + self._gradients.resident.total, *self._peaks or [limit])
            idle = max(0, min(self._gradient_bytes, self._activations.room) - taken)
            self._reserve.begin_step(size, largest, limit - self._budget.room(), idle, saved)
        self._plan_step(is_training)

    def _end_step(self) -> None:
        activations = self._activations
        self._gradients.finish()
        if self._ran_backward():
            self._peaks.append(activations.saved_bytes + self._resident_at_start)
            self._forwards = 0
            if self._first_module:
                self._saved_per_input = activations.saved_bytes / max(1, self._input_size)
                counted = min(activations.room, max(self._peaks[-1], self._gradient_bytes))
                self._reserve.end_step(activations.largest_bytes, counted)
        self._first_module, self._has_gradient = 0, False
        activations.end_step()

    def _plan_step(self, rebalance: bool) -> None:
        """Give activations and gradients the room that the other clients leave."""
        if rebalance:
            self._rebalance()
        budget, self._gradient_bytes = self._budget, self._count_gradient_bytes()
        self._resident_at_start = self._gradients.resident.total
        self._activations.room = max(0, budget.room() + budget.unpaged.total - self._reserve.nbytes)
        self._activations.begin_step(int(self._saved_per_input * self._input_size))
        self._gradients.begin_step(self._gradient_bytes, in_flight_bytes(budget.limit))
        self._is_in_step = True

    def _rebalance(self) -> None:
        had_share, self._has_share = self._has_share, True
        force = not had_share or self.state.has_grown()
        self._has_share = self._budget.rebalance(self.pool.pager.may_move, force=force) or had_share


@compat.untraced
def _on_gradient(client: weakref.ref[TrainingClient], param: torch.Tensor) -> None:
    if (alive := client()) is not None:
        alive.note_gradient(param)


def _ignoring_our_hooks(disable: Callable[[str, bool], None]) -> Callable[..., None]:
    """`torch.func` refuses to run under hooks. Under ours it may: it saves only working memory."""

    def disable_hooks(message: str, fail_if_non_empty: bool = True) -> None:
        is_ours = getattr(internals.pack_hook(), "__func__", None) is ActivationOffloader.pack
        disable(message, fail_if_non_empty and not is_ours)

    return disable_hooks


_ALLOW_TORCH_FUNC = patches.Patch(
    functools.partial(patches.replace, *internals.DISABLE_SAVED_HOOKS, _ignoring_our_hooks)
)
