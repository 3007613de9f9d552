"""These are the private calls into PyTorch that module wrappers and training need."""

import sys
import traceback
from collections.abc import Callable
from types import CellType, FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from overspill.torch import compat

_torch: Any = torch
_autograd = _torch._C._autograd

CALL_OVERRIDE, PLAIN_CALL = "_compiled_call_impl", "_call_impl"
"""A module's call goes to the first if it is set. Copies and pickles leave that one out."""
DISABLE_SAVED_HOOKS = _autograd, "_saved_tensors_hooks_disable"
"""`torch.func` calls this with a message, and whether to raise if any hooks are in force."""
CAST_LOADED_STATE = Optimizer, "_process_value_according_to_param_policy"
"""`load_state_dict` calls this with each parameter and tensor of state, and keeps the result."""


def is_supported() -> bool:
    """Return whether this PyTorch has all that paging caches and training needs."""
    needed = (
        DISABLE_SAVED_HOOKS,
        CAST_LOADED_STATE,
        (_autograd, "_top_saved_tensors_default_hooks"),
        (_autograd, "_saved_tensors_hooks_is_enabled"),
        (_autograd, "_get_sequence_nr"),
        (torch._C, "_storage_Use_Count"),
        (torch._C, "DisableTorchFunctionSubclass"),
        (torch, "_disable_dynamo"),
        (torch.Tensor, "_use_count"),
        (torch.Tensor, "_version"),
        (torch.autograd.Variable, "_execution_engine"),
        (torch.nn.Module, CALL_OVERRIDE),
        (torch.nn.Module, PLAIN_CALL),
        (Optimizer, "profile_hook_step"),
    )
    return all(hasattr(owner, name) for owner, name in needed)


def may_hook_saved_tensors() -> bool:
    """Return False under `torch.func`, while tracing, and in a backward pass."""
    is_enabled = bool(_autograd._saved_tensors_hooks_is_enabled())
    return is_enabled and compat.backward_pass() < 0 and not _torch._C._is_tracing()


def pack_hook() -> object:
    """Return the pack hook that is in force, such as activation checkpointing's, or None."""
    hooks = _autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def is_saved_as_output(tensor: torch.Tensor, saver: FrameType | None) -> bool:
    """Return whether the node that saves a tensor also made it. `saver` called the pack hook."""
    node: Any = tensor.grad_fn
    if node is None:
        return False
    if node._sequence_nr() == _autograd._get_sequence_nr() - 1:
        return True
    # An in-place operator may have made later nodes. Its own node then still lacks its result.
    if tensor._version and (result := getattr(node, "_raw_saved_result", None)) is not None:
        return getattr(result, "data", None) is None
    # The `forward` of an `autograd.Function` may have made later nodes.
    if saver is None or saver.f_code is not _torch.autograd.Function.apply.__code__:
        return False
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    return is_custom and not any(tensor is argument for argument in saver.f_locals["args"])


def step_cell(kind: type[Optimizer]) -> CellType | None:
    """Return the cell in which `step` keeps the function that it calls between its hooks."""
    step: Any = kind.step
    hooked = Optimizer.profile_hook_step(step).__code__
    while step is not None and getattr(step, "__code__", None) is not hooked:
        step = getattr(step, "__wrapped__", None)
    cells = zip(step.__code__.co_freevars, step.__closure__, strict=True) if step else ()
    return dict(cells).get("func")


def is_any_optimizer_stepping() -> bool:
    hooked = Optimizer.profile_hook_step(Optimizer.step).__code__
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code is hooked for stack in stacks for frame, _ in stack)


def is_in_distributed_data_parallel() -> bool:
    kind = torch.nn.parallel.DistributedDataParallel
    return getattr(kind, "_active_ddp_module", None) is not None


def own_parameters(module: torch.nn.Module) -> dict[str, torch.nn.Parameter | None]:
    """Return them by name. The public lookup would also find properties and children."""
    return module._parameters


def count_gradient_hooks(param: torch.Tensor) -> int:
    return len(getattr(param, "_post_accumulate_grad_hooks", None) or ())


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def after_backward(callback: Callable[[], None]) -> None:
    _torch.autograd.Variable._execution_engine.queue_callback(callback)
