"""Finding the optimizers of offloaded models, whenever they are made, by PyTorch's global hooks."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from overspill.torch import internals
from overspill.torch.training import steps
from overspill.torch.training.parameters import Parameters
from overspill.torch.training.state import State


class Trainee(Protocol):
    state: State
    parameters: Parameters

    def before_state_grows(self) -> bool:
        """Return whether anything may be paged now."""

    def after_step(self) -> None: ...


_trainees: weakref.WeakKeyDictionary[Trainee, set[int]] = weakref.WeakKeyDictionary()
"""With the ids of the parameters that were looked for in vain."""


def serve(trainee: Trainee) -> None:
    _install()
    _trainees[trainee] = set()


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    internals.after_loading_state(_after_loading)


def _owners(params: Sequence[torch.Tensor]) -> dict[int, Trainee]:
    """By the id of a parameter."""
    owners: dict[int, Trainee] = {}
    for trainee, strangers in list(_trainees.items()):
        unknown = {id(param) for param in params if param not in trainee.parameters}
        if not unknown <= strangers:
            with trainee.state.annex.lock:
                trainee.parameters.find_all()
            unknown = {id(param) for param in params if param not in trainee.parameters}
            strangers |= unknown
        trained = {id(param) for param in params} - unknown
        if trained and trainee.before_state_grows():
            owners |= dict.fromkeys(trained, trainee)
    return owners


def _owners_in(optimizer: Optimizer) -> dict[int, Trainee]:
    groups = () if torch.compiler.is_compiling() else optimizer.param_groups
    return _owners([param for group in groups for param in group["params"]]) if groups else {}


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    owners = _owners_in(optimizer)
    if not (owners and args[0] is optimizer and steps.can_step_in_parts(optimizer)):
        return None
    states = {key: trainee.state for key, trainee in owners.items()}
    return (steps.twin_of(optimizer, states), *args[1:]), kwargs


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], _: object) -> None:
    if not (owners := _owners_in(optimizer)):
        return
    for param, values in optimizer.state.items() if args[0] is optimizer else ():
        if id(param) in owners and isinstance(values, dict):
            owners[id(param)].state.take_in(values.values())
    for trainee in set(owners.values()):
        trainee.after_step()


def _after_loading(param: torch.Tensor, value: torch.Tensor) -> None:
    """`load_state_dict` would otherwise bring all the state to the device at once."""
    for trainee in _owners([param]).values():
        trainee.state.take_in([value])
