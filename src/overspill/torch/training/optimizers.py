"""Finding the optimizers of offloaded models, whenever they are made, by PyTorch's global hooks."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from overspill.torch import compat, pointers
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
_wrappers: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()
_stepped_in_parts: set[int] = set()
"""The ids of the optimizers whose state needs no looking at after this step."""


def serve(trainee: Trainee) -> None:
    _install()
    _trainees[trainee] = set()


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(functools.partial(_after_step, compat.run_eagerly(_report)))
    compat.after_loading_state(_after_loading)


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


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    cell = compat.step_cell(type(optimizer))
    is_wrapped = cell is not None and cell.cell_contents in _wrappers
    if (is_wrapped and not pointers.captures) or not (owners := _owners_in(optimizer)):
        return
    for trainee in set(owners.values()):
        trainee.state.keep_if_captured(optimizer.state.values())
    if cell and not is_wrapped and steps.is_pytorchs_throughout(cell.cell_contents):
        cell.cell_contents = _in_parts(cell.cell_contents)
        _wrappers.add(cell.cell_contents)


def _in_parts(step: Callable[..., Any]) -> Callable[..., Any]:
    """A hook can replace `self` only for all the later hooks too, so this goes between them."""

    @functools.wraps(step)
    def paged_step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        owners = _owners_in(optimizer)
        if not (owners and steps.can_step_in_parts(optimizer)):
            return step(optimizer, *args, **kwargs)
        states = {key: trainee.state for key, trainee in owners.items()}
        result = steps.step_in_parts(step, optimizer, states, *args, **kwargs)
        _stepped_in_parts.add(id(optimizer))
        return result

    return paged_step


def _after_step(report: Callable[[Optimizer], None], optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return report(optimizer)
    owners, is_placed = _owners_in(optimizer), id(optimizer) in _stepped_in_parts
    _stepped_in_parts.discard(id(optimizer))
    for trainee in set(owners.values()):
        trainee.state.take_in(() if is_placed else _state_of(optimizer, trainee))
        trainee.after_step()
    return None


def _report(optimizer: Optimizer) -> None:
    """Compiled code may hold the addresses of its state, which therefore stays where it is."""
    for trainee in list(_trainees):
        if trainee.state.annex.is_usable():
            trainee.state.report_compiled(_state_of(optimizer, trainee))


def _state_of(optimizer: Optimizer, trainee: Trainee) -> list[object]:
    return [values for key, values in optimizer.state.items() if key in trainee.parameters]


def _after_loading(param: torch.Tensor, value: torch.Tensor) -> None:
    """`load_state_dict` would otherwise bring all the state to the device at once."""
    for trainee in _owners([param]).values():
        trainee.state.take_in([value], is_loaded=True)
