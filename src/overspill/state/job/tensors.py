"""This module makes items of PyTorch's tensors, and the tensors that items are restored into.

Those get their saved layouts. They are the job's own, or else may lie in temporary files, so that
`load_state_dict` runs unchanged without a second copy of a model in memory.
"""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from overspill._base.errors import ArgumentError, UnsupportedError, warn
from overspill.memory import spill
from overspill.memory.hashing import ALIGNMENT
from overspill.state.job.footprints import Footprint, overlapping_groups
from overspill.state.job.items import ByteRange, StateItem, covering_block
from overspill.state.job.schema import ItemSpec, expect
from overspill.torch import compat
from overspill.torch.compat import state_dicts
from overspill.torch.disk_tier.tensor import DiskTierTensor
from overspill.torch.storage import is_plain, layout_of, span, storage_key
from overspill.torch.weights.registry import WEIGHTS

_KERNEL_ALIGNMENT = 256  # An address modulo this may decide which kernel runs, and so its rounding.


class TensorItem(StateItem):
    value: torch.Tensor

    def __init__(self, tensor: torch.Tensor, name: str, axes: tuple[int, ...] = ()) -> None:
        is_on_disk, is_cuda = isinstance(tensor, DiskTierTensor), tensor.is_cuda
        if not (is_cuda or tensor.is_cpu) or not (is_on_disk or is_plain(tensor)):
            raise ArgumentError(
                f"Cannot save {name!r}, a {type(tensor).__name__} ({tensor.layout}) on "
                f"{tensor.device}: its bytes do not describe it. Make it a plain, dense tensor."
            )
        self.value, self.ordinal = tensor, tensor.get_device() if is_cuda else None
        view = tensor.detach().permute(axes) if axes else tensor
        elements = dtype_name(tensor.dtype), view.itemsize, tuple(view.shape)
        strides = None if axes else byte_strides(tensor)
        self.spec = ItemSpec(name, "torch", *elements, is_cuda, axes, strides=strides)
        self.can_be_copied = not is_on_disk
        self._address = 0 if is_on_disk else compat.address_for_reading(view)
        is_aligned = not (is_cuda and self._address % ALIGNMENT)
        self.needs_copy = is_on_disk or not (view.is_contiguous() and is_aligned)

    def _view(self) -> torch.Tensor:
        """Return the tensor in the saved order. A view that was kept would prevent its paging."""
        tensor = self.value.detach()
        return tensor.permute(self.spec.axes) if self.spec.axes else tensor

    def is_paged(self) -> bool:
        """Return whether a pager or another library owns its memory, which cannot be resized."""
        if isinstance(self.value, DiskTierTensor) or not self.value.untyped_storage().resizable():
            return True
        return storage_key(self.value) in WEIGHTS

    def opened(self, part: ByteRange | None, *, writes: bool) -> AbstractContextManager[int]:
        if self.needs_copy:
            return self._contiguous_copy(part, writes)
        if writes:  # This tells PyTorch and the pager of the write, without taking a pointer.
            with torch.inference_mode(self.value.is_inference()):
                first = self._view().view(-1)[:1]
                first.copy_(first.clone())
        return contextlib.nullcontext(compat.address_for_reading(self.value))

    @contextlib.contextmanager
    def _contiguous_copy(self, part: ByteRange | None, writes: bool) -> Iterator[int]:
        index, offset = covering_block(self.spec, part)
        view = self._view()[index] if index else self._view()
        if padding := offset % ALIGNMENT // view.itemsize:  # Each page must be aligned.
            memory = torch.empty(padding + view.numel(), dtype=view.dtype, device=view.device)
            copy = memory[padding:].view(view.shape).copy_(view)
        else:
            copy = view.clone(memory_format=torch.contiguous_format)
        yield compat.address_for_reading(copy) - offset
        if writes:
            with torch.inference_mode(view.is_inference()):
                view.copy_(copy)

    def identity(self) -> object:
        tensor = self.value
        start = self.footprint().address if isinstance(tensor, DiskTierTensor) else self._address
        return start or id(self), tensor.dtype, tensor.shape, tensor.stride()

    def footprint(self) -> Footprint:
        view, address = self._view(), self._address
        if isinstance(view, DiskTierTensor):  # It gets a range beyond all real addresses.
            address = (id(view.contents) << 64) + _byte_offset(view)
        return Footprint(address, view.itemsize, self.spec.shape, byte_strides(view))

    def record_attributes(self) -> None:
        """Add to the spec what is needed to make the tensor anew, where no model knows it."""
        self.spec.requires_grad = self.value.requires_grad
        self.spec.is_parameter = isinstance(self.value, torch.nn.Parameter)
        self.spec.offset = _byte_offset(self.value) % _KERNEL_ALIGNMENT


