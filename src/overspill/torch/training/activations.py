"""Saved activations: the oldest go out during the forward pass, and return ahead of their use.

A storage leaves only once autograd alone holds it. Then nothing can write to it, and sending it
frees memory. Until then it is working memory, and is not counted. One whose address the program may
have kept never leaves.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from overspill._base.sizes import KIB
from overspill.memory.budget import Charge, Tally
from overspill.memory.heap import Heap
from overspill.torch import compat, pointers
from overspill.torch.copy_streams import Transfer
from overspill.torch.runtime import Annex
from overspill.torch.storage import Layout, bytes_of, is_plain, layout_of, view_at, view_on
from overspill.torch.training.queue import WeakQueue
from overspill.torch.weights import autocast
from overspill.torch.weights.registry import WEIGHTS

LEAST_PAGED = 64 * KIB
_LOOKED_AT = 12  # of the storages in use, for each one that is saved
_USED_AGAIN_WITHIN = 8


@dataclass(slots=True, weakref_slot=True, eq=False)
class _View:
    """Where a saved tensor lies in its storage."""

    layout: Layout
    original: torch.Tensor | None
    """Autograd follows `input.data = other`, so an input is kept while anyone could do that."""


@dataclass(slots=True, weakref_slot=True, eq=False)
class _Stored:
    storage: torch.UntypedStorage | None
    stream: int
    cast: torch.Tensor | None
    """Autocast's cache holds a weight's cast to the end, so that is pointed at the home."""
    captures: int
    inputs: dict[int, weakref.ref[_View]] = field(default_factory=dict)
    """By the id of the original. A strong reference would close a cycle through its graph."""
    home: torch.Tensor | None = None
    transfer: Transfer | None = None
    claim: Charge | None = None

    def input_view(self, tensor: torch.Tensor) -> _View:
        view = known() if (known := self.inputs.get(id(tensor))) else None
        if view is None or view.original is not tensor:
            view = _View(layout_of(tensor), tensor)
            self.inputs[id(tensor)] = weakref.ref(view)
        return view

    def is_in_use(self) -> bool:
        """Whether anyone but autograd holds it. Originals that nobody else has are let go."""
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

    def must_stay(self) -> bool:
        """Whether an address, a CUDA graph or NumPy may reach it."""
        assert self.storage is not None
        is_kept = pointers.is_kept(self.storage) or self.captures != pointers.captures
        return is_kept or not self.storage.resizable()


class _Saved(NamedTuple):
    tensor: torch.Tensor
    """With `stored`, it is empty, and only shares the original's count of writes."""
    version: int
    stored: _Stored | None = None
    view: _View | None = None


