"""A runtime is the state that all models under one budget share, apart from their weights."""

import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from overspill._base.sizes import GRANULE
from overspill.policy.budget import Demand, Shares
from overspill.quota.lease import QuotaLease
from overspill.torch import compat
from overspill.torch.auxiliary_pool import AuxiliaryPool
from overspill.torch.backends import return_freed_memory
from overspill.torch.kv_cache.pool import KVPool
from overspill.torch.training import optimizers
from overspill.torch.training.client import TrainingClient
from overspill.torch.weights import graphs, outside_budget, pointers
from overspill.torch.weights.pager import WeightPager

_NO_HOOKS = nullcontext()


class _WeightClient:
    """This is the budget's client for the weights."""

    def __init__(self, pager: WeightPager) -> None:
        self._pager, self._share = pager, pager.share

    def demand(self) -> Demand:
        return Demand(*self._pager.weight_bytes())

    def resize(self, shares: Shares) -> bool:
        self._share = shares.weights
        return False  # the weights are placed before any other client grows

    def place(self) -> bool:
        return_freed_memory(self._pager.backend.device)  # pages may need what activations freed
        self._pager.set_share(self._share)
        return not self._pager.planner.was_put_off


class Runtime:
    """It refers to its models weakly, and closes when they are released or die."""

    def __init__(
        self, pager: WeightPager, models: Sequence[nn.Module], lease: QuotaLease | None
    ) -> None:
        self.pool = pool = AuxiliaryPool(pager)
        self._kv_pool = KVPool(pool, models)
        self._weights, self._training = _WeightClient(pager), TrainingClient(pool, models)
        self._lease = lease
        if lease:
            pager.has_quota = True
            pager.graphs.before_replay = partial(_call, weakref.WeakMethod(self._between_calls))
        self._new_weights = outside_budget.NewWeights(models)
        self._calls: dict[int, dict[int, Any]] = {}
        """Each thread that is inside a call has an entry, with the caches that it has seen."""
        pool.budget.clients.update(kv=self._kv_pool, weights=self._weights, training=self._training)
        weakref.finalize(self, pool.close).atexit = False
        for patch in (pointers.WRAPPERS, graphs.WRAPPERS, outside_budget.HOOKS, optimizers.HOOKS):
            pool.patches.add(patch)
        optimizers.CLIENTS[self._training] = set()

    @compat.untraced_itself
    def call(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a wrapped module. A thread's outermost call is a forward pass."""
        thread, prefetcher = threading.get_ident(), self.pool.pager.prefetcher
        if (caches := self._calls.get(thread)) is not None:
            with self._enter(module, (*args, *kwargs.values()), caches) or _NO_HOOKS:
                return forward(*args, **kwargs)
        if self._lease:
            self._between_calls()
        try:
            caches = self._calls[thread] = {}
            with self._enter(module, (*args, *kwargs.values()), caches) or _NO_HOOKS:
                must_end = prefetcher.begin_pass(id(module))
                try:
                    result = forward(*args, **kwargs)
                finally:
                    if must_end:
                        prefetcher.end_pass()
            self._leave(caches)
            return result
        finally:
            self._calls.pop(thread, None)

    def close(self) -> None:
        if self.pool.is_usable():
            with self.pool.lock:
                self._training.close()
                self._kv_pool.free_spare()
        self.pool.close()

    @compat.untraced
    def _enter(
        self, module: nn.Module, arguments: Sequence[object], caches: dict[int, Any]
    ) -> AbstractContextManager[None] | None:
        """Page the caches among the arguments, and return the hooks for saved tensors, if any."""
        if not self.pool.is_open:
            return None
        cache_type = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
        for argument in arguments:
            if isinstance(argument, cache_type) and id(argument) not in caches:
                from overspill.torch.kv_cache.cache import begin_call

                begin_call(argument, self._kv_pool)
                caches[id(argument)] = argument
        if not torch.is_grad_enabled():
            self._training.note_inference(module)
            return None
        return self._training.hooks_for(module, arguments)

    @compat.untraced
    def _leave(self, caches: dict[int, Any]) -> None:
        for cache in caches.values():
            from overspill.torch.kv_cache.cache import end_call

            end_call(cache, self._kv_pool)
        if self.pool.is_open and "weights" not in self.pool.reported:
            # The pager has warned of the first that were replaced, which then matter at any size.
            replaced, nbytes = self.pool.pager.replaced_bytes, self._new_weights.measure()
            why = "They were added or replaced after overspill.offload. Call it again."
            self.pool.warn_outside("weights", nbytes, why, least=replaced and replaced + GRANULE)

    @compat.untraced
    def _between_calls(self) -> None:
        """Wait for the tenant's time slice, and divide its limit if that is new."""
        pool, lease = self.pool, self._lease

        def rebalance() -> None:
            with pool.lock:
                pool.budget.rebalance(pool.pager.may_move, force=True)

        if lease and not self._calls and compat.backward_pass() < 0 and pool.is_usable():
            lease.follow_grant(pool.pager.may_move, rebalance)


def _call(reference: weakref.WeakMethod[Callable[[], None]]) -> None:
    if method := reference():
        method()
