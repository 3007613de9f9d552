"""This module runs an optimizer's own step on one chunk of parameters while the next is prefetched.

PyTorch's optimizers loop over `self.param_groups`, and treat each parameter alone. So `self` is
swapped for a proxy, whose groups are chunks of the real ones and hold staged copies. That happens
inside the step's hooks, so only PyTorch's own code ever sees the proxy.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from overspill.torch.compat.training import version
from overspill.torch.copy_streams import PendingCopy
from overspill.torch.storage import is_plain, span, storage_key
from overspill.torch.training.optimizer_state import StateOffloader

_CHUNKS_IN_A_BUDGET = 32
_TENSORS_TO_A_PARAMETER = 4


def can_chunk(optimizer: Optimizer) -> bool:
    own = (kind for kind in type(optimizer).__mro__[:-1] if not _is_stock(kind))
    methods = (m for kind in own for name, m in vars(kind).items() if name != "__init__")
    if isinstance(optimizer, LBFGS) or not all(map(_is_stock, filter(callable, methods))):
        return False
    keys = [storage_key(p) for g in optimizer.param_groups for p in g["params"] if is_plain(p)]
    return len(set(keys)) == len(keys) and not optimizer.defaults.get("differentiable")


def _is_stock(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("torch.optim.")


def is_stock_function(step: Any) -> bool:
    """A wrapper from elsewhere takes the module's name of what it wraps, but not its globals."""
    if not getattr(step, "__globals__", {}).get("__name__", "").startswith("torch."):
        return False
    return not hasattr(step, "__wrapped__") or is_stock_function(step.__wrapped__)


@contextmanager
def proxy_for(optimizer: Optimizer, states: Mapping[int, StateOffloader]) -> Iterator[Optimizer]:
    """Give the proxy to step. `states` is keyed by the id of a parameter."""
    proxy = object.__new__(type(optimizer))
    groups = _ChunkedGroups(optimizer, defaultdict(dict), states)
    before = vars(optimizer) | {"state": groups.proxy_state, "param_groups": groups}
    vars(proxy).update(before)
    try:
        yield proxy
    finally:
        changed = vars(proxy).items()
        vars(optimizer).update({k: v for k, v in changed if k not in before or v is not before[k]})


@dataclass
class _ChunkedGroups:
    optimizer: Optimizer
    proxy_state: dict[torch.Tensor, Any]
    states: Mapping[int, StateOffloader]

    def __iter__(self) -> Iterator["_StepChunk"]:
        """While one chunk is stepped, the next is prefetched and the last is evicted."""
        chunks = deque(chunk for group in self.optimizer.param_groups for chunk in self._cut(group))
        evicting: PendingCopy | None = None
        try:
            while chunks:
                chunk = chunks.popleft()
                chunk.next = chunks[0] if chunks else None
                try:
                    yield chunk
                finally:  # after an error too, so that nothing that was stepped is lost
                    if chunk.pop("params", None) is not None:
                        self.proxy_state.clear()
                        with torch.no_grad():
                            last, evicting = evicting, chunk.write_back()
                        if last is not None:
                            last.wait()
        finally:
            if evicting is not None:
                evicting.wait()

    def _cut(self, group: dict[str, Any]) -> Iterator["_StepChunk"]:
        params: dict[StateOffloader | None, list[torch.Tensor]] = defaultdict(list)
        sizes: Counter[StateOffloader] = Counter()
        for param in (each for each in group["params"] if each.grad is not None):
            state = self.states.get(id(param))
            if state and not (group.get("fused") and self.optimizer.state.get(param)):
                nbytes = _TENSORS_TO_A_PARAMETER * param.numel() * param.element_size()
                most = state.pool.budget.limit // _CHUNKS_IN_A_BUDGET
                if sizes[state] and sizes[state] + nbytes > most:
                    yield _StepChunk(self, group, params.pop(state), state)
                    sizes[state] = 0
                sizes[state] += nbytes
            params[state].append(param)
        yield from (_StepChunk(self, group, rest, state) for state, rest in params.items())


class _StepChunk(dict[str, Any]):
    """This parameter group is fetched when its "params" are read. Some loops read only settings."""

    def __init__(
        self,
        groups: _ChunkedGroups,
        group: dict[str, Any],
        params: list[torch.Tensor],
        state: StateOffloader | None,
    ) -> None:
        super().__init__((key, value) for key, value in group.items() if key != "params")
        self.next: _StepChunk | None = None
        self._groups, self._params, self._state = groups, params, state
        self._staged: list[tuple[torch.Tensor, torch.Tensor]] = []  # each copy and its backing
        self._proxies: list[torch.Tensor] = []
        self._pending: PendingCopy | None = None

    def __missing__(self, key: str) -> Any:
        if key != "params":
            raise KeyError(key)
        for chunk in (self, self.next):
            if chunk is not None and not chunk._proxies:
                chunk._prefetch()
        if self._pending is not None:
            self._pending.wait()
        self._versions = [version(copy) for copy, _ in self._staged]
        self._groups.proxy_state.update(zip(self._proxies, self._values, strict=True))
        return self.setdefault(key, self._proxies)

    def write_back(self) -> PendingCopy | None:
        """Start to evict what was staged and written, and any new state."""
        backings, real = {id(copy): at for copy, at in self._staged}, self._groups.optimizer.state
        for param, values in zip(self._params, self._values, strict=True):
            if values:
                real[param].update({key: backings.get(id(v), v) for key, v in values.items()})
        if self._state is None:
            return None
        gradients = {id(proxy.grad) for proxy in self._proxies}
        copies = [
            (backing.detach(), copy)
            for (copy, backing), before in zip(self._staged, self._versions, strict=True)
            if id(copy) not in gradients or version(copy) != before
        ]
        new = list(self._state.allocate_for(real.get(param) for param in self._params))
        copies += [(backing, tensor.data) for backing, tensor in new]
        pending = self._state.pool.evict(copies) if copies else None
        for backing, tensor in new:
            tensor.data = backing
        return pending

    def _prefetch(self) -> None:
        states = (self._groups.optimizer.state.get(param, {}) for param in self._params)
        self._values = [{key: self._stage(v) for key, v in each.items()} for each in states]
        self._proxies = [self._proxy_for(param) for param in self._params]
        if self._state and self._staged:
            self._pending = self._state.pool.fetch(self._staged)

    def _stage(self, value: torch.Tensor) -> torch.Tensor:
        """Return a copy if it is a spilled tensor. A fused step reads once, so it is zero-copy."""
        is_staged = self._state and not self.get("fused") and self._state.spills(value)
        if not is_staged or span(value) != value.nbytes:
            return value
        copy = torch.empty_like(value)
        self._staged.append((copy, value.detach() if value.requires_grad else value))
        return copy

    def _proxy_for(self, param: torch.Tensor) -> torch.Tensor:
        if param.grad is None or param.grad.dtype != param.dtype:
            return param
        weight, gradient = self._stage(param), self._stage(param.grad)
        if weight is param and gradient is param.grad:
            return param
        proxy = weight.detach()
        proxy.grad = gradient
        return proxy