class Stash:
    def __init__(self, annex: Annex, heap: Heap) -> None:
        self.room = 0
        """For all the ordinary memory that is counted, gradients too."""
        self.headroom = 0
        """What fetching ahead leaves of it."""
        self.saved_bytes = self.largest_bytes = 0
        self.was_used = False
        """All three since `end`."""
        self._to_send = 0
        self._captures = pointers.captures
        self._staying = Tally()
        self._annex = annex
        self._heap = heap
        self._held = annex.space.budget.unpaged
        self._by_storage: weakref.WeakValueDictionary[int, _Stored] = weakref.WeakValueDictionary()
        self._in_use: WeakQueue[_Stored] = WeakQueue()
        self._kept: WeakQueue[_Stored] = WeakQueue()
        self._leaving: WeakQueue[_Stored] = WeakQueue()
        self._away: WeakQueue[_Stored] = WeakQueue()
        self._used: WeakQueue[_Stored] = WeakQueue()

    def expect(self, nbytes: int) -> None:
        """What will not fit starts to leave at once, and does not wait until the room is full."""
        self._captures = pointers.captures
        self._to_send = nbytes - self.saved_bytes + self._held.total - self.room

    def end(self) -> None:
        self.saved_bytes, self.largest_bytes, self.was_used = 0, 0, False

    @compat.untraced
    def pack(self, tensor: torch.Tensor) -> _Saved:
        version = compat.version(tensor)
        is_output = compat.is_saved_as_output(tensor, sys._getframe().f_back)
        if not self._may_leave(tensor):
            return _Saved(tensor.detach() if is_output else tensor, version)
        storage = tensor.untyped_storage()
        with self._annex.lock:
            if (stored := self._by_storage.get(id(storage))) is None:
                stream, cast = self._annex.backend.stream(), autocast.cast_under(tensor)
                stored = self._by_storage[id(storage)] = _Stored(
                    storage, stream, cast, self._captures
                )
                self.largest_bytes = max(self.largest_bytes, storage.nbytes())
                self._settle()
                self._in_use.add(stored)
            is_followed = not is_output and stored.claim is None
            view = stored.input_view(tensor) if is_followed else _View(layout_of(tensor), None)
        witness = tensor.detach()
        witness.data = tensor.new_empty(0)
        return _Saved(witness, version, stored, view)

    @compat.untraced
    def unpack(self, saved: _Saved) -> torch.Tensor:
        tensor, version, stored, view = saved
        if (now := compat.version(tensor)) != version:  # hooks turn PyTorch's own check off
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {tensor.dtype} tensor of shape "
                f"{list(view.layout[1] if view else tensor.shape)} is at version {now}; expected "
                f"version {version} instead. torch.autograd.set_detect_anomaly(True) finds it."
            )
        if not self.was_used:
            self.was_used = True
            self._report()
        if stored is None or view is None:
            return tensor
        with self._annex.lock:
            original, storage = view.original, self._use(stored)
            if self._annex.is_usable():
                self._settle_used()
                self._fetch_ahead(self.room - self.headroom - storage.nbytes())
        return view_at(storage, tensor.dtype, view.layout) if original is None else original

    def keep_within_room(self, free_other: Callable[[], bool] = bool) -> None:
        """`free_other` ends a copy that someone else has in flight, if there is one."""
        while self._held.total > self.room:
            if stored := self._leaving.pop():
                self._let_go(stored)
            elif not (free_other() or self._send_oldest()):
                break
        self._annex.space.budget.note_peak()

    def _may_leave(self, tensor: torch.Tensor) -> bool:
        if not is_plain(tensor) or tensor.device != self._annex.device:
            return False
        storage = tensor.untyped_storage()
        is_weight = id(storage) in WEIGHTS or (tensor.requires_grad and tensor.is_leaf)
        is_weight = is_weight or isinstance(compat.base_of(tensor), torch.nn.Parameter)
        return storage.nbytes() >= LEAST_PAGED and storage.resizable() and not is_weight

    def _settle(self) -> None:
        """Count those that only autograd holds by now."""
        for _ in range(min(len(self._in_use), _LOOKED_AT)):
            if not (stored := self._in_use.pop()) or stored.storage is None:
                continue
            if stored.is_in_use():
                self._in_use.add(stored)
                continue
            nbytes = stored.storage.nbytes()
            if stored.must_stay():
                stored.claim = Charge(nbytes, self._held, self._staying)
                self.saved_bytes += nbytes * (not self.was_used)
                continue
            stored.claim = Charge(nbytes, self._held)
            if self._to_send > 0 and not self.was_used and self._send(stored):
                self._to_send -= nbytes
            else:
                self._kept.add(stored)
            self.saved_bytes += nbytes * (not self.was_used)
        self.keep_within_room()

    def _report(self) -> None:
        """The largest that is held is taken for the input or output, which is working memory."""
        if self._annex.has_warned("saved activations"):
            return
        with self._annex.lock:
            waiting = [stored for _ in range(len(self._in_use)) if (stored := self._in_use.pop())]
            for stored in waiting:
                self._in_use.add(stored)
            held = [
                each.storage.nbytes()
                for each in waiting
                if each.storage is not None and each.is_in_use()
            ]
        self._annex.warn_outside(
            "saved activations",
            sum(held) - max(held, default=0) + max(0, self._staying.total - self.room),
            "Other code keeps them or their addresses, as output_hidden_states and use_cache do. "
            "Let go of them before the backward pass, or leave that much memory free.",
        )

    def _settle_used(self) -> None:
        """Those that outlive their use belong to a graph that is retained."""
        while len(self._used) > _USED_AGAIN_WITHIN and (stored := self._used.pop()):
            self._in_use.add(stored)
            self._settle()

    def _send_oldest(self) -> bool:
        if (stored := self._kept.pop()) is None:
            return False
        if not (is_sent := self._send(stored)):
            self._kept.add(stored, as_oldest=True)
        return is_sent

    def _send(self, stored: _Stored) -> bool:
        assert stored.storage is not None
        if stored.home is None:  # else it was fetched for nothing
            stored.home = self._annex.lend(self._heap, stored.storage.nbytes(), "activations")
            if stored.home is None:
                return False
            pairs = [(stored.home, bytes_of(stored.storage))]
            stored.transfer = self._annex.send(pairs, stored.stream)
        self._leaving.add(stored)
        return True

    def _let_go(self, stored: _Stored) -> None:
        assert stored.home is not None
        assert stored.transfer is not None
        stored.transfer.finish()
        if stored.cast is not None:
            autocast.repoint(stored.cast, view_on(stored.home.untyped_storage(), stored.cast))
        self._by_storage.pop(id(stored.storage), None)
        stored.storage = stored.cast = stored.transfer = stored.claim = None
        self._away.add(stored)

    def _fetch(self, stored: _Stored, home: torch.Tensor) -> torch.UntypedStorage:
        copy = torch.empty_like(home)
        stored.transfer = self._annex.fetch([(copy, home)])
        stored.storage, stored.stream = copy.untyped_storage(), self._annex.backend.stream()
        return stored.storage

    def _fetch_ahead(self, room: int) -> None:
        while (stored := self._away.pop(newest=True)) and stored.home is not None:
            if self._held.total + stored.home.nbytes > room:
                self._away.add(stored)
                return
            self._fetch(stored, stored.home)
            stored.claim = Charge(stored.home.nbytes, self._held)
            self._kept.add(stored, as_oldest=True)

    def _use(self, stored: _Stored) -> torch.UntypedStorage:
        if (storage := stored.storage) is None:
            assert stored.home is not None
            storage = self._fetch(stored, stored.home)
        for queue in (self._in_use, self._kept, self._leaving, self._away):
            queue.discard(stored)
        if stored.transfer is not None:
            stored.transfer.finish()
        stored.home = stored.transfer = stored.claim = None  # its user may write to it
        self._used.add(stored)
        return storage
