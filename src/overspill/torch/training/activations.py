"""The oldest saved activations are evicted in the forward pass, and prefetched in the backward one.

A storage is evicted only once autograd alone holds it. Nothing can then write to it, and evicting
it frees memory. Until then it is working memory, and is not counted. One whose address the program
may have kept is never evicted.
"""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from overspill._base.sizes import KIB
from overspill.memory.budget import Charge, Tally
from overspill.memory.heap import Heap
from overspill.torch import compat
from overspill.torch.auxiliary_pool import AuxiliaryPool
from overspill.torch.compat import training as internals
from overspill.torch.copy_streams import PendingCopy
from overspill.torch.storage import Layout, bytes_of, is_plain, layout_of, view_at, view_on
from overspill.torch.weights import autocast, pointers
from overspill.torch.weights.registry import WEIGHTS

LEAST_PAGED = 64 * KIB
_CHECKED_PER_SAVE = 12  # so many storages in use are looked at, for each one that is saved
_USED_AGAIN_WITHIN = 8


@dataclass(slots=True, weakref_slot=True, eq=False)
class _SavedView:
    layout: Layout
    original: torch.Tensor | None
    """Autograd follows `input.data = other`, so an input is kept while anyone could do that."""


@dataclass(slots=True, weakref_slot=True, eq=False)
class _SavedStorage:
    storage: torch.UntypedStorage | None
    stream: int
    cast: torch.Tensor | None
    """Autocast's cache keeps a weight's cast to the end, so that is pointed at the backing."""
    captures: int
    inputs: dict[int, weakref.ref[_SavedView]] = field(default_factory=dict)
    """The key is the original's id. A strong reference would close a cycle through its graph."""
    backing: torch.Tensor | None = None
    pending: PendingCopy | None = None
    charge: Charge | None = None

    def input_view(self, tensor: torch.Tensor) -> _SavedView:
        view = known() if (known := self.inputs.get(id(tensor))) else None
        if view is None or view.original is not tensor:
            view = _SavedView(layout_of(tensor), tensor)
            self.inputs[id(tensor)] = weakref.ref(view)
        return view

    def is_in_use(self) -> bool:
        """Return whether anyone but autograd holds it, after dropping originals that nobody has."""
        for key, known in list(self.inputs.items()):
            if (view := known()) is not None and view.original is not None:
                is_held = compat.python_references(view, "original") > (key == id(self.cast))
                if is_held or view.original.untyped_storage() is not self.storage:
                    continue
                view.layout, view.original = layout_of(view.original), None
            del self.inputs[key]
        assert self.storage is not None
        if compat.tensors_on(self.storage) > (self.cast is not None):
            return True
        if self.cast is not None and compat.python_references(self, "cast"):
            return True
        return compat.python_references(self, "storage") > 0


class _PackedTensor(NamedTuple):
    tensor: torch.Tensor
    """With `saved`, this is empty, and only shares the original's version counter."""
    version: int
    saved: _SavedStorage | None = None
    view: _SavedView | None = None


class _WeakQueue(OrderedDict[int, weakref.ref[_SavedStorage]]):
    """This queue keeps nothing alive. It is never iterated, since an item may die at any moment."""

    def add(self, item: _SavedStorage, *, as_oldest: bool = False) -> None:
        key = id(item)
        self[key] = weakref.ref(item, lambda _: self.pop(key, None))
        self.move_to_end(key, last=not as_oldest)

    def take(self, *, newest: bool = False) -> _SavedStorage | None:
        try:
            while (item := self.popitem(newest)[1]()) is None:
                pass
        except KeyError:
            return None
        return item


