"""Finding the storages that hold a model's weights, and pointing their tensors elsewhere."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from overspill._base.errors import ArgumentError
from overspill._base.sizes import MIB
from overspill.policy.weights.cost import Access
from overspill.torch import compat
from overspill.torch.storage import (
    bytes_of,
    fills_storage,
    is_in_shared_memory,
    is_strided,
    storage_key,
    view_on,
)

CPU_ALIGNMENT = 64
_LEAST_EXPERT = MIB // 2  # smaller ones share a page with too many others


@dataclass(slots=True, eq=False)
class WeightStorage:
    """One storage, and the model's tensors that lie in it."""

    owner: nn.Module
    compacted: bool = False
    """It takes only its one tensor along, laid out as `Tensor.to` would lay it out."""
    names: list[str] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)
    access: Access = Access.LOOKUP
    """A first guess, which the first calls correct."""

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def storage(self) -> torch.UntypedStorage:
        return self.tensors[0].untyped_storage()

    @property
    def nbytes(self) -> int:
        return self.tensors[0].nbytes if self.compacted else self.storage.nbytes()

    @property
    def expert_count(self) -> int:
        """If it looks like all of a layer's experts in one tensor. Else 0."""
        tensor = self.tensors[0]
        is_bank = tensor.dim() == 3 and tensor.is_contiguous() and tensor.nbytes == self.nbytes
        return len(tensor) if is_bank and tensor.nbytes >= len(tensor) * _LEAST_EXPERT else 0

    def add(self, name: str, module: nn.Module, tensor: torch.Tensor) -> None:
        self.names.append(name)
        self.add_view(tensor)
        if not isinstance(module, nn.Embedding):
            is_matrix = tensor.dim() > 1 and tensor.is_floating_point()
            self.access = Access.GEMM if is_matrix else Access.UNKNOWN

    def add_view(self, tensor: torch.Tensor) -> None:
        if not any(tensor is known for known in self.tensors):
            self.tensors.append(tensor)

    def skew_on(self, device: torch.device) -> int:
        """How far past an aligned address the storage must start, to give the same bits.

        A product on the CPU depends on it, and a memory-mapped checkpoint is not aligned.
        """
        on_cpu = self.device.type == device.type == "cpu"
        return self.storage.data_ptr() % CPU_ALIGNMENT if on_cpu else 0

    def copy_to(self, destination: torch.Tensor, piece: int) -> Iterator[int]:
        """Copy into a tensor of bytes, pausing after each piece with the piece's size."""
        if self.compacted:
            tensor = self.tensors[0].detach()
            view_on(destination.untyped_storage(), _compact_layout(tensor)).copy_(tensor)
            yield tensor.nbytes
            return
        pieces = zip(destination.split(piece), bytes_of(self.storage).split(piece), strict=True)
        for target, origin in pieces:
            target.copy_(origin)
            yield target.nbytes

    def point_at(self, storage: torch.UntypedStorage) -> None:
        for tensor in self.tensors:
            with torch.inference_mode(tensor.is_inference()):
                layout = _compact_layout(tensor) if self.compacted else tensor
                tensor.data = view_on(storage, layout)
                _forget_base(tensor)


def find_storages(model: nn.Module, device: torch.device) -> list[WeightStorage]:
    """The model's pageable storages on their way to `device`, in the order of definition."""
    sources: dict[object, WeightStorage] = {}
    for name, module, tensor in named_leaves(model):
        if not is_pageable(tensor) or (device.type == "cpu" and is_in_shared_memory(tensor)):
            continue
        compacted = needs_compacting(tensor, device)
        key = ("tensor", id(tensor)) if compacted else storage_key(tensor)
        sources.setdefault(key, WeightStorage(module, compacted)).add(name, module, tensor)
    # A view kept as a plain attribute must go on seeing writes to its weight.
    for _, tensor in _attributes(model):
        here = isinstance(tensor, torch.Tensor) and tensor.device == device
        if here and is_pageable(tensor) and storage_key(tensor) in sources:
            sources[storage_key(tensor)].add_view(tensor)
    return list(sources.values())


def named_leaves(model: nn.Module) -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    """Parameters and buffers, with quantized ones taken apart into the tensors that hold data."""
    for name, module, tensor in _named_tensors(model):
        for suffix, leaf in _leaves(tensor, set()):
            yield name + suffix, module, leaf


