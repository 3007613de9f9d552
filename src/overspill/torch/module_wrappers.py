"""Meeting a model's calls at a few of its modules, to page the cache and what training saves.

A door is no hook: it changes no module's path, stays behind when a module is copied or pickled, and
is left properly on Ctrl-C.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from overspill._base.errors import warn
from overspill._base.sizes import GRANULE
from overspill.quota.lease import QuotaLease
from overspill.torch import compat, groups
from overspill.torch.kv_cache.pool import Tapes
from overspill.torch.runtime import Annex
from overspill.torch.training.offloader import Training
from overspill.torch.weights.outside_budget import NewWeights
from overspill.torch.weights.pager import WeightPager
from overspill.torch.weights.prefetcher import Prefetcher

_NO_HOOKS = nullcontext()


class _Thread(threading.local):
    caches: dict[int, Any] | None = None
    """Those that its outermost call has met, by id. Between calls it is None."""


class _House:
    """What all the doors of one budget lead to."""

    def __init__(
        self, pager: WeightPager, models: Sequence[nn.Module], lease: QuotaLease | None
    ) -> None:
        self.lease = lease
        self.depth = 0
        """How many calls are under way, in all threads. It is kept only with a lease."""
        self.thread = _Thread()
        self.annex = Annex(pager)
        self.tapes = Tapes(self.annex, _layers_read_directly(models))
        self.training = Training(self.annex, self.tapes, models)
        self._new_weights = NewWeights(models)

    @compat.untraced
    def enter(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> AbstractContextManager[None] | None:
        if not self.annex.is_open:
            return None
        arguments = (*args, *kwargs.values())
        if caches := sys.modules.get("transformers.cache_utils"):
            for argument in arguments:
                if isinstance(argument, caches.Cache):
                    self._meet(argument)
        if not torch.is_grad_enabled():
            self.training.note_inference(module)
            return None
        return self.training.hooks_for(module, arguments)

    def _meet(self, cache: Any) -> None:
        if (met := self.thread.caches) is not None and id(cache) not in met:
            from overspill.torch.kv_cache.cache import begin_call

            begin_call(cache, self.tapes)
            met[id(cache)] = cache

    @compat.untraced
    def leave(self) -> None:
        """The thread's outermost call has returned."""
        for cache in (self.thread.caches or {}).values():
            from overspill.torch.kv_cache.cache import end_call

            end_call(cache, self.tapes)
        if self.annex.is_open and not self.annex.has_warned("weights"):
            # The pager has warned of the first that were replaced, which then matter at any size.
            replaced, nbytes = self.annex.pager.replaced_bytes, self._new_weights.measure()
            why = "They were added or replaced after overspill.offload. Call it again."
            self.annex.warn_outside("weights", nbytes, why, least=replaced and replaced + GRANULE)

    @compat.untraced
    def settle(self) -> None:
        """Between calls: wait for a tenant's turn, and follow its budget."""
        is_between = not self.depth and compat.backward_pass() < 0
        if self.lease and is_between and self.annex.is_usable():
            self.lease.follow_grant(self.annex.pager.may_move, self.training.follow_budget)

    def close(self) -> None:
        if self.annex.is_usable():
            with self.annex.lock:
                self.training.close()
                self.tapes.free_spare()
        self.annex.is_open = False


_houses: dict[int, _House] = {}
"""By the id of a model. `Module.compile` may take its door away."""


class _Door:
    __slots__ = ("house", "inner", "module")

    def __init__(self, house: _House, module: nn.Module) -> None:
        self.house, self.module = house, weakref.ref(module)
        self.inner: Callable[..., Any] | None = compat.call_override(module)

    @compat.untraced_itself
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        assert module is not None
        call = self.inner or compat.plain_call(module)
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        if self.house.lease is None:
            return self._pass(module, call, args, kwargs)
        self.house.settle()
        try:
            self.house.depth += 1
            return self._pass(module, call, args, kwargs)
        finally:
            self.house.depth -= 1

    @compat.untraced_itself
    def _pass(
        self,
        module: nn.Module,
        call: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        thread = self.house.thread
        is_outermost = thread.caches is None
        try:
            if is_outermost:
                thread.caches = {}
            with self.house.enter(module, args, kwargs) or _NO_HOOKS:
                result = (
                    _forward(self.house.annex.pager.prefetcher, module, call, args, kwargs)
                    if is_outermost
                    else call(*args, **kwargs)
                )
            if is_outermost:
                self.house.leave()
            return result
        finally:
            if is_outermost:
                thread.caches = None


@compat.untraced_itself
def _forward(
    prefetcher: Prefetcher,
    module: nn.Module,
    call: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run an outermost module as a forward pass, with a start and an end."""
    must_end = prefetcher.begin_pass(id(module))
    try:
        return call(*args, **kwargs)
    finally:
        if must_end:
            prefetcher.end_pass()


def install(model: nn.Module, pager: WeightPager, lease: QuotaLease | None) -> None:
    if not compat.can_page_training():
        warn(
            f"With PyTorch {torch.__version__}, only weights are paged. Caches, activations, "
            "gradients and optimizer state stay outside the budget. Please report this."
        )
        return
    models = groups.members(model)
    house = _House(pager, models, lease)
    for each in models:
        _houses[id(each)] = house
        weakref.finalize(each, _houses.pop, id(each), None).atexit = False
    for module in {module for each in models for module in _entrances(each)}:
        compat.override_call(module, _Door(house, module))


def remove(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(door := compat.call_override(module), _Door):
            compat.override_call(module, door.inner)
            door.house.close()
        if house := _houses.pop(id(module), None):
            house.close()


def tapes_of(model: object) -> Tapes | None:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    houses = (_houses[id(module)] for module in modules if id(module) in _houses)
    return next((house.tapes for house in houses if house.annex.is_open), None)


def _layers_read_directly(models: Sequence[nn.Module]) -> set[int]:
    """Cross-attention among a decoder's own layers would be handed a tape's strides."""
    configs = (getattr(module, "config", None) for model in models for module in model.modules())
    lists = (getattr(config, "cross_attention_layers", None) for config in configs)
    return {index for indices in lists for index in indices or ()}


def _entrances(model: nn.Module) -> Iterator[nn.Module]:
    """Wrappers such as PEFT's call `forward` directly, so the children have doors too. A cache that
    the model makes by itself first shows at its first layer."""
    is_stack = isinstance(model, nn.Sequential | nn.ModuleList)
    candidates = [model, *(() if is_stack else model.children())]
    if hasattr(model, "config"):
        stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
        candidates += [stack[0] for stack in stacks if len(stack) and _takes_cache(stack[0])]
    return (module for module in candidates if compat.can_override_call(module))


def _takes_cache(module: nn.Module) -> bool:
    return hasattr(module, "gradient_checkpointing")
