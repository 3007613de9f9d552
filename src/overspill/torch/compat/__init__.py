"""This package holds every private call into PyTorch, Triton and transformers.

`weights/probes.py` tries those of this module that prefetching needs, before it relies on them.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from types import CellType, FrameType, SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch.utils import _pytree

from overspill.memory import native

_private: Any = torch._C
_COMPOSITE = _private.DispatchKey.CompositeImplicitAutograd
_CAST_STATE = "_process_value_according_to_param_policy"


Function = TypeVar("Function", bound=Callable[..., Any])

COMPILED_CALL = "compile_wrapper"
"""The name of the function that `torch.compile` returns. If it changes, fetches come later."""


# A staged GEMM makes these calls, so they are PyTorch's own functions with no wrapper around them.
is_capturing: Callable[[], bool] = getattr(
    _private, "_cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing
)
current_device: Callable[[], int] = getattr(_private, "_cuda_getDevice", torch.cuda.current_device)
is_clean: Callable[[torch.Tensor], bool] = getattr(_private, "_is_cow_tensor", lambda _: False)
"""This says whether the flag that `mark_clean` raised is still up."""


def backward_pass() -> int:
    """A number for the backward pass that this thread is part of, or -1."""
    current = getattr(_private, "_current_graph_task_id", None)
    return -1 if current is None else int(current())


def stream_getter(device: torch.device) -> Callable[[], int]:
    """Return a function that gives the current stream. The public call takes 20 times as long."""
    if raw := getattr(_private, "_cuda_getCurrentRawStream", None):
        return functools.partial(raw, device.index)
    return lambda: int(torch.cuda.current_stream(device).cuda_stream)


def is_eager() -> bool:
    """Return whether operators run as they are, with no tracing, `torch.func` or dispatch mode."""
    try:
        transforms = _private._functorch.peek_interpreter_stack() is not None
        return not (transforms or _private._len_torch_dispatch_stack() or _private._is_tracing())
    except AttributeError:
        return False


def untraced(function: Function) -> Function:
    """`torch.compiler.disable`, without a wrapper that would run at every call."""
    if _skip_tracing(function, "SKIP"):
        return function
    return cast(Function, torch.compiler.disable(function))


def run_eagerly(function: Function) -> Function:
    """`torch.compiler.disable`, without importing the compiler until the first call."""
    return cast(Function, cast(Any, torch)._disable_dynamo(function))


def untraced_itself(function: Function) -> Function:
    """What it calls may still be compiled."""
    _skip_tracing(function, "DEFAULT")
    return function


def _skip_tracing(function: Callable[..., Any], for_callees: str) -> bool:
    try:
        frames = _private._dynamo.eval_frame
        actions = frames._FrameAction.SKIP, getattr(frames._FrameAction, for_callees)
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*actions))
    except (AttributeError, TypeError):
        return False
    return True


def can_page_training() -> bool:
    """Whether the calls from here to `after_loading_state` are still there."""
    needed = (
        (_private, "_storage_Use_Count"),
        (_private._autograd, "_top_saved_tensors_default_hooks"),
        (_private._autograd, "_saved_tensors_hooks_is_enabled"),
        (_private._autograd, "_saved_tensors_hooks_disable"),
        (_private._autograd, "_get_sequence_nr"),
        (_private, "DisableTorchFunctionSubclass"),
        (torch, "_disable_dynamo"),
        (torch.Tensor, "_use_count"),
        (torch.nn.Module, "_compiled_call_impl"),
        (torch.optim.Optimizer, "profile_hook_step"),
        (torch.optim.Optimizer, _CAST_STATE),
    )
    return all(hasattr(owner, name) for owner, name in needed)


def can_override_call(module: torch.nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


def call_override(module: torch.nn.Module) -> Callable[..., Any] | None:
    """What `Module.compile` sets. Copies and pickles of the module leave it out."""
    return vars(module).get("_compiled_call_impl")


def override_call(module: torch.nn.Module, call: Callable[..., Any] | None) -> None:
    if call is None:
        vars(module).pop("_compiled_call_impl", None)
    else:
        vars(module)["_compiled_call_impl"] = call


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    return module._call_impl


def may_hook_saved_tensors() -> bool:
    """Not under `torch.func`, nor while tracing, nor in a backward pass."""
    is_enabled = bool(_private._autograd._saved_tensors_hooks_is_enabled())
    return is_enabled and backward_pass() < 0 and not _private._is_tracing()


def pack_hook() -> object:
    """The one in force for saved tensors, such as activation checkpointing's, or None."""
    hooks = _private._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def let_torch_func_suspend(is_ours: Callable[[object], bool]) -> None:
    """`torch.func` turns hooks for saved tensors off, but first raises if any are in force."""
    disable = _private._autograd._saved_tensors_hooks_disable

    @functools.wraps(disable)
    def disable_hooks(message: str, fail_if_non_empty: bool = True) -> None:
        disable(message, fail_if_non_empty and not is_ours(pack_hook()))

    _private._autograd._saved_tensors_hooks_disable = disable_hooks