def unpaged_sizes(model: nn.Module, is_paged: Callable[[torch.Tensor], bool]) -> dict[str, int]:
    """Return the size of each tensor that the model holds in ordinary memory, by its first name.

    An opaque object has the size 0.
    """
    held = [*((name, leaf) for name, _, leaf in named_leaves(model)), *_attributes(model)]
    return {
        name: value.numel() * value.element_size() if isinstance(value, torch.Tensor) else 0
        for name, value in {id(value): (name, value) for name, value in reversed(held)}.values()
        if isinstance(value, torch.ScriptObject)
        or (
            isinstance(value, torch.Tensor)
            and not nn.parameter.is_lazy(value)
            and value.numel()
            and not (value.is_meta or hasattr(value, "is_outside_memory"))
            and not (is_pageable(value) and is_paged(value))
        )
    }


def require_data(model: nn.Module) -> None:
    for name, _, tensor in _named_tensors(model):
        if nn.parameter.is_lazy(tensor):
            raise ArgumentError(
                f"The weight {name!r} is lazy and has no shape yet. Call the model once first."
            )
        if tensor.device.type not in ("cpu", "cuda"):
            raise ArgumentError(
                f"The weight {name!r} is on the {tensor.device.type} device. Give a model whose "
                "weights are all on the CPU or a GPU (loaded without a device_map), or use "
                "overspill.load."
            )


def is_pageable(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a plain strided view of bytes."""
    handles_itself = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return is_strided(tensor) and not handles_itself and tensor.numel() > 0


def move_the_rest(model: nn.Module, device: torch.device) -> None:
    """Finish what `model.to(device)` would do, once the pageable storages are there."""
    for _, _, tensor in _named_tensors(model):
        with torch.inference_mode(tensor.is_inference()):
            for _, leaf in _leaves(tensor, set()):
                if leaf.device != device:
                    leaf.data = leaf.data.to(device)
            if tensor.device != device:
                moved = _rewrapped(tensor)
                if isinstance(tensor, nn.Parameter):
                    moved = nn.Parameter(moved, tensor.requires_grad)
                torch.utils.swap_tensors(tensor, moved)
            if tensor.is_leaf and tensor.grad is not None and tensor.grad.device != device:
                tensor.grad.data = tensor.grad.data.to(device)


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        yield from (
            (name, module, tensor)
            for named in (module.named_parameters, module.named_buffers)
            for name, tensor in named(prefix, recurse=False, remove_duplicate=False)
        )


def _attributes(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for prefix, module in model.named_modules():
        yield from ((f"{prefix}.{name}".lstrip("."), value) for name, value in vars(module).items())


def _forget_base(tensor: torch.Tensor) -> None:
    """A view keeps its base alive, and the old memory with it, even once its data is replaced."""
    is_view = compat.base_of(tensor) is not tensor
    if is_view and type(tensor) is torch.Tensor and not tensor.requires_grad:
        alone = tensor.data
        vars(alone).update(vars(tensor))
        with contextlib.suppress(RuntimeError):  # something else refers to it: only memory is lost
            torch.utils.swap_tensors(tensor, alone)


def _is_wrapper(value: object) -> bool:
    return hasattr(value, "__tensor_flatten__")


def _leaves(value: Any, visited: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    """torchao wraps its tensors. bitsandbytes hangs a state object on a subclass of Parameter."""
    if id(value) in visited:
        return
    visited.add(id(value))
    if _is_wrapper(value):
        parts = {name: getattr(value, name) for name in value.__tensor_flatten__()[0]}
    elif type(value) in (torch.Tensor, nn.Parameter):
        parts = {}
    else:
        parts = getattr(value, "__dict__", {})
    if isinstance(value, torch.Tensor) and not _is_wrapper(value):
        yield "", value
    for name, part in parts.items():
        if isinstance(part, torch.Tensor) or _is_state(part):
            yield from ((f".{name}{suffix}", leaf) for suffix, leaf in _leaves(part, visited))


def _is_state(value: object) -> bool:
    attributes = {} if callable(value) else getattr(value, "__dict__", {})
    return any(isinstance(attribute, torch.Tensor) for attribute in attributes.values())


def _rewrapped(wrapper: Any) -> Any:
    """A wrapper takes its device from its contents, but only when it is made."""
    if not _is_wrapper(wrapper):
        return wrapper
    names, context = wrapper.__tensor_flatten__()
    parts = {name: _rewrapped(getattr(wrapper, name)) for name in names}
    return type(wrapper).__tensor_unflatten__(parts, context, wrapper.shape, wrapper.stride())


def needs_compacting(tensor: torch.Tensor, device: torch.device) -> bool:
    return tensor.device != device and not fills_storage(tensor)


def _compact_layout(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor.data, device="meta")
