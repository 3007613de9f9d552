"""An optimizer's own step, run on a few parameters at a time while the next few are fetched.

PyTorch's optimizers loop over `self.param_groups`, and treat each parameter alone. So `self` is
swapped for a twin, whose groups are parts of the real ones and hold staged copies. That happens
inside the step's hooks, so only PyTorch's own code ever sees the twin.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from overspill.torch import compat
from overspill.torch.copy_streams import Transfer
from overspill.torch.storage import is_plain, span, storage_key
from overspill.torch.training.state import State

_PARTS_IN_A_BUDGET = 32
_TENSORS_TO_A_PARAMETER = 4

States = Mapping[int, State]
"""By the id of a parameter."""
_Group = dict[str, Any]


def can_step_in_parts(optimizer: Optimizer) -> bool:
    own = (kind for kind in type(optimizer).__mro__[:-1] if not _is_pytorchs(kind))
    methods = (m for kind in own for name, m in vars(kind).items() if name != "__init__")
    if isinstance(optimizer, LBFGS) or not all(map(_is_pytorchs, filter(callable, methods))):
        return False
    keys = [storage_key(p) for g in optimizer.param_groups for p in g["params"] if is_plain(p)]
    return len(set(keys)) == len(keys) and not optimizer.defaults.get("differentiable")


def _is_pytorchs(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("torch.optim.")


def is_pytorchs_throughout(step: Any) -> bool:
    """A wrapper from elsewhere takes the module's name of what it wraps, but not its globals."""
    if not getattr(step, "__globals__", {}).get("__name__", "").startswith("torch."):
        return False
    return not hasattr(step, "__wrapped__") or is_pytorchs_throughout(step.__wrapped__)


def step_in_parts(
    step: Callable[..., Any], optimizer: Optimizer, states: States, *args: Any, **kwargs: Any
) -> Any:
    twin: Any = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), state=defaultdict(dict))
    twin.param_groups = _Parts(optimizer, twin.state, states)
    before = dict(vars(twin))
    try:
        return step(twin, *args, **kwargs)
    finally:
        changed = vars(twin).items()
        vars(optimizer).update({k: v for k, v in changed if k not in before or v is not before[k]})


class _Part:
    """Constructing one starts to fetch it."""

    def __init__(
        self, optimizer: Optimizer, group: _Group, params: list[torch.Tensor], state: State | None
    ) -> None:
        self._optimizer, self._params, self._state = optimizer, params, state
        # A fused step passes over its tensors once, and so might as well do that in place.
        self._stages = state is not None and not group.get("fused")
        self._staged: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._values = [
            {key: self._stage(value) for key, value in optimizer.state.get(param, {}).items()}
            for param in params
        ]
        self._stand_ins = [self._stand_in(param) for param in params]
        self._fetch = state.annex.fetch(self._staged) if state and self._staged else None
        self._versions: list[int] = []

    def enter(self, twin_state: dict[torch.Tensor, Any]) -> list[torch.Tensor]:
        if self._fetch is not None:
            self._fetch.finish()
        self._versions = [compat.version(copy) for copy, _ in self._staged]
        twin_state.update(zip(self._stand_ins, self._values, strict=True))
        return self._stand_ins

    def leave(self) -> Transfer | None:
        homes = {id(copy): home for copy, home in self._staged}
        for param, values in zip(self._params, self._values, strict=True):
            if values:
                self._optimizer.state[param].update(
                    {key: homes.get(id(value), value) for key, value in values.items()}
                )
        if self._state is None:
            return None
        gradients = {id(stand_in.grad) for stand_in in self._stand_ins}
        pairs = [
            (home.detach(), copy)
            for (copy, home), version in zip(self._staged, self._versions, strict=True)
            if id(copy) not in gradients or compat.version(copy) != version
        ]
        states = (self._optimizer.state.get(param, {}) for param in self._params)
        new = [pair for values in states for pair in self._state.homes_for(values.values())]
        pairs += [(home, tensor.data) for home, tensor in new]
        transfer = self._state.annex.send(pairs) if pairs else None
        for home, tensor in new:
            tensor.data = home
        return transfer

    def _stage(self, home: torch.Tensor) -> torch.Tensor:
        """State that is no tensor passes through too."""
        if not (self._stages and self._state and self._state.spills(home)):
            return home
        if span(home) != home.nbytes:
            return home
        copy = torch.empty_like(home)
        self._staged.append((copy, home.detach() if home.requires_grad else home))
        return copy

    def _stand_in(self, param: torch.Tensor) -> torch.Tensor:
        if param.grad is None or param.grad.dtype != param.dtype:
            return param
        weight, gradient = self._stage(param), self._stage(param.grad)
        if weight is param and gradient is param.grad:
            return param
        stand_in = weight.detach()
        stand_in.grad = gradient
        return stand_in


class _LazyGroup(dict[str, Any]):
    """Some loops over the groups read only their settings, and must start no copy."""

    def __init__(self, group: _Group, params: Callable[[], list[torch.Tensor]]) -> None:
        super().__init__((key, value) for key, value in group.items() if key != "params")
        self._params = params

    def __missing__(self, key: str) -> Any:
        if key != "params":
            raise KeyError(key)
        self[key] = self._params()
        return self[key]


class _Parts:
    def __init__(
        self, optimizer: Optimizer, twin_state: dict[torch.Tensor, Any], states: States
    ) -> None:
        self._optimizer, self._twin_state, self._states = optimizer, twin_state, states

    def __iter__(self) -> Iterator[_Group]:
        """While one part is stepped, the next comes in and the last goes out."""
        plan = list(self._divide())
        parts: dict[int, _Part] = {}
        leaving: Transfer | None = None

        def enter(index: int) -> list[torch.Tensor]:
            for each in range(index, min(index + 2, len(plan))):
                if each not in parts:
                    parts[each] = _Part(self._optimizer, *plan[each])
            return parts[index].enter(self._twin_state)

        try:
            for index, (group, _, _) in enumerate(plan):
                lazy = _LazyGroup(group, lambda index=index: enter(index))  # type: ignore[misc]
                try:
                    yield lazy
                finally:  # after an error too, so that nothing that was stepped is lost
                    if lazy.pop("params", None) is not None:
                        self._twin_state.clear()
                        with torch.no_grad():
                            last, leaving = leaving, parts.pop(index).leave()
                        if last is not None:
                            last.finish()
        finally:
            if leaving is not None:
                leaving.finish()

    def _divide(self) -> Iterator[tuple[_Group, list[torch.Tensor], State | None]]:
        for group in self._optimizer.param_groups:
            by_state: dict[State | None, list[torch.Tensor]] = {}
            for param in group["params"]:
                if param.grad is not None:
                    by_state.setdefault(self._states.get(id(param)), []).append(param)
            for state, params in by_state.items():
                yield from ((group, part, state) for part in self._cut(group, params, state))

    def _cut(
        self, group: _Group, params: list[torch.Tensor], state: State | None
    ) -> Iterator[list[torch.Tensor]]:
        start = total = 0
        for index, param in enumerate(params if state else ()):
            if state is None or (group.get("fused") and self._optimizer.state.get(param)):
                continue
            nbytes = _TENSORS_TO_A_PARAMETER * param.numel() * param.element_size()
            if total and total + nbytes > state.annex.space.budget.limit // _PARTS_IN_A_BUDGET:
                yield params[start:index]
                start, total = index, 0
            total += nbytes
        yield params[start:]
