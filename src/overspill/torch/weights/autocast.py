"""This module keeps autocast's cache of casts from bringing every weight into fast memory."""

import weakref

import torch

from overspill.torch import compat

_CAST_TYPES = (torch.float16, torch.bfloat16)
_in_a_graph: set[weakref.ref[torch.UntypedStorage]] = set()


def limit_cache(*operands: torch.Tensor) -> None:
    """Empty the cache before a GEMM, unless that could change a gradient.

    A weight's gradients are summed in its cached cast, in that precision. So the cache stays while
    any cast that autograd has recorded is alive. The backward pass would keep those anyway.
    """
    if not torch.is_grad_enabled():
        if not _in_a_graph:
            torch.clear_autocast_cache()
        return
    for operand in operands:
        if operand.dtype in _CAST_TYPES and compat.base_of(operand).grad_fn is not None:
            _note_in_a_graph(operand)


def cast_under(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the cast of a parameter that the tensor is, or is a view of."""
    base = compat.base_of(tensor)
    node = base.grad_fn
    if node is None or base.dtype not in _CAST_TYPES or node.name() != "ToCopyBackward0":
        return None
    return base if hasattr(node.next_functions[0][0], "variable") else None


def repoint(cast: torch.Tensor, copy: torch.Tensor) -> None:
    cast.data = copy
    _note_in_a_graph(cast)


def _note_in_a_graph(cast: torch.Tensor) -> None:
    _in_a_graph.add(weakref.ref(cast.untyped_storage(), _in_a_graph.discard))
