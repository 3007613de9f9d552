"""This module finds views of a model's weights that lie elsewhere, as in a `state_dict`.

Moving a weight within one device must not part it from them. PyTorch's own views move with it. If
another library has one, the weight stays where it is.
"""

import gc
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds

from overspill.memory.disk import FileMapping, file_mappings
from overspill.torch import compat
from overspill.torch.live_objects import live_objects, untracked_objects
from overspill.torch.storage import bytes_of, is_strided, storage_key
from overspill.torch.weights.registry import offloaded
from overspill.torch.weights.storages import WeightStorage

_ARRAY_LIBRARIES = frozenset(("cupy", "numba", "pycuda", "warp"))
"""Their arrays keep the tensor whose `__cuda_array_interface__` they were made from."""


def add_outside_views(storages: Sequence[WeightStorage]) -> list[WeightStorage]:
    """Add each storage's outside views to its tensors, and return the storages that must not move.

    What autograd saved need not move with its weight, since it refuses one that was written since.
    """
    immovable = [each for each in storages if _is_storage_kept(each)]
    files = file_mappings() if any(each.device.type == "cpu" for each in storages) else []
    viewed = {id(each.storage): each for each in storages if _may_be_viewed(each, files)}
    if not viewed:
        return immovable
    gc.collect()
    with live_objects() as objects, compat.without_torch_function():
        tensors = [thing for thing in objects if issubclass(type(thing), torch.Tensor)]
        views = _on_storages(tensors, viewed)
        exported = {
            *_held_natively(views, tensors, viewed),
            *map(storage_key, _on_storages(_held_by_array_libraries(objects), viewed)),
            *_under_numpy_arrays(objects, viewed),
        }
    bases = {id(compat.base_of(t)) for each in viewed.values() for t in each.tensors}
    for view in views:
        if id(view) not in bases:
            viewed[storage_key(view)].add_view(view)
    return [*immovable, *(viewed[key] for key in exported)]


def _is_storage_kept(each: WeightStorage) -> bool:
    return compat.python_references(SimpleNamespace(storage=each.storage), "storage") > 0


def _may_be_viewed(each: WeightStorage, files: Sequence[FileMapping]) -> bool:
    """Rule most storages out, since looking through the heap takes a second or so."""
    storage = each.storage
    own = {id(t): t for tensor in each.tensors for t in (tensor, compat.base_of(tensor))}
    if compat.tensors_on(storage) > sum(t.untyped_storage() is storage for t in own.values()):
        return True
    exportable = [tensor for tensor in each.tensors if not tensor.requires_grad]
    if any(map(compat.native_references, exportable)):
        return True
    if each.device.type != "cpu":
        return bool(exportable) and not _ARRAY_LIBRARIES.isdisjoint(sys.modules)
    is_borrowed = not storage.resizable() and not offloaded(storage)
    return is_borrowed and not any(file.start <= storage.data_ptr() < file.end for file in files)


def _on_storages(things: Collection[Any], keys: Collection[int]) -> list[torch.Tensor]:
    return [
        thing
        for thing in things
        if issubclass(type(thing), torch.Tensor) and is_strided(thing)
        if compat.has_own_data(thing) and storage_key(thing) in keys
    ]


def _held_natively(
    views: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor], viewed: dict[int, WeightStorage]
) -> set[int]:
    """Find what DLPack holds from C++. Views, autograd and TorchScript do so too, harmlessly."""
    bases = Counter(id(base) for view in views if (base := compat.base_of(view)) is not view)
    held = {
        storage_key(view)
        for view in views
        if not view.requires_grad and compat.native_references(view) > bases[id(view)]
    }
    if held:
        held -= set(map(storage_key, _on_storages(compat.saved_for_backward(tensors), viewed)))
    return {key for key in held if not isinstance(viewed[key].owner, torch.jit.ScriptModule)}


def _held_by_array_libraries(objects: Sequence[Any]) -> list[Any]:
    kinds = {
        kind
        for kind in set(map(type, objects))
        if str(getattr(kind, "__module__", "")).partition(".")[0] in _ARRAY_LIBRARIES
    }
    held = gc.get_referents(*(thing for thing in objects if type(thing) in kinds))
    return held + gc.get_referents(*(thing for thing in held if type(thing) is dict))


def _under_numpy_arrays(objects: Sequence[Any], viewed: dict[int, WeightStorage]) -> Iterator[int]:
    spans = {
        key: (start := compat.address_for_reading(bytes_of(s.storage)), start + s.nbytes)
        for key, s in viewed.items()
        if s.device.type == "cpu" and not s.storage.resizable()  # as NumPy leaves what it views
    }
    for thing in untracked_objects(objects) if spans else ():
        if type(thing) is np.ndarray:
            low, high = byte_bounds(thing)
            yield from (key for key, (start, end) in spans.items() if low < end and start < high)
