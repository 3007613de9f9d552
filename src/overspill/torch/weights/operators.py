"""Standing in for the kernels of products and convolutions, while something spills.

The stand-in sits below autograd, autocast and `torch.compile`, finds a weight by its storage, and
calls the original kernel. So the model's code, its parameters and its gradients are untouched.
"""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

from overspill.memory import tracing
from overspill.torch import compat
from overspill.torch.weights import autocast, uses
from overspill.torch.weights.experts import Bank
from overspill.torch.weights.registry import ADOPTED, WEIGHTS, Watched


class _Operand(NamedTuple):
    """An argument that may be a weight, and the one that it is multiplied with."""

    position: int
    partner: int
    partner_dim: int
    """The partner's dimension that the product sums over."""


_PRODUCT = (_Operand(1, 0, -1), _Operand(0, 1, -2))
_SUM_OF_PRODUCT = (_Operand(2, 1, -1), _Operand(1, 2, -2))
_PRODUCTS = {
    "mm": _PRODUCT,
    "mm.out": _PRODUCT,
    "bmm": _PRODUCT,
    "bmm.out": _PRODUCT,
    "addmm": _SUM_OF_PRODUCT,
    "addmm.out": _SUM_OF_PRODUCT,
    "_addmm_activation": _SUM_OF_PRODUCT,
    "baddbmm": _SUM_OF_PRODUCT,
    "baddbmm.out": _SUM_OF_PRODUCT,
    "convolution": (_Operand(1, 0, 1),),
    "convolution_backward": (_Operand(2, 1, 1),),
}
_LINEAR = {"mm": _PRODUCT[0], "addmm": _SUM_OF_PRODUCT[0]}
"""What a linear layer comes to."""

_lock = threading.RLock()
_watchers: Counter[tuple[str, bool]] = Counter()
_installed: dict[tuple[str, bool], torch.library.Library] = {}
# The garbage collector can remove a stand-in while it runs. These references keep it alive.
_kept_alive: dict[tuple[str, str], object] = {}

meet_stranger: Callable[[torch.Tensor], None] | None = None
"""Is shown each operand that is no known weight, and may make it one."""


def watch(device_type: str, *, experts: bool = False) -> None:
    """Operators that choose experts are watched apart, since all indexing passes through one."""
    with _lock:
        _watchers[device_type, experts] += 1
        if (device_type, experts) not in _installed:
            _installed[device_type, experts] = install(_kernels(experts), device_type.upper())


def _kernels(experts: bool) -> dict[str, Callable[..., Any]]:
    if experts:
        return {"index.Tensor": _pick_experts, "_grouped_mm": _multiply_groups}
    products = {name: partial(_multiply, where) for name, where in _PRODUCTS.items()}
    return {"embedding": _look_up, **products}


def unwatch(device_type: str, *, experts: bool = False) -> None:
    with _lock:
        _watchers[device_type, experts] -= 1
        if not _watchers[device_type, experts]:
            _installed.pop((device_type, experts), None)  # a library's kernels go when it does


