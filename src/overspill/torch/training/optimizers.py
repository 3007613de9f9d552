"""Finding the optimizers of offloaded models, whenever they are made, by PyTorch's global hooks."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from overspill.torch import internals
from overspill.torch.training import steps
from overspill.torch.training.state import State


class Trainee(Protocol):
    state: State

    def trains(self, param: torch.Tensor, *, look_again: bool = False) -> bool: ...

    def before_state_grows(self) -> bool:
        """Return whether anything may be paged now."""


_trainees: weakref.WeakSet[Trainee] = weakref.WeakSet()


def serve(trainee: Trainee) -> None:
    _install()
    _trainees.add(trainee)


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    internals.after_loading_state(_after_loading)


def _states_of(optimizer: Optimizer) -> steps.States:
    states: dict[int, State] = {}
    for trainee in list(_trainees):
        params = (param for group in optimizer.param_groups for param in group["params"])
        trained = [id(param) for param in params if trainee.trains(param)]
        if trained and trainee.before_state_grows():
            states |= dict.fromkeys(trained, trainee.state)
    return states


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or not (states := _states_of(optimizer)):
        return None
    if args[0] is optimizer and steps.can_step_in_parts(optimizer):
        return (steps.twin_of(optimizer, states), *args[1:]), kwargs
    return None


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], _: object) -> None:
    if torch.compiler.is_compiling():
        return
    states = _states_of(optimizer)
    for param, values in optimizer.state.items() if args[0] is optimizer else ():
        if id(param) in states and isinstance(values, dict):
            states[id(param)].take_in(values.values())
    for state in set(states.values()):
        state.has_stepped = True


def _after_loading(param: torch.Tensor, value: torch.Tensor) -> None:
    """`load_state_dict` would otherwise bring all the state to the device at once."""
    for trainee in list(_trainees):
        if trainee.trains(param, look_again=True) and trainee.before_state_grows():
            trainee.state.take_in([value])
