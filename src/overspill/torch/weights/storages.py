"""This module finds the storages of a model's weights, and points their tensors elsewhere."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn

from overspill._base.sizes import MIB
from overspill.policy.weights.cost import WeightAccess
from overspill.policy.weights.layout import SMALL_WEIGHT
from overspill.torch import compat
from overspill.torch.compat.loading import rewrap, wrapped_tensors
from overspill.torch.storage import bytes_of, fills_storage, is_strided, storage_key, view_on

_CPU_ALIGNMENT = 64
_MOST_SCALES = 16 * MIB
_LEAST_EXPERT = MIB // 2  # smaller ones share a page with too many others


@dataclass(slots=True, eq=False)
class WeightStorage:
    """This is one storage, with the model's tensors that lie in it."""

    owner: nn.Module
    compacted: bool = False
    """If this is true, only its one tensor moves, laid out as `Tensor.to` would lay it out."""
    names: list[str] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)
    access: WeightAccess = WeightAccess.LOOKUP
    """This is a guess from shapes, which the first forward passes correct."""

    @classmethod
    def for_tensor(cls, owner: nn.Module, tensor: torch.Tensor, device: torch.device) -> Self:
        return cls(owner, compacted=tensor.device != device and not fills_storage(tensor))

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
        """Return the number of experts if it looks like stacked expert weights, and else 0."""
        tensor = self.tensors[0]
        is_stack = tensor.dim() == 3 and tensor.is_contiguous() and tensor.nbytes == self.nbytes
        return len(tensor) if is_stack and tensor.nbytes >= len(tensor) * _LEAST_EXPERT else 0

    @property
    def is_scales(self) -> bool:
        """Return whether it looks like the scales of a quantized matrix."""
        return self.tensors[0].dim() == 1 and self.nbytes <= _MOST_SCALES

    def add(self, name: str, module: nn.Module, tensor: torch.Tensor) -> None:
        self.names.append(name)
        self.add_view(tensor)
        if not isinstance(module, nn.Embedding):
            is_matrix = tensor.dim() > 1 and tensor.is_floating_point()
            is_operand = is_matrix or tensor.nbytes >= SMALL_WEIGHT  # it may be quantized
            self.access = WeightAccess.GEMM if is_operand else WeightAccess.UNKNOWN

    def add_view(self, tensor: torch.Tensor) -> None:
        if not any(tensor is known for known in self.tensors):
            self.tensors.append(tensor)

    def misalignment_on(self, device: torch.device) -> int:
        """Return how far past an aligned address it must start there, or may have to if it is meta.

        The bits of a GEMM on the CPU depend on that, and a mapped checkpoint is not aligned.
        """
        if device.type != "cpu" or self.device.type == "cuda":
            return 0
        is_meta = self.device.type == "meta"
        return _CPU_ALIGNMENT if is_meta else self.storage.data_ptr() % _CPU_ALIGNMENT

    def allocate_on(self, device: torch.device) -> torch.UntypedStorage:
        """Return ordinary memory for a copy of it."""
        start = self.misalignment_on(device)
        memory = torch.UntypedStorage(self.nbytes + (_CPU_ALIGNMENT if start else 0), device=device)
        return memory[start : start + self.nbytes] if start else memory

    def copy_to(self, destination: torch.UntypedStorage, piece: int) -> Iterator[int]:
        """Copy it in pieces, and yield the size of each."""
        if self.compacted:
            tensor = self.tensors[0].detach()
            view_on(destination, _compact_layout(tensor)).copy_(tensor)
            yield tensor.nbytes
            return
        targets, sources = (bytes_of(each).split(piece) for each in (destination, self.storage))
        for target, source in zip(targets, sources, strict=True):
            yield target.copy_(source).nbytes

    def point_at(self, storage: torch.UntypedStorage) -> None:
        for tensor in self.tensors:
            with torch.inference_mode(tensor.is_inference()):
                layout = _compact_layout(tensor) if self.compacted else tensor
                tensor.data = view_on(storage, layout)
                _forget_base(tensor)


def find_storages(model: nn.Module, device: torch.device) -> list[WeightStorage]:
    """Return the storages that can be paged on `device`, in the order of their definition."""
    storages: dict[object, WeightStorage] = {}
    for name, module, tensor in named_leaves(model):
        stays_on_cpu = device.type == "cpu" and tensor.is_cpu
        if not is_pageable(tensor) or (stays_on_cpu and tensor.is_shared()):  # with other processes
            continue
        new = WeightStorage.for_tensor(module, tensor, device)
        key = ("tensor", id(tensor)) if new.compacted else storage_key(tensor)
        storages.setdefault(key, new).add(name, module, tensor)
    # A view kept as a plain attribute must go on seeing writes to its weight.
    for _, tensor in _attributes(model):
        here = isinstance(tensor, torch.Tensor) and tensor.device == device
        if here and is_pageable(tensor) and storage_key(tensor) in storages:
            storages[storage_key(tensor)].add_view(tensor)
    return list(storages.values())


def named_leaves(model: nn.Module) -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    """Yield parameters and buffers, with quantized ones split into the tensors that hold data."""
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


def is_pageable(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is a plain strided view of bytes."""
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
                moved = rewrap(tensor)
                if isinstance(tensor, nn.Parameter):
                    moved = nn.Parameter(moved, tensor.requires_grad)
                torch.utils.swap_tensors(tensor, moved)
            if tensor.is_leaf and tensor.grad is not None and tensor.grad.device != device:
                tensor.grad.data = tensor.grad.data.to(device)


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        for named in (module.named_parameters, module.named_buffers):
            for name, tensor in named(prefix, recurse=False, remove_duplicate=False):
                yield name, module, tensor


def _attributes(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for prefix, module in model.named_modules():
        yield from ((f"{prefix}.{name}".lstrip("."), value) for name, value in vars(module).items())


def _forget_base(tensor: torch.Tensor) -> None:
    """Part a view from its base, which would keep the old memory alive."""
    is_view = compat.base_of(tensor) is not tensor
    if is_view and type(tensor) is torch.Tensor and not tensor.requires_grad:
        alone = tensor.data
        vars(alone).update(vars(tensor))
        with contextlib.suppress(RuntimeError):  # something else refers to it: only memory is lost
            torch.utils.swap_tensors(tensor, alone)


def _leaves(value: Any, visited: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    """Look inside torchao's wrappers, and the state objects of bitsandbytes' parameters."""
    if id(value) in visited:
        return
    visited.add(id(value))
    if (parts := wrapped_tensors(value)) is None:
        parts = {} if type(value) in (torch.Tensor, nn.Parameter) else vars(value)
        if isinstance(value, torch.Tensor):
            yield "", value
    for name, part in parts.items():
        if isinstance(part, torch.Tensor) or _is_state(part):
            yield from ((f".{name}{suffix}", leaf) for suffix, leaf in _leaves(part, visited))


def _is_state(value: object) -> bool:
    attributes = {} if callable(value) else getattr(value, "__dict__", {})
    return any(isinstance(attribute, torch.Tensor) for attribute in attributes.values())


def _compact_layout(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor.data, device="meta")
