"""This module defines the tensor subclass that stands for a weight in the disk tier."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from overspill._base.errors import UnsupportedError, warn
from overspill.torch import compat
from overspill.torch.backends import require_ram
from overspill.torch.compat.loading import GROUPED_GEMM, NEGATED_VIEW, PARAMETER_FLAG, PRIVATE_GEMMS
from overspill.torch.disk_tier.store import DiskTierWeight
from overspill.torch.storage import layout_of, view_on

_aten: Any = torch.ops.aten
_LOOKUPS = (_aten.embedding.default, _aten.index.Tensor, _aten.index_select.default)
_GEMMS = ("mm", "bmm", "addmm", "baddbmm", "linear", "matmul", *PRIVATE_GEMMS)
_MAY_USE_SCRATCH = {*_GEMMS, "convolution", "conv1d", "conv2d", "conv3d", "embedding"}
"""These operators keep nothing of an operand once they return."""
_written_arguments = functools.cache(compat.written_arguments)


class DiskTierTensor(torch.Tensor):
    """A view of this tensor reads nothing, any other operator gets its bytes, and a write fails."""

    is_outside_memory = True
    contents: DiskTierWeight

    @staticmethod
    def __new__(cls, contents: DiskTierWeight, layout: torch.Tensor) -> DiskTierTensor:
        tensor: DiskTierTensor = compat.wrapper_like(cls, layout, contents.tier.backend.device)
        tensor.contents = contents
        return tensor

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for position, name in _written_arguments(op):
            written = args[position] if position < len(args) else kwargs.get(name)
            for tensor in compat.find_tensors(DiskTierTensor, written):
                tensor._refuse("cannot be written to, though earlier writes to others stand")
        if op.is_view and isinstance(args[0], DiskTierTensor) and _name(op) != NEGATED_VIEW:
            if compat.is_composite(op):  # it may be a copy, as `reshape` and `to` can be
                return compat.decompose(op, *args, **kwargs)
            return args[0]._view(op, args[1:], kwargs)
        first, *others = compat.find_tensors(DiskTierTensor, (args, kwargs))
        with first.contents.tier.locked():
            return _compute(op, args, kwargs, first, is_alone=not others)

    def read(self) -> torch.Tensor:
        """Return a plain copy on the same device."""
        with self.contents.tier.locked():
            return self.contents.read(self, in_scratch=False)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """Turn this tensor into an ordinary one."""
        is_alike = (value.shape, value.dtype, value.device) == (self.shape, self.dtype, self.device)
        if isinstance(value, DiskTierTensor):
            if value.contents is self.contents and is_alike and layout_of(value) == layout_of(self):
                return
            value = value.read()
        with torch.inference_mode(False):
            plain = value.detach().requires_grad_(self.requires_grad)
            if isinstance(self, nn.Parameter):
                plain = nn.Parameter(plain, self.requires_grad)
        plain.grad = self.grad if is_alike else None
        vars(plain).update(_attributes(self))
        name = self.contents.name
        try:
            torch.utils.swap_tensors(self, plain)
        except RuntimeError:
            self._refuse("cannot be replaced while a view or an autograd graph refers to it")
        warn(
            f"The weight {name!r} was replaced by a new tensor, which is outside the budget. To "
            "change a whole model's type, load it with dtype=."
        )

    def data_ptr(self, **_: Any) -> NoReturn:
        self._refuse("has no address")

    storage = __dlpack__ = data_ptr

    def __format__(self, spec: str) -> str:
        return repr(self) if self.dim() else format(self.read(), spec)

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def __deepcopy__(self, memo: dict[int, Any]) -> DiskTierTensor:
        """Share the bytes, since they never change."""
        twin = DiskTierTensor(self.contents, self)
        vars(twin).update(vars(self))
        return twin.requires_grad_(self.requires_grad)  # type: ignore[return-value]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Save it as a plain tensor on the CPU, since the GPU may not hold them all."""
        require_ram(self.nbytes, f"Saving {self.contents.name!r}", "save fewer weights at a time")
        plain = self.read().cpu()
        if isinstance(self, nn.Parameter):
            plain = nn.Parameter(plain, self.requires_grad)
        return plain.__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype}, {self._where()})"

    def _where(self) -> str:
        return "packed" if self.contents.source.packed_as else "on disk"

    def _view(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with torch.inference_mode(self.is_inference()):
            count = self.contents.nbytes // self.itemsize
            flat = torch.empty(count, dtype=self.dtype, device="meta")
            layout = flat.as_strided(self.shape, self.stride(), self.storage_offset())
            views = op(layout, *args, **kwargs)
            return compat.map_tensors(
                torch.Tensor, lambda v: DiskTierTensor(self.contents, v), views
            )

    def _refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(
            f"The weight {self.contents.name!r} {what}. The model outgrew both the budget and the "
            f"host limit, so it is kept {self._where()} with no copy in plain memory. Name it in "
            "keep=, load the model with higher limits, work on weight.clone(), or bring all into "
            "RAM with overspill.release(model)."
        )


def disk_tier_weights(model: nn.Module) -> list[DiskTierTensor]:
    return [weight for weight in model.parameters() if isinstance(weight, DiskTierTensor)]


def replace_parameters(model: nn.Module, by_identity: Mapping[int, torch.Tensor]) -> None:
    """Replace parameters by new ones with the given data, tied as the old ones were."""
    made: dict[int, nn.Parameter] = {}
    for name, old in list(model.named_parameters(remove_duplicate=False)):
        if id(old) in by_identity:
            if id(old) not in made:
                made[id(old)] = nn.Parameter(by_identity[id(old)], old.requires_grad)
                vars(made[id(old)]).update(_attributes(old))
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, made[id(old)])


