"""The tensor that stands for a weight with no raw home."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from overspill._base.errors import UnsupportedError, warn
from overspill.torch import compat
from overspill.torch.backends import require_ram
from overspill.torch.disk_tier import reads
from overspill.torch.disk_tier.store import Contents
from overspill.torch.storage import view_on

_aten: Any = torch.ops.aten
_BY_ROWS = (_aten.embedding.default, _aten.index.Tensor, _aten.index_select.default)
# They keep nothing of an operand once they return, so the scratch can be lent to them.
_PRODUCTS = {
    *("mm", "bmm", "addmm", "baddbmm", "_addmm_activation", "_grouped_mm", "linear", "matmul"),
    *("convolution", "conv1d", "conv2d", "conv3d", "embedding"),
}


class Shelved(torch.Tensor):
    """A view of one is another. Any other operator is given the bytes, and a write is refused."""

    is_outside_memory = True
    contents: Contents

    @staticmethod
    def __new__(cls, contents: Contents, layout: torch.Tensor) -> Shelved:
        tensor: Shelved = compat.wrapper_like(cls, layout, contents.shelf.backend.device)
        tensor.contents = contents
        return tensor

    def __init__(self, contents: Contents, layout: torch.Tensor) -> None:
        pass

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for position, name in _written(op):
            for tensor in _shelved_in(args[position] if position < len(args) else kwargs.get(name)):
                tensor._refuse("cannot be written to, though earlier writes to others stand")
        if op.is_view and isinstance(args[0], Shelved) and op is not _aten._neg_view.default:
            if compat.is_composite(op):  # it may be a copy, as `reshape` and `to` can be
                return compat.decompose(op, *args, **kwargs)
            return args[0]._view(op, args[1:], kwargs)
        first, *others = _shelved_in((args, kwargs))
        with first.contents.shelf.turn():
            return _compute(op, args, kwargs, first, is_alone=not others)

    def read(self) -> torch.Tensor:
        """A plain copy, on the same device."""
        with self.contents.shelf.turn():
            return reads.whole(self.contents, self, lent=False)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """The tensor becomes an ordinary one."""
        if isinstance(value, Shelved):
            if value.contents is self.contents and _layout(value) == _layout(self):
                return
            value = value.read()
        with torch.inference_mode(False):
            plain = value.detach().requires_grad_(self.requires_grad)
            if isinstance(self, nn.Parameter):
                plain = nn.Parameter(plain, self.requires_grad)
        plain.grad = (
            self.grad if plain.shape == self.shape and _kind(plain) == _kind(self) else None
        )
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

    def data_ptr(self) -> NoReturn:
        self._refuse("has no address")

    def __dlpack__(self, **_: Any) -> NoReturn:
        self._refuse("has no address")

    def __format__(self, spec: str) -> str:
        return repr(self) if self.dim() else format(self.read(), spec)

    def storage(self) -> NoReturn:
        self._refuse("has no address")

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def __deepcopy__(self, memo: dict[int, Any]) -> Shelved:
        """Bytes that never change can be shared."""
        twin = Shelved(self.contents, self)
        vars(twin).update(vars(self))
        return twin.requires_grad_(self.requires_grad)  # type: ignore[return-value]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved as a plain tensor on the CPU, since the GPU may not hold them all."""
        require_ram(self.nbytes, f"Saving {self.contents.name!r}", "save fewer weights at a time")
        plain = self.read().cpu()
        if isinstance(self, nn.Parameter):
            plain = nn.Parameter(plain, self.requires_grad)
        return plain.__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        where = "on disk" if self.contents.packed is None else "packed"
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype}, {where})"

    def _view(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with torch.inference_mode(self.is_inference()):
            count = self.contents.region.size // self.itemsize
            layout = torch.empty(count, dtype=self.dtype, device="meta").as_strided(
                *_layout(self)[1:]
            )
            views = op(layout, *args, **kwargs)
            return compat.map_tensors(torch.Tensor, lambda v: Shelved(self.contents, v), views)

    def _refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(
            f"The weight {self.contents.name!r} {what}. The model outgrew both the budget and the "
            f"host limit, so it is kept {'on disk' if self.contents.packed is None else 'packed'} "
            "with no copy in plain memory. Name it in keep=, load the model with higher limits, "
            "work on weight.clone(), or bring all into RAM with overspill.release(model)."
        )


def shelved_in(model: nn.Module) -> list[Shelved]:
    return [weight for weight in model.parameters() if isinstance(weight, Shelved)]


def replace_parameters(model: nn.Module, by_identity: Mapping[int, torch.Tensor]) -> None:
    """With new ones that hold the given data, and are tied as the old ones were."""
    made: dict[int, nn.Parameter] = {}
    for name, old in list(model.named_parameters(remove_duplicate=False)):
        if id(old) in by_identity:
            if id(old) not in made:
                made[id(old)] = nn.Parameter(by_identity[id(old)], old.requires_grad)
                vars(made[id(old)]).update(_attributes(old))
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, made[id(old)])


def _attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Those that libraries have hung on it."""
    return {k: v for k, v in vars(tensor).items() if k not in ("contents", "_is_param")}


def _compute(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], first: Shelved, *, is_alone: bool
) -> Any:
    if is_alone and op in _BY_ROWS and args[0] is first and (picked := _pick_rows(op, args)):
        return op(*picked, **kwargs)
    if is_alone and op is _aten._grouped_mm.default and args[1] is first:
        is_routed = len(args) > 2 and args[2] is not None and (args[0].dim(), first.dim()) == (2, 3)
        if is_routed and (bank := reads.groups(first.contents, first, args[2])) is not None:
            return op(args[0], bank, *args[2:], **kwargs)
    lent = is_alone and op.overloadpacket.__name__ in _PRODUCTS

    def plain(view: Shelved) -> torch.Tensor:
        with view.contents.shelf.turn():
            tensor = reads.whole(view.contents, view, lent=lent)
        if view.requires_grad and compat.is_composite(op):  # matmul chooses a kernel by it
            with torch.inference_mode(False):
                return view_on(tensor.untyped_storage(), tensor).requires_grad_()
        return tensor

    args, kwargs = compat.map_tensors(Shelved, plain, (args, kwargs))
    return op(*args, **kwargs)


def _pick_rows(op: Any, args: Sequence[Any]) -> tuple[Any, ...] | None:
    """The same call's arguments, for a table of only the rows that it reads."""
    table, indices, *rest = args
    if op is _aten.index_select.default:
        indices = rest[0] if indices == 0 else None
    elif op is _aten.index.Tensor:
        indices = indices[0] if len(indices) == 1 else None
    if indices is None or indices.dtype not in (torch.int32, torch.int64):
        return None
    if (found := reads.rows(table.contents, table, indices)) is None:
        return None
    if op is _aten.index_select.default:
        return found[0], 0, found[1]
    return found if op is _aten.embedding.default else (found[0], [found[1]])


@functools.cache
def _written(op: Any) -> list[tuple[int, str]]:
    return compat.written_arguments(op)


def _shelved_in(tree: Any) -> list[Shelved]:
    found: list[Shelved] = []
    compat.map_tensors(Shelved, found.append, tree)
    return found


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _kind(tensor: torch.Tensor) -> tuple[torch.dtype, torch.device]:
    return tensor.dtype, tensor.device
