"""The auxiliary pool holds the paged tensors that are not weights: KV caches and training state."""

import contextlib
import os
import threading
import weakref
from collections.abc import Mapping

import torch

from overspill._base.errors import NoRoomError, warn
from overspill._base.sizes import MIB, format_size
from overspill.memory import tracing
from overspill.memory.heap import Heap
from overspill.memory.space import Buffer
from overspill.torch.backends import StreamFence
from overspill.torch.copy_streams import Copies, CopyStream, PendingCopy
from overspill.torch.patches import HeldPatches
from overspill.torch.storage import bytes_at
from overspill.torch.weights import pointers, trace_events
from overspill.torch.weights.pager import WeightPager

LEAST_REPORTED = 16 * MIB
_FRACTION_REPORTED = 16  # memory outside the budget is reported from this fraction of it
_NO_BLOCK = -2  # holding this block keeps the address space open

BACKING_STORAGES: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
"""These are the storages that any pool has allocated from a heap."""


class Keepalive:
    """A storage over paged memory refers to one of these, which keeps the memory's owner alive."""

    def __init__(self, owner: object) -> None:
        self._owner = owner


class AuxiliaryPool:
    """A pool shares the weights' address space, and lives as long as any of its tensors."""

    def __init__(self, pager: WeightPager) -> None:
        self.pager, self.space, self.budget = pager, pager.space, pager.space.budget
        self.backend, self.device = pager.backend, pager.backend.device
        self.lock = threading.RLock()
        self.is_open = True
        self.is_traced = tracing.is_on()
        self.captures_before = pointers.captures
        self.fence = StreamFence(self.backend)
        self.patches = HeldPatches()
        self.reported: set[str] = set()
        """These kinds of memory have had their one warning."""
        self._to_device, self._to_host = CopyStream(self.device), CopyStream(self.device)
        self._process = os.getpid()
        pager.buffers.hold(_NO_BLOCK)
        weakref.finalize(self, _let_space_close, pager, self._process).atexit = False

    def close(self) -> None:
        """Stop paging. Tensors that were allocated stay valid where they are."""
        self.is_open = False
        self.patches.close()

    def is_usable(self) -> bool:
        return self.is_open and os.getpid() == self._process and not self.backend.is_capturing()

    def allocate(self, heap: Heap, size: int, what: str, fast: int = 0) -> torch.Tensor | None:
        """Return a backing buffer as a tensor of bytes, or None if the slow tier is full."""
        try:
            address = heap.allocate(size, fast)
        except NoRoomError as error:
            self.warn_full(what, error)
            return None
        if self.is_traced:
            tracing.name(address, size, what, tracing.NameKind.TRAINING)
        weakref.finalize(keepalive := Keepalive(self), heap.free, address, size).atexit = False
        self.fence.enter()
        with torch.inference_mode(False):
            backing = bytes_at(address, size, self.device, keepalive)
        BACKING_STORAGES.add(backing.untyped_storage())
        return backing

    def fetch(self, copies: Copies) -> PendingCopy:
        """Start to copy from backing buffers into ordinary tensors."""
        self.budget.counters.returned_bytes += sum(source.nbytes for _, source in copies)
        if self.is_traced:
            trace_events.copied([backing for _, backing in copies], tracing.RecordType.FETCHED)
        return self._to_device.copy(copies, self.backend.stream())

    def evict(self, copies: Copies, stream: int | None = None) -> PendingCopy:
        """Start to copy from ordinary tensors into backing buffers."""
        self.budget.counters.sent_bytes += sum(source.nbytes for _, source in copies)
        if self.is_traced:
            trace_events.copied([backing for backing, _ in copies], tracing.RecordType.SENT)
        return self._to_host.copy(copies, self.backend.stream() if stream is None else stream)

    def move_pages(self, resident: Mapping[Buffer, int]) -> bool:
        """Move as far as there is room. Return False if another thread was in the way."""
        with contextlib.suppress(NoRoomError):
            return self.space.move_pages(resident, self.pager.may_move)
        return True

    def warn_full(self, what: str, error: NoRoomError) -> None:
        if what not in self.reported:
            self.reported.add(what)
            remedy = "Raise host_limit" if self.backend.pins else "Free some disk"
            warn(
                f"Part of the {what} stays in ordinary memory, outside the budget: {error}. "
                f"{remedy}, or raise the budget."
            )

    def warn_outside(self, what: str, nbytes: int, why: str, least: int = 0) -> None:
        """Warn of memory outside the budget if it is large, once for each `what`."""
        least = max(least or LEAST_REPORTED, self.budget.limit // _FRACTION_REPORTED)
        if nbytes > least and what not in self.reported:
            self.reported.add(what)
            warn(
                f"{format_size(nbytes)} of the {what} is in ordinary memory, outside the budget "
                f"of {format_size(self.budget.limit)}. {why}"
            )


def _let_space_close(pager: WeightPager, process: int) -> None:
    if os.getpid() == process:
        pager.buffers.let_go(_NO_BLOCK)