def is_saved_as_output(tensor: torch.Tensor, saver: FrameType | None) -> bool:
    """In a pack hook that was called from `saver`: whether the node that saves it also made it."""
    if (node := tensor.grad_fn) is None:
        return False
    if cast(Any, node)._sequence_nr() == _private._autograd._get_sequence_nr() - 1:
        return True
    # An operator in place may have made later nodes. Its own node then still lacks its result.
    if tensor._version and (result := getattr(node, "_raw_saved_result", None)) is not None:
        return getattr(result, "data", None) is None
    # The `forward` of an `autograd.Function` may have made later nodes.
    if saver is None or saver.f_code is not cast(Any, torch.autograd.Function.apply).__code__:
        return False
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    return is_custom and not any(tensor is argument for argument in saver.f_locals["args"])


def step_cell(kind: type[torch.optim.Optimizer]) -> CellType | None:
    """Where PyTorch's `step` keeps the function that it calls between the hooks."""
    step: Any = kind.step
    hooked = torch.optim.Optimizer.profile_hook_step(step).__code__
    while step is not None and getattr(step, "__code__", None) is not hooked:
        step = getattr(step, "__wrapped__", None)
    cells = zip(step.__code__.co_freevars, step.__closure__, strict=True) if step else ()
    return dict(cells).get("func")


def is_in_distributed_data_parallel() -> bool:
    return (
        getattr(torch.nn.parallel.DistributedDataParallel, "_active_ddp_module", None) is not None
    )


def own_parameters(module: torch.nn.Module) -> Mapping[str, torch.Tensor | None]:
    """The public call has no lookup by name that ignores properties and children."""
    return module._parameters


def gradient_hooks(param: torch.Tensor) -> int:
    return len(getattr(param, "_post_accumulate_grad_hooks", None) or ())


def native_references(tensor: torch.Tensor) -> int:
    """Those from C++: a view's, DLPack's, a collective's, or a parameter's to its gradient."""
    return int(cast(Any, tensor)._use_count()) - 1


def python_references(owner: object, name: str) -> int:
    """How many there are to the tensor or storage `owner.name`, apart from that one."""
    count, case = _count_references(owner, name)
    return count - _least_references()[case]


def _count_references(owner: object, name: str) -> tuple[int, tuple[bool, bool]]:
    count, thing = sys.getrefcount(getattr(owner, name)), getattr(owner, name)
    is_tensor = isinstance(thing, torch.Tensor)
    return count, (is_tensor, (native_references(thing) if is_tensor else tensors_on(thing)) > 0)


@functools.cache
def _least_references() -> dict[tuple[bool, bool], int]:
    """They are measured, since they depend on the versions of Python and PyTorch."""
    with torch.inference_mode(False):
        owner = SimpleNamespace(**{name: torch.empty(1, device="cpu") for name in ("lone", "base")})
        owner.storage, owner.viewed = torch.UntypedStorage(1), owner.base.untyped_storage()
        owner.view = owner.base[:]
    counts = (_count_references(owner, name) for name in ("lone", "base", "storage", "viewed"))
    return {case: count for count, case in counts}


