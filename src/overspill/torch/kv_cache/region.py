"""A growing range of pages for a cache's tensors, which knows whether any still views it."""

from __future__ import annotations

import sys
import weakref

import torch

from overspill._base.sizes import ALIGNMENT, GRANULE, round_up
from overspill.memory import tracing
from overspill.torch import compat, pointers
from overspill.torch.kv_cache.pool import Tapes
from overspill.torch.runtime import Lease
from overspill.torch.storage import bytes_of, layout_of, span, view_at


class Region:
    def __init__(self, tapes: Tapes, capacity: int, layers: int, name: str) -> None:
        self.tapes = tapes
        self.buffer, self._lease = tapes.lease(round_up(capacity, GRANULE))
        self._layers = layers
        self._loans: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._memory: dict[torch.dtype, torch.Tensor] = {}
        self._own_references = 0
        tracing.name(self.buffer.address, self.buffer.capacity, name, tracing.NameKind.CACHE)

    def is_viewed(self, but_for: int = 0) -> bool:
        """Whether more than so many tensors view it."""
        if not self._memory:
            return bool(self._loans)
        return len(self._loans) > 1 or self._references() > self._own_references + but_for

    def is_address_kept(self) -> bool:
        """Whether the program has asked for an address in it since `forget_addresses`."""
        return bool(self._memory) and pointers.is_kept(self._as(torch.uint8).untyped_storage())

    def forget_addresses(self) -> None:
        if self.is_address_kept():
            self._memory = {}

    def holds(self, tensor: torch.Tensor) -> bool:
        return 0 <= compat.address_for_reading(tensor) - self.buffer.address < self.buffer.size

    def grow(self, nbytes: int, *, resident: bool = True) -> None:
        if nbytes > self.buffer.size:
            self._memory = {}
            self.tapes.grow(self.buffer, nbytes, self._layers if resident else 0)

    def view_like(self, tensor: torch.Tensor, *, resident: bool) -> torch.Tensor:
        """It has the tensor's strides and alignment, by which a kernel may choose how to sum."""
        offset = int(tensor.storage_offset()) % (ALIGNMENT // tensor.itemsize)
        self.grow(offset * tensor.itemsize + span(tensor), resident=resident)
        return self._as(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)

    def copy_in(self, tensor: torch.Tensor, start: int) -> torch.Tensor:
        """Copy the tensor's whole storage to that byte, and return the tensor's like there."""
        self._loans.add(loan := Lease(self._lease))
        source = bytes_of(tensor.untyped_storage())
        memory = self.tapes.annex.bytes_at(self.buffer.address + start, source.nbytes, loan)
        with torch.inference_mode(False):
            return view_at(memory.copy_(source).untyped_storage(), tensor.dtype, layout_of(tensor))

    def _as(self, dtype: torch.dtype) -> torch.Tensor:
        if dtype not in self._memory:
            if not self._memory:
                self._loans.add(loan := Lease(self._lease))
                where = (self.buffer.address, self.buffer.size)
                self._memory = {torch.uint8: self.tapes.annex.bytes_at(*where, loan)}
                self._own_references = self._references()
            if dtype is not torch.uint8:
                with torch.inference_mode(False):
                    self._memory[dtype] = self._memory[torch.uint8].view(dtype)
                self._own_references += 1
        return self._memory[dtype]

    def _references(self) -> int:
        storage = self._memory[torch.uint8].untyped_storage()
        return compat.tensors_on(storage) + sys.getrefcount(storage)
