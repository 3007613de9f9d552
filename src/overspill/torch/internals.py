"""Every private PyTorch call that Overspill makes. `Gpu` tries them before it relies on them."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

from overspill.memory import native

_private: Any = torch._C
_COMPOSITE = _private.DispatchKey.CompositeImplicitAutograd

COMPILED_CALL = "compile_wrapper"
"""The name of the function that `torch.compile` returns. If it changes, fetches come later."""


def backward_pass() -> int:
    """A number for the backward pass that this thread is part of, or -1."""
    current = getattr(_private, "_current_graph_task_id", None)
    return -1 if current is None else int(current())


def current_stream(device: torch.device) -> int:
    """Its handle. The public call takes twenty times as long."""
    if raw := getattr(_private, "_cuda_getCurrentRawStream", None):
        return int(raw(device.index))
    return int(torch.cuda.current_stream(device).cuda_stream)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without a wrapper that costs a tenth of a small product."""
    try:
        frames = _private._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        function = torch.compiler.disable(function)
    return function


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    base = getattr(tensor, "_base", None)
    return tensor if base is None else base


def mark_unwritten(tensor: torch.Tensor) -> None:
    """Raise the storage's copy-on-write flag, which PyTorch lowers before any write.

    The version counter would miss `p.data += x`. The clone is dropped at once, so lowering the
    flag copies nothing and the address stays.
    """
    torch._lazy_clone(tensor)


def is_unwritten(tensor: torch.Tensor) -> bool:
    return bool(_private._is_cow_tensor(tensor))


def wrapper_like(kind: Any, layout: torch.Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass that has no memory of its own."""
    make: Any = torch.Tensor._make_wrapper_subclass
    strides, offset = layout.stride(), layout.storage_offset()
    return make(kind, layout.shape, strides, offset, dtype=layout.dtype, device=device)


def map_tensors(kind: Any, change: Callable[[Any], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(kind, change, tree)


def written_arguments(op: Any) -> list[tuple[int, str]]:
    """Their positions and names."""
    arguments = enumerate(op._schema.arguments)
    return [(at, each.name) for at, each in arguments if each.is_write]


def is_composite(op: Any) -> bool:
    """Such an operator reaches a subclass only in inference mode."""
    return bool(_private._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE))


def decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    """By the kernel that a plain tensor would get, and not by Python's version of it."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


class Lender:
    """Makes storages at given addresses through PyTorch's own CUDA allocator.

    Only such storages can carry the copy-on-write flag. The allocator believes that it got a whole
    segment, larger than was asked for, so each storage has a pool to itself and nothing else is
    ever put there. It also remembers addresses, so a lender must not be given one twice.
    """

    def __init__(self) -> None:
        self._allocator = _private._cuda_customAllocator(*native.lending_allocator())
        # PyTorch keeps a bare pointer to it until some later `empty_cache`.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._allocator))

    def bytes_at(self, address: int, nbytes: int, device: torch.device) -> torch.Tensor:
        with torch.cuda.device(device):
            pool = torch.cuda.MemPool(self._allocator)
            with torch.cuda.use_mem_pool(pool):
                native.lend_next(address)
                tensor = torch.empty(nbytes, dtype=torch.uint8, device=device)
        if tensor.data_ptr() != address:
            raise RuntimeError("the memory pool did not use our allocator")
        return tensor