def byte_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    size = tensor.itemsize
    return tuple([step * size for step in tensor.stride()])


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: Any) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(str(name)), torch.dtype):
        raise UnsupportedError(f"This PyTorch has no dtype {name!r:.80}. Upgrade it.")
    return dtype


def new_tensor(spec: ItemSpec, device: torch.device | str) -> torch.Tensor:
    """Return an empty tensor for the item. It has the saved strides if those are dense."""
    dtype = dtype_named(spec.dtype)
    fits_gradient = dtype.is_floating_point or dtype.is_complex or not spec.requires_grad
    expect(dtype.itemsize == spec.itemsize and fits_gradient, f"the dtype of {spec.name!r:.80}")
    with torch.inference_mode(False):
        tensor = torch.empty(spec.unpermuted_shape, dtype=dtype, device=device)
        if spec.strides and not spec.axes and spec.footprint().is_dense():
            tensor.as_strided_(spec.shape, [step // spec.itemsize for step in spec.strides])
        if spec.is_parameter:
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        return tensor.requires_grad_(spec.requires_grad)


def record_shared_storage(items: Iterable[TensorItem]) -> None:
    """Note in the specs which tensors overlap in one storage, and where each lies there."""
    storages: dict[int, dict[str, TensorItem]] = {}
    for item in (item for item in items if item.spec.nbytes and item.can_be_copied):
        storages.setdefault(storage_key(item.value), {})[item.spec.name] = item
    for named in (each for each in storages.values() if len(each) > 1):
        for group in overlapping_groups((name, item.footprint()) for name, item in named.items()):
            offsets = {name: _byte_offset(named[name].value) for name, _ in group}
            origin = min(offsets.values()) // _KERNEL_ALIGNMENT * _KERNEL_ALIGNMENT
            for name, offset in offsets.items():
                named[name].spec.offset, named[name].spec.storage = offset - origin, group[0][0]


def restore_layouts(group: Sequence[tuple[TensorItem, ItemSpec]]) -> None:
    """Point the tensors of one saved storage at their places in it. Each stays the same object.

    A tensor whose memory something else uses stays where it is.
    """
    if not (movable := [(item.value, spec) for item, spec in group if _can_move(item)]):
        return
    start = min(spec.offset for _, spec in group)
    end = max(spec.footprint().end for _, spec in group)
    for item, spec in group:  # If one tensor spans all the others, its storage may serve.
        spans_all = item.can_be_copied and (spec.offset, span(item.value)) == (start, end - start)
        shift = _byte_offset(item.value) - spec.offset
        fits_all = spans_all and not any(shift % each.itemsize for _, each in group)
        if not fits_all or item.spec.strides != spec.strides:
            continue
        is_dense = spec.footprint().is_dense()  # Others may not be put into the gaps of a view.
        is_in_place = shift % _KERNEL_ALIGNMENT == 0 and (is_dense or len(group) == 1)
        if is_in_place if _can_move(item) else is_dense:
            storage = item.value.untyped_storage()
            movable = [each for each in movable if each[0] is not item.value]
            break
    else:
        storage, shift = torch.UntypedStorage(end, device=movable[0][0].device), 0
    for tensor, spec in (each for each in movable if each[0].device == storage.device):
        size = tensor.itemsize
        steps = [step // size for step in spec.strides or ()]
        once = tuple(slice(None) if step else slice(1) for step in steps)  # It may be expanded.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            view = tensor.new_empty(0)
            view.set_(storage, (spec.offset + shift) // size, tensor.shape, steps)
            view[once].copy_(tensor[once])
            tensor.data = view


def _can_move(item: TensorItem) -> bool:
    if item.is_paged() or item.value.grad_fn is not None:
        return False
    return compat.tensors_on(item.value.untyped_storage()) == 1


def _byte_offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def is_same_view(one: Any, other: Any) -> bool:
    """Return whether they are two tensors with exactly the same elements."""
    if not all(isinstance(each, DiskTierTensor) or is_plain(each) for each in (one, other)):
        return False
    first, second = ((_memory_key(each), each.dtype, layout_of(each)) for each in (one, other))
    return first == second


class InPlaceLoadMode(state_dicts.TorchDispatchMode):
    """This dispatch mode loads values that already lie in the tensors that they are loaded into.

    It skips the copy of a tensor to itself, which a weight on disk would refuse. If a hook writes
    to a tensor that has not had its turn, the value is first given memory of its own.
    """

    def __init__(self, filled: Iterable[torch.Tensor]) -> None:
        """Take the tensors that are filled in, each once for every name that will load it."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._waiting: dict[int, list[torch.Tensor]] = {}
        for tensor in filter(is_plain, filled):
            self._waiting.setdefault(storage_key(tensor), []).append(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_copy = kwargs or {}, op is torch.ops.aten.copy_.default
        if is_copy and is_same_view(args[0], args[1]):
            waiting = self._waiting.get(_memory_key(args[1]), [])
            if places := [index for index, each in enumerate(waiting) if each is args[1]]:
                del waiting[places[0]]
            return args[0]
        for written in filter(is_plain, state_dicts.written_tensors(op, args, kwargs)):
            for tensor in self._waiting.pop(storage_key(written), []):
                if not isinstance(tensor, torch.nn.Parameter):
                    tensor.data = tensor.clone()
        result = op(*args, **kwargs)
        for tensor in args[:2] if is_copy or op is state_dicts.CAST else ():
            _drop_pages(tensor)
        return result


class FileBackedItem(TensorItem):
    """This is a tensor in a temporary file, whose pages are in memory only while it is open."""

    def __init__(self, spec: ItemSpec) -> None:
        super().__init__(file_backed_tensor(spec), spec.name)
        # It counts as a copy, so that `DeviceIO` opens only a few of them at once.
        self._is_contiguous, self.needs_copy = not self.needs_copy, True

    @contextlib.contextmanager
    def opened(self, part: ByteRange | None, *, writes: bool) -> Iterator[int]:
        if self._is_contiguous:
            yield compat.address_for_reading(self.value)
        else:
            with self._contiguous_copy(part, writes) as address:
                yield address
        _drop_pages(self.value)


def file_backed_tensor(spec: ItemSpec) -> torch.Tensor:
    """Return an empty CPU tensor like those of `torch.load(map_location="cpu", mmap=True)`."""
    tensor = new_tensor(spec, "cpu")
    try:
        with spill.create_file(spill.choose_folder(None)) as file:
            os.posix_fallocate(file.fileno(), 0, spec.nbytes)
            path = f"/proc/self/fd/{file.fileno()}"
            flat = torch.from_file(path, shared=True, size=tensor.numel(), dtype=tensor.dtype)
    except (ArgumentError, OSError):
        warn(
            f"No temporary file fits in {spill.cache_folder()}, so tensors that are cast, or have "
            "loading code of their own, are held in RAM twice. Set XDG_CACHE_HOME to a folder on a "
            "disk with room."
        )
        return tensor
    tensor.data = flat.as_strided(tensor.shape, tensor.stride())
    return tensor


def _drop_pages(tensor: torch.Tensor) -> None:
    """Unmap the pages of a file-backed tensor. Their contents stay in the file."""
    if is_plain(tensor) and tensor.is_cpu:
        storage = tensor.untyped_storage()
        if (storage.filename or "").startswith("/proc/self/fd/"):
            address, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
            ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)


def _memory_key(tensor: torch.Tensor) -> int:
    return id(tensor.contents) if isinstance(tensor, DiskTierTensor) else storage_key(tensor)