def install(kernels: dict[str, Callable[..., Any]], dispatch_key: str) -> torch.library.Library:
    """Each kernel is given the original and its arguments. They last as long as the library."""

    def wrap(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        stand_in = _stand_in(kernels[name], original, _LINEAR.get(name))
        return _traced(name, stand_in) if tracing.is_on() else stand_in

    return override(list(kernels), wrap, dispatch_key)


def override(
    names: Iterable[str],
    wrap: Callable[[str, Callable[..., Any]], Callable[..., Any]],
    dispatch_key: str,
) -> torch.library.Library:
    """Replace each ATen kernel by `wrap(name, original)`, for as long as the library lives."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in names:
            original = torch.library.get_kernel(f"aten::{name}", dispatch_key).call_boxed
            kernel = compat.untraced(wrap(name, original))
            library.impl(name, kernel, dispatch_key, with_keyset=True)
            _kept_alive[name, dispatch_key] = torch.library.get_kernel(
                f"aten::{name}", dispatch_key
            )
    return library


def check_overrides() -> None:
    """Raise unless a kernel can be overridden, and the override can call the original."""
    library = install({"frac": lambda run, args: run(*args) + 1}, "CPU")
    result = torch.full((), 2.5, dtype=torch.float32, device="cpu").frac().item()
    del library
    if result != 1.5:
        raise RuntimeError("kernels cannot be overridden")


def _stand_in(
    kernel: Callable[..., Any], original: Callable[..., Any], linear: _Operand | None
) -> Callable[..., Any]:
    def stand_in(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if linear is not None:
            tensor, other = args[linear.position], args[linear.partner]
            key = id(tensor.untyped_storage())
            weight = WEIGHTS.get(key) or ADOPTED.get(key)
            rows = other.shape[0] if other.dim() == 2 else 0
            if weight and rows and tensor.numel():
                autocast.limit_cache(tensor, other)
                if weight.pager.lets_pass(weight, tensor, rows):
                    return original(keys, *args, **kwargs)
                if weight.pager.spills:
                    run = partial(_with, partial(original, keys, **kwargs), args, linear.position)
                    return weight.pager.multiply_quickly(weight, tensor, rows, run)
        return kernel(partial(original, keys, **kwargs), args)

    return compat.untraced(stand_in)


def _traced(name: str, stand_in: Callable[..., Any]) -> Callable[..., Any]:
    if name in _PRODUCTS:
        positions = [operand.position for operand in _PRODUCTS[name]]
        return uses.recorded(stand_in, positions, uses.product)
    if name in uses.SELECTIONS:
        return uses.recorded(stand_in, *uses.SELECTIONS[name])
    return stand_in


def _weight_in(tensor: torch.Tensor) -> Watched | None:
    key = id(tensor.untyped_storage())
    if key in WEIGHTS or meet_stranger is None:
        return WEIGHTS.get(key)
    if key not in ADOPTED:
        meet_stranger(tensor)
    return ADOPTED.get(key)


def _multiply(
    operands: tuple[_Operand, ...], run: Callable[..., Any], args: tuple[Any, ...]
) -> Any:
    autocast.limit_cache(args[operands[0].position], args[operands[0].partner])
    for position, partner, partner_dim in operands:
        tensor, other = args[position], args[partner]
        weight = _weight_in(tensor)
        if weight is None or not weight.pager.spills:
            continue
        if other.dim() < 2 or not (tensor.numel() and other.numel()):
            break
        rows = other.numel() // other.shape[partner_dim]
        return weight.pager.multiply(weight, tensor, rows, partial(_with, run, args, position))
    return run(*args)


def _with(run: Callable[..., Any], args: tuple[Any, ...], position: int, operand: Any) -> Any:
    return run(*args[:position], operand, *args[position + 1 :])


def _look_up(run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    table, indices = args[:2]
    weight = _weight_in(table)
    if weight is not None and table.dim() == 2:
        weight.pager.look_up(weight, indices.numel() * table.shape[1] * table.itemsize)
    return run(*args)


def _bank_in(tensor: torch.Tensor) -> tuple[Watched, Bank] | None:
    weight = WEIGHTS.get(id(tensor.untyped_storage())) if tensor.dim() == 3 else None
    bank = weight and weight.pager.banks.get(weight.block)
    return (weight, bank) if weight and bank and len(tensor) == bank.count else None


def _pick_experts(run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    result = run(*args)  # first, so that a wrong index gives PyTorch's own error
    tensor, (indices, *others) = args
    if (found := _bank_in(tensor)) and not others and indices.dtype in (torch.int32, torch.int64):
        weight, bank = found
        weight.pager.route(weight, partial(bank.note_indices, indices))
    return result


def _multiply_groups(run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    result = run(*args)
    rows, tensor, ends, *_ = (*args, None)
    if (found := _bank_in(tensor)) and ends is not None and rows.dim() == 2:
        weight, bank = found
        weight.pager.route(weight, partial(bank.note_groups, ends, len(rows)))
    return result