def saved_for_backward(tensors: Iterable[torch.Tensor]) -> list[Any]:
    """Return what the autograd graphs behind those tensors have saved."""
    saved: list[Any] = []
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (child for child, _ in node.next_functions)
            for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
                with contextlib.suppress(AttributeError, RuntimeError):  # the backward pass has run
                    value = getattr(node, name)
                    saved += (each.data for each in (value if type(value) is tuple else [value]))
    return saved


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    """The public call warns."""
    return storage._untyped_storage


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Those that hold the data of a sparse tensor or of a wrapper."""
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return [getattr(tensor, name) for name in flatten()[0]] if flatten else []


def without_torch_function() -> AbstractContextManager[None]:
    return cast(AbstractContextManager[None], _private.DisableTorchFunction())


def without_subclasses() -> AbstractContextManager[None]:
    return cast(AbstractContextManager[None], _private.DisableTorchFunctionSubclass())


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def tensors_on(storage: torch.UntypedStorage) -> int:
    return int(_private._storage_Use_Count(storage._cdata)) - 1


def has_own_data(tensor: torch.Tensor) -> bool:
    """The wrappers of `torch.func` and of functionalization have the type of a plain tensor."""
    is_wrapped = _private._functorch.is_functorch_wrapped_tensor(tensor)
    return not (is_wrapped or torch._is_functional_tensor(tensor) or tensor._is_zerotensor())


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def after_loading_state(callback: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Show it each parameter, and each tensor that an optimizer loads for it, after the cast."""
    original = getattr(torch.optim.Optimizer, _CAST_STATE)

    def cast_state(param: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        callback(param, value := original(param, *args, **kwargs))
        return value

    setattr(torch.optim.Optimizer, _CAST_STATE, staticmethod(cast_state))


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    base = getattr(tensor, "_base", None)
    return tensor if base is None else base


def mark_clean(tensor: torch.Tensor) -> None:
    """Raise the storage's copy-on-write flag, which PyTorch lowers before any write.

    The version counter would miss `p.data += x`. The clone is dropped at once, so lowering the
    flag copies nothing and the address stays.
    """
    torch._lazy_clone(tensor)


def address_for_reading(tensor: torch.Tensor) -> int:
    """`data_ptr` would lower the copy-on-write flag, and a weight would lose its packed copy."""
    if not hasattr(_private, "_data_address"):
        return tensor.data_ptr()
    return int(_private._data_address(tensor) + tensor.storage_offset() * tensor.itemsize)


def wrapper_like(kind: Any, layout: torch.Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass that has no memory of its own."""
    make: Any = torch.Tensor._make_wrapper_subclass
    strides, offset = layout.stride(), layout.storage_offset()
    return make(kind, layout.shape, strides, offset, dtype=layout.dtype, device=device)


def map_tensors(kind: Any, change: Callable[[Any], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(kind, change, tree)


def find_tensors(kind: Any, tree: Any) -> list[Any]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, kind)]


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


class AddressAllocator:
    """This makes storages at given addresses through PyTorch's own CUDA allocator.

    Only such storages can carry the copy-on-write flag. The allocator believes that it got a whole
    segment, larger than was asked for, so each storage has a pool to itself and nothing else is
    ever put there. It also remembers addresses, so it must not be given one twice.
    """

    def __init__(self) -> None:
        self._allocator = _private._cuda_customAllocator(*native.allocator_functions())
        # PyTorch keeps a bare pointer to it until some later `empty_cache`.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._allocator))

    def bytes_at(self, address: int, nbytes: int, device: torch.device) -> torch.Tensor:
        with torch.cuda.device(device):
            pool = torch.cuda.MemPool(self._allocator)
            with torch.cuda.use_mem_pool(pool):
                native.core().ovs_allocator_set_next(address)
                tensor = torch.empty(nbytes, dtype=torch.uint8, device=device)
        if tensor.data_ptr() != address:
            raise RuntimeError("the memory pool did not use our allocator")
        return tensor