class ActivationOffloader:
    """Its `pack` and `unpack` are autograd's hooks for saved tensors."""

    def __init__(self, pool: AuxiliaryPool, heap: Heap) -> None:
        self.room = 0
        """This limits all the ordinary memory that is counted, which includes gradients."""
        self.headroom = 0
        """Prefetching leaves this much of the room free."""
        self.saved_bytes = self.largest_bytes = 0
        self.was_unpacked = False
        self._pool, self._heap, self._unpaged = pool, heap, pool.budget.unpaged
        self._to_evict, self._captures = 0, pointers.captures
        self._unmovable = Tally()
        self._by_storage = weakref.WeakValueDictionary[int, _SavedStorage]()
        # A storage passes through these queues in turn, and skips the eviction if it has room.
        self._in_use, self._resident, self._evicting = _WeakQueue(), _WeakQueue(), _WeakQueue()
        self._evicted, self._unpacked = _WeakQueue(), _WeakQueue()

    def begin_step(self, expected_bytes: int) -> None:
        """What will not fit is evicted from the start, and does not wait until the room is full."""
        self._captures = pointers.captures
        self._to_evict = expected_bytes - self.saved_bytes + self._unpaged.total - self.room

    def end_step(self) -> None:
        self.saved_bytes, self.largest_bytes, self.was_unpacked = 0, 0, False

    @compat.untraced
    def pack(self, tensor: torch.Tensor) -> _PackedTensor:
        version = internals.version(tensor)
        is_output = internals.is_saved_as_output(tensor, sys._getframe().f_back)
        if not self._is_pageable(tensor):
            return _PackedTensor(tensor.detach() if is_output else tensor, version)
        storage = tensor.untyped_storage()
        with self._pool.lock:
            if (saved := self._by_storage.get(id(storage))) is None:
                stream, cast = self._pool.backend.stream(), autocast.cast_under(tensor)
                saved = _SavedStorage(storage, stream, cast, self._captures)
                self._by_storage[id(storage)] = saved
                self.largest_bytes = max(self.largest_bytes, storage.nbytes())
                self._count_idle()
                self._in_use.add(saved)
            is_followed = not is_output and saved.charge is None
            view = saved.input_view(tensor) if is_followed else _SavedView(layout_of(tensor), None)
        empty = tensor.detach()
        empty.data = tensor.new_empty(0)
        return _PackedTensor(empty, version, saved, view)

    @compat.untraced
    def unpack(self, packed: _PackedTensor) -> torch.Tensor:
        tensor, version, saved, view = packed
        if (now := internals.version(tensor)) != version:  # hooks turn PyTorch's own check off
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {tensor.dtype} tensor of shape "
                f"{list(view.layout[1] if view else tensor.shape)} is at version {now}; expected "
                f"version {version} instead. torch.autograd.set_detect_anomaly(True) finds it."
            )
        if not self.was_unpacked:
            self.was_unpacked = True
            self._report_held()
        if saved is None or view is None:
            return tensor
        with self._pool.lock:
            original, storage = view.original, self._use(saved)
            if self._pool.is_usable():
                # Those that outlive their use belong to a graph that is retained.
                while len(self._unpacked) > _USED_AGAIN_WITHIN and (kept := self._unpacked.take()):
                    self._in_use.add(kept)
                    self._count_idle()
                self._prefetch(self.room - self.headroom - storage.nbytes())
        return view_at(storage, tensor.dtype, view.layout) if original is None else original

    def keep_within_room(self, finish_other: Callable[[], bool] = bool) -> None:
        """Evict until all fits. `finish_other` ends someone else's eviction, if there is one."""
        while self._unpaged.total > self.room:
            if saved := self._evicting.take():
                self._finish_eviction(saved)
            elif not finish_other():
                if not (saved := self._resident.take()):
                    break
                if not self._start_eviction(saved):
                    self._resident.add(saved, as_oldest=True)
                    break
        self._pool.budget.note_peak()

    def _is_pageable(self, tensor: torch.Tensor) -> bool:
        if not is_plain(tensor) or tensor.device != self._pool.device:
            return False
        storage = tensor.untyped_storage()
        is_weight = id(storage) in WEIGHTS or (tensor.requires_grad and tensor.is_leaf)
        is_weight = is_weight or isinstance(compat.base_of(tensor), torch.nn.Parameter)
        return storage.nbytes() >= LEAST_PAGED and storage.resizable() and not is_weight

    def _count_idle(self) -> None:
        """Count against the budget the storages that only autograd holds by now."""
        for _ in range(min(len(self._in_use), _CHECKED_PER_SAVE)):
            if not (saved := self._in_use.take()) or saved.storage is None:
                continue
            if saved.is_in_use():
                self._in_use.add(saved)
                continue
            nbytes = saved.storage.nbytes()
            self.saved_bytes += nbytes * (not self.was_unpacked)
            is_exposed = pointers.is_kept(saved.storage) or saved.captures != pointers.captures
            if is_exposed or not saved.storage.resizable():  # NumPy makes it not resizable
                saved.charge = Charge(nbytes, self._unpaged, self._unmovable)
                continue
            saved.charge = Charge(nbytes, self._unpaged)
            if self._to_evict > 0 and not self.was_unpacked and self._start_eviction(saved):
                self._to_evict -= nbytes
            else:
                self._resident.add(saved)
        self.keep_within_room()

    def _report_held(self) -> None:
        """The largest that is held is taken for the input or output, which is working memory."""
        if "saved activations" in self._pool.reported:
            return
        held = []
        with self._pool.lock:
            for saved in list(iter(self._in_use.take, None)):
                self._in_use.add(saved)
                if saved.storage is not None and saved.is_in_use():
                    held.append(saved.storage.nbytes())
        self._pool.warn_outside(
            "saved activations",
            sum(held) - max(held, default=0) + max(0, self._unmovable.total - self.room),
            "Other code keeps them or their addresses, as output_hidden_states and use_cache do. "
            "Let go of them before the backward pass, or leave that much memory free.",
        )

    def _start_eviction(self, saved: _SavedStorage) -> bool:
        assert saved.storage is not None
        if saved.backing is None:  # else it was prefetched for nothing
            saved.backing = self._pool.allocate(self._heap, saved.storage.nbytes(), "activations")
            if saved.backing is None:
                return False
            copies = [(saved.backing, bytes_of(saved.storage))]
            saved.pending = self._pool.evict(copies, saved.stream)
        self._evicting.add(saved)
        return True

    def _finish_eviction(self, saved: _SavedStorage) -> None:
        assert saved.backing is not None
        assert saved.pending is not None
        saved.pending.wait()
        if saved.cast is not None:
            autocast.repoint(saved.cast, view_on(saved.backing.untyped_storage(), saved.cast))
        self._by_storage.pop(id(saved.storage), None)
        saved.storage = saved.cast = saved.pending = saved.charge = None
        self._evicted.add(saved)

    def _fetch(self, saved: _SavedStorage) -> torch.UntypedStorage:
        assert saved.backing is not None
        copy = torch.empty_like(saved.backing)
        saved.pending = self._pool.fetch([(copy, saved.backing)])
        saved.storage, saved.stream = copy.untyped_storage(), self._pool.backend.stream()
        return saved.storage

    def _prefetch(self, room: int) -> None:
        while (saved := self._evicted.take(newest=True)) and saved.backing is not None:
            if self._unpaged.total + saved.backing.nbytes > room:
                self._evicted.add(saved)
                return
            saved.charge = Charge(self._fetch(saved).nbytes(), self._unpaged)
            self._resident.add(saved, as_oldest=True)

    def _use(self, saved: _SavedStorage) -> torch.UntypedStorage:
        storage = self._fetch(saved) if saved.storage is None else saved.storage
        for queue in (self._in_use, self._resident, self._evicting, self._evicted):
            queue.pop(id(saved), None)
        if saved.pending is not None:
            saved.pending.wait()
        saved.backing = saved.pending = saved.charge = None  # its user may write to it
        self._unpacked.add(saved)
        return storage
