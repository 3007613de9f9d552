"""This module holds the private calls that finding, loading and reading weights need.

Each has a harmless fallback, or fails at once with the name that has changed.
"""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn

GROUPED_GEMM, NEGATED_VIEW = "_grouped_mm", "_neg_view"
PRIVATE_GEMMS = (GROUPED_GEMM, "_addmm_activation")
PARAMETER_FLAG = "_is_param"
"""`nn.Parameter` sets this attribute on a tensor subclass."""


def add_children(module: nn.Module, children: Mapping[str, nn.Module]) -> None:
    """Add submodules under any names. `add_module` refuses some, such as "eval" and "v1.5"."""
    module._modules.update(children)


def wrapped_tensors(value: Any) -> dict[str, Any] | None:
    """Return the tensors inside a wrapper subclass such as torchao's, or None if it is not one."""
    flatten = getattr(value, "__tensor_flatten__", None)
    return {name: getattr(value, name) for name in flatten()[0]} if flatten else None


def rewrap(wrapper: Any) -> Any:
    """Build a wrapper anew, since it takes its device from its contents only when it is made."""
    if (parts := wrapped_tensors(wrapper)) is None:
        return wrapper
    parts = {name: rewrap(part) for name, part in parts.items()}
    context = wrapper.__tensor_flatten__()[1]
    return type(wrapper).__tensor_unflatten__(parts, context, wrapper.shape, wrapper.stride())


def tied_weights(model: nn.Module) -> Mapping[str, str]:
    """Map the name of each weight that transformers will tie to the name of its original."""
    return getattr(model, "all_tied_weights_keys", {})


def set_variable(name: str, value: str, undo: ExitStack) -> None:
    if name in os.environ:
        undo.callback(os.environ.update, {name: os.environ[name]})
    undo.callback(os.environ.pop, name, None)
    os.environ[name] = value


def load_synchronously(undo: ExitStack) -> None:
    """Keep transformers' threads from converting every weight ahead of its turn, into RAM."""
    set_variable("HF_DEACTIVATE_ASYNC_LOAD", "1", undo)


def download(name: str, file: str, revision: str | None) -> str | None:
    """Return the local path of a file on the Hugging Face Hub, or None if the model lacks it."""
    from transformers.utils.hub import cached_file

    return cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
