"""Views of a model's weights that the program keeps elsewhere, as a `state_dict` does.

Moving a weight within one device must not part it from them.
"""

import gc
from collections.abc import Sequence
from typing import Any

import torch

from overspill.torch import internals
from overspill.torch.live_objects import live_objects, local_variables
from overspill.torch.sources import Source
from overspill.torch.storage import is_plain, storage_key

_PLAIN_HOLDERS = ("builtins", "collections")
_HOLDERS_AT_ONCE = 256


def add_outside_views(sources: Sequence[Source]) -> list[Source]:
    """Add each source's outside views to its tensors, so that they move with it.

    Return the sources that must not move, since another library may be pointing into them. What
    autograd saved is not found, and need not be: it refuses a saved weight that was written since.
    """
    shared = {id(source.storage): source for source in sources if _has_outside_views(source)}
    if not shared:
        return []
    gc.collect()
    in_variables, objects = set(map(id, local_variables())), live_objects()
    known = {id(tensor) for source in shared.values() for tensor in _with_bases(source)}
    views = {
        id(thing): thing
        for thing in objects
        if issubclass(type(thing), torch.Tensor) and id(thing) not in known
        if is_plain(thing) and storage_key(thing) in shared
    }
    exported = set(map(storage_key, _exported(views, objects, in_variables) if views else ()))
    for view in views.values():
        shared[storage_key(view)].add_view(view)
    return [shared[key] for key in exported]


def _with_bases(source: Source) -> list[torch.Tensor]:
    return [*source.tensors, *map(internals.base_of, source.tensors)]


def _has_outside_views(source: Source) -> bool:
    own = {id(t) for t in _with_bases(source) if t.untyped_storage() is source.storage}
    return internals.tensors_on(source.storage) > len(own)


def _exported(
    views: dict[int, torch.Tensor], objects: list[Any], held: set[int]
) -> list[torch.Tensor]:
    """DLPack holds a tensor natively, CuPy and Numba in objects of theirs, and NumPy unseen."""
    held_by_others: set[int] = set()
    for start in range(0, len(objects), _HOLDERS_AT_ONCE):
        holders = objects[start : start + _HOLDERS_AT_ONCE]
        for holder in holders if _held_by(holders, views) else ():
            held |= (found := _held_by([holder], views))
            if type(holder).__module__ not in _PLAIN_HOLDERS:
                held_by_others |= found
    bases = [id(base) for view in views.values() if (base := internals.base_of(view)) is not view]
    return [
        view
        for key, view in views.items()
        if not view.requires_grad  # such a tensor cannot be exported
        and (
            key in held_by_others
            or internals.native_references(view) > bases.count(key)
            or (key not in held and view.is_cpu and not view.untyped_storage().resizable())
        )
    ]


def _held_by(holders: list[Any], views: dict[int, torch.Tensor]) -> set[int]:
    return views.keys() & map(id, gc.get_referents(*holders))
