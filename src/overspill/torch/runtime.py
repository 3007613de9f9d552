"""What a cache and training share: pages beside a model's weights, and lanes to reach them."""

from __future__ import annotations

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
from overspill.torch import pointers
from overspill.torch.backends import StreamFence
from overspill.torch.copy_streams import Pairs, Transfer
from overspill.torch.storage import bytes_at
from overspill.torch.weights import trace_events
from overspill.torch.weights.pager import WeightPager

_ANNEX = -2  # a hold on no block
LEAST_REPORTED = 16 * MIB
_PART_REPORTED = 16  # what is outside the budget is reported from this part of it

HOMES: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
"""The storages that any annex has lent."""


class Lease:
    """Memory stays lent, and its space open, for as long as a tensor refers to this."""

    def __init__(self, owner: object) -> None:
        self._owner = owner


class Annex:
    def __init__(self, pager: WeightPager) -> None:
        self.pager, self.space, self.backend = pager, pager.space, pager.backend
        self.device = pager.backend.device
        self.lock = threading.RLock()
        self.is_open = True
        """Until the model is released, or offloaded again. What was lent stays valid."""
        self.is_traced = tracing.is_on()
        self.captures = pointers.captures
        """Those from before the model was offloaded."""
        self.fence = StreamFence(self.backend)
        self._inward, self._outward = self.backend.lane(), self.backend.lane()
        self._process = os.getpid()
        self._warned: set[str] = set()
        pager.buffers.hold(_ANNEX)
        weakref.finalize(self, self._let_go, pager, self._process).atexit = False

    def is_usable(self) -> bool:
        return self.is_open and os.getpid() == self._process and not self.backend.is_capturing()

    def lend(self, heap: Heap, nbytes: int, what: str, fast_bytes: int = 0) -> torch.Tensor | None:
        """A tensor of bytes, or None if the slow tier is full."""
        try:
            address = heap.take(nbytes, fast_bytes)
        except NoRoomError as error:
            self.warn_full(what, error)
            return None
        if self.is_traced:
            tracing.name(address, nbytes, what, tracing.NameKind.TRAINING)
        lease = Lease(self)
        weakref.finalize(lease, heap.give_back, address, nbytes).atexit = False
        self.fence.enter()
        home = self.bytes_at(address, nbytes, lease)
        HOMES.add(home.untyped_storage())
        return home

    def bytes_at(self, address: int, nbytes: int, lease: Lease) -> torch.Tensor:
        with torch.inference_mode(False):
            return bytes_at(address, nbytes, self.device, lease)

    def fetch(self, pairs: Pairs) -> Transfer:
        self.space.budget.counters.returned_bytes += sum(source.nbytes for _, source in pairs)
        if self.is_traced:
            trace_events.copied([home for _, home in pairs], tracing.RecordType.FETCHED)
        return self._inward.copy(pairs, self.backend.stream())

    def send(self, pairs: Pairs, stream: int | None = None) -> Transfer:
        self.space.budget.counters.sent_bytes += sum(source.nbytes for _, source in pairs)
        if self.is_traced:
            trace_events.copied([home for home, _ in pairs], tracing.RecordType.SENT)
        return self._outward.copy(pairs, self.backend.stream() if stream is None else stream)

    def move(self, resident: Mapping[Buffer, int]) -> bool:
        """Move as far as there is room. Return False if another thread was in the way."""
        with contextlib.suppress(NoRoomError):
            return self.space.move_pages(resident, self.pager.may_move)
        return True

    def warn_full(self, what: str, error: NoRoomError) -> None:
        if what not in self._warned:
            self._warned.add(what)
            remedy = "Raise host_limit" if self.backend.pins else "Free some disk"
            warn(
                f"Part of the {what} stays in ordinary memory, outside the budget: {error}. "
                f"{remedy}, or raise the budget."
            )

    def warn_outside(self, what: str, nbytes: int, why: str, least: int = 0) -> None:
        """Warn once for each `what`, if it is large."""
        least = least or LEAST_REPORTED
        if (
            nbytes > max(least, self.space.budget.limit // _PART_REPORTED)
            and what not in self._warned
        ):
            self._warned.add(what)
            warn(
                f"{format_size(nbytes)} of the {what} is in ordinary memory, outside the budget "
                f"of {format_size(self.space.budget.limit)}. {why}"
            )

    def has_warned(self, what: str) -> bool:
        return what in self._warned

    @staticmethod
    def _let_go(pager: WeightPager, process: int) -> None:
        if os.getpid() == process:
            pager.buffers.let_go(_ANNEX)