def _attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Return the attributes that libraries have set on the tensor."""
    return {k: v for k, v in vars(tensor).items() if k not in ("contents", PARAMETER_FLAG)}


def _compute(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], first: DiskTierTensor, *, is_alone: bool
) -> Any:
    """Run an operator. If it has one disk-tier operand alone, that may be read in part."""
    if is_alone and op in _LOOKUPS and args[0] is first and (picked := _pick_rows(op, args)):
        return op(*picked, **kwargs)
    if is_alone and _name(op) == GROUPED_GEMM and args[1] is first:
        is_routed = len(args) > 2 and args[2] is not None and (args[0].dim(), first.dim()) == (2, 3)
        if is_routed and (stack := first.contents.read_experts(first, args[2])) is not None:
            return op(args[0], stack, *args[2:], **kwargs)
    in_scratch = is_alone and _name(op) in _MAY_USE_SCRATCH

    def plain(view: DiskTierTensor) -> torch.Tensor:
        with view.contents.tier.locked():
            tensor = view.contents.read(view, in_scratch=in_scratch)
        if view.requires_grad and compat.is_composite(op):  # matmul chooses a kernel by it
            with torch.inference_mode(False):
                return view_on(tensor.untyped_storage(), tensor).requires_grad_()
        return tensor

    args, kwargs = compat.map_tensors(DiskTierTensor, plain, (args, kwargs))
    return op(*args, **kwargs)


def _pick_rows(op: Any, args: Sequence[Any]) -> Sequence[Any] | None:
    """Return a lookup's arguments for a table of only the rows that it reads, if possible."""
    table, indices, *rest = args
    if op is _aten.index_select.default:
        indices = rest[0] if indices == 0 else None
    elif op is _aten.index.Tensor:
        indices = indices[0] if len(indices) == 1 else None
    if indices is None or indices.dtype not in (torch.int32, torch.int64):
        return None
    if (found := table.contents.read_rows(table, indices)) is None:
        return None
    if op is _aten.index_select.default:
        return found[0], 0, found[1]
    return found if op is _aten.embedding.default else (found[0], [found[1]])


def _name(op: Any) -> str:
    return str(op.overloadpacket.__name__)
