"""This module finds the optimizers of offloaded models through PyTorch's global step hooks."""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import CellType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from overspill.torch import compat, patches
from overspill.torch.compat import training as internals
from overspill.torch.training import chunked_step
from overspill.torch.training.client import TrainingClient
from overspill.torch.weights import pointers

CLIENTS: weakref.WeakKeyDictionary[TrainingClient, set[int]] = weakref.WeakKeyDictionary()
"""Each client has the ids of the parameters that are known not to be its own."""
_handles: list[RemovableHandle] = []
_wrapped_steps: dict[Any, CellType] = {}
_stepped_in_chunks: set[int] = set()
"""These are the ids of the optimizers whose new state has been paged during this step."""


def _add_hooks(undo: ExitStack) -> None:
    if not _handles:
        after_step = functools.partial(_after_step, compat.run_eagerly(_report_compiled))
        _handles.append(register_optimizer_step_pre_hook(_before_step))
        _handles.append(register_optimizer_step_post_hook(after_step))
    undo.callback(_remove_hooks)
    patches.replace(*internals.CAST_LOADED_STATE, _paging_loaded_state, undo)


def _remove_hooks() -> None:
    """A model may be collected in a step, which loops over the hooks. They then stay, unused."""
    while _wrapped_steps:
        wrapper, cell = _wrapped_steps.popitem()
        if cell.cell_contents is wrapper:
            cell.cell_contents = wrapper.__wrapped__
    while _handles and not internals.is_any_optimizer_stepping():
        _handles.pop().remove()


HOOKS = patches.Patch(_add_hooks)


def _owners(params: Sequence[torch.Tensor]) -> dict[int, TrainingClient]:
    """Return the clients that page those parameters now, by the id of a parameter."""
    owners: dict[int, TrainingClient] = {}
    for client, unknown in list(CLIENTS.items()):
        if any(id(param) not in unknown and param not in client.parameters for param in params):
            with client.pool.lock:
                client.parameters.find_all()
            unknown.update(id(param) for param in params if param not in client.parameters)
        trained = [id(param) for param in params if param in client.parameters]
        if trained and client.before_state_grows():
            owners |= dict.fromkeys(trained, client)
    return owners


def _owners_in(optimizer: Optimizer) -> dict[int, TrainingClient]:
    if torch.compiler.is_compiling():
        return {}
    return _owners([param for group in optimizer.param_groups for param in group["params"]])


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    cell = internals.step_cell(type(optimizer))
    is_wrapped = cell is not None and cell.cell_contents in _wrapped_steps
    if (is_wrapped and not pointers.captures) or not (owners := _owners_in(optimizer)):
        return
    for client in set(owners.values()):
        client.state.keep_if_captured(optimizer.state.values())
    if cell and not is_wrapped and chunked_step.is_stock_function(cell.cell_contents):
        cell.cell_contents = _chunked(cell.cell_contents)
        _wrapped_steps[cell.cell_contents] = cell


def _chunked(step: Callable[..., Any]) -> Callable[..., Any]:
    """A hook that replaced `self` would do so for later hooks too, so this goes between them."""

    @functools.wraps(step)
    def paged_step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        states = {key: client.state for key, client in _owners_in(optimizer).items()}
        if not (states and chunked_step.can_chunk(optimizer)):
            return step(optimizer, *args, **kwargs)
        with chunked_step.proxy_for(optimizer, states) as proxy:
            result = step(proxy, *args, **kwargs)
        _stepped_in_chunks.add(id(optimizer))
        return result

    return paged_step


def _after_step(report: Callable[[Optimizer], None], optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return report(optimizer)
    owners, is_paged = _owners_in(optimizer), id(optimizer) in _stepped_in_chunks
    _stepped_in_chunks.discard(id(optimizer))
    for client in set(owners.values()):
        client.state.page(() if is_paged else _state_of(optimizer, client))
        client.after_optimizer_step()
    return None


def _report_compiled(optimizer: Optimizer) -> None:
    """Compiled code may hold the addresses of its state, which therefore stays where it is."""
    for client in list(CLIENTS):
        if client.pool.is_usable():
            client.state.report_compiled(_state_of(optimizer, client))


def _state_of(optimizer: Optimizer, client: TrainingClient) -> list[object]:
    return [values for key, values in optimizer.state.items() if key in client.parameters]


def _paging_loaded_state(cast: Callable[..., Any]) -> Callable[..., Any]:
    """`load_state_dict` would otherwise bring all the state to the device at once."""

    def cast_and_page(param: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        value = cast(param, *args, **kwargs)
        for client in _owners([param]).values():
            client.state.page([value], is_loaded=True)
        return value

    return cast_and_page
