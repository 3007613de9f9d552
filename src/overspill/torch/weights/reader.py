"""Following a model's reads: learn their order and their use, and stage what spills."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from overspill.memory.staging import Extent, Ring
from overspill.policy.weights.cost import Profile
from overspill.policy.weights.order import Order
from overspill.policy.weights.usage import Usage
from overspill.torch.storage import span
from overspill.torch.targets import Target
from overspill.torch.weights import buffers, calls
from overspill.torch.weights.experts import Bank
from overspill.torch.weights.registry import Watched
from overspill.torch.weights.slots import Slots
from overspill.torch.weights.write_tracking import WriteTracker


class Reader(ABC):
    """What a planner needs, whoever owns the memory. It calls `_review` between calls."""

    def __init__(self, target: Target, ring: Ring, writes: WriteTracker) -> None:
        self.target = target
        self.writes = writes
        self.spills = False
        self.was_put_off = False
        """Whether another thread kept the last plan from being carried out."""
        self.banks: dict[int, Bank] = {}
        """By block."""
        self._lock = threading.Lock()
        self._slots = Slots(ring, target, writes)
        self._usage = Usage()
        self._reviewed: Profile = {}
        self._order: Order[Extent] = Order([])
        self._forecast: Sequence[Extent] = ()
        self._learned: Sequence[Extent] = ()  # the forecast, unless that is only a guess
        self._call: calls.Call | None = None
        self._user: int | None = None  # the thread whose operator has the lock

    @abstractmethod
    def _review(self) -> None:
        """Change the placement, if what was seen makes that worthwhile."""

    def lets_pass(self, weight: Watched, tensor: torch.Tensor, rows: int) -> bool:
        """Note a product that needs nothing else: all of a resident weight, read as forecast."""
        return not weight.buffer.slow_bytes and self._counts_as_next(weight, tensor, rows)

    def multiply_quickly(
        self, weight: Watched, tensor: torch.Tensor, rows: int, kernel: Callable[..., Any]
    ) -> Any:
        """`multiply`, for a linear layer. A subclass may know a shorter way."""
        return self.multiply(weight, tensor, rows, kernel)

    def multiply(
        self, weight: Watched, tensor: torch.Tensor, rows: int, kernel: Callable[..., Any]
    ) -> Any:
        """Return `kernel(tensor)`, where `tensor` is a view of `weight`."""
        offset = int(tensor.storage_offset()) * tensor.itemsize
        size, extent = span(tensor), weight.extent
        if offset + size > weight.nbytes or not self._can_watch():
            return kernel(tensor)
        if size < weight.nbytes:
            extent = Extent(weight.buffer, weight.offset + offset, size)
        return self._in_turn(self._multiply, weight, tensor, extent, rows, kernel)

    def look_up(self, weight: Watched, nbytes: int) -> None:
        if self._can_watch():
            self._in_turn(self._look_up, weight, nbytes)

    def route(self, weight: Watched, note: Callable[[], int]) -> None:
        """`note` counts the experts that an operator is about to read, and returns their size."""
        if self._can_watch():
            self._in_turn(self._route, weight, note)

    def served_from(self, extent: Extent) -> tuple[Extent, bool]:
        """For a trace: what a product with `extent` reads, and whether through a slot."""
        source = self._source_of(extent)
        return source, self.spills and self._slots.stager.wants(source)

    def _counts_as_next(self, weight: Watched, tensor: torch.Tensor, rows: int) -> bool:
        """Count the product, if it reads all of the weight that calls of this kind read next.

        Most are such, and a token's time is the host's. A race here can only spoil a count.
        """
        trace, learned = self._order.trace, self._learned
        done = len(trace)
        if not 0 < done < len(learned) or learned[done] is not weight.extent or not self._call:
            return False
        if tensor.nbytes != weight.nbytes:
            return False
        trace.append(weight.extent)
        self._usage.product(weight.block, weight.nbytes, rows)
        return True

    def _can_watch(self) -> bool:
        """If not, reading in place is always right.

        A captured graph cannot ask whether a weight was written, so it reads homes. A kernel may
        call products itself, on the CPU from its worker threads too, and those must not wait.
        """
        user = self._user
        if user is not None and (user == threading.get_ident() or self.target.device.type == "cpu"):
            return False
        return self.spills and not self.target.is_capturing()

    def _in_turn(self, action: Callable[..., Any], *arguments: Any) -> Any:
        # Written out, since Ctrl-C can come between a helper's taking a lock and the caller's try.
        with self._lock:
            try:
                self._user = threading.get_ident()
                result = action(*arguments)
            finally:
                self._user = None
        buffers.collect_all()
        return result

    def _multiply(
        self,
        weight: Watched,
        tensor: torch.Tensor,
        extent: Extent,
        rows: int,
        kernel: Callable[..., Any],
    ) -> Any:
        if self._source_of(extent).buffer.slow_bytes or not self._is_forecast(extent):
            self._follow_call(extent)
        self._usage.product(weight.block, extent.size, rows)
        self._order.record(extent)
        if (bank := self.banks.get(weight.block)) and extent.size <= bank.expert_bytes:
            bank.note_slice(extent.offset - weight.offset)
        return self._serve(weight, tensor, extent, kernel)

    def _is_forecast(self, extent: Extent) -> bool:
        """Then the call is very likely the same. Only a read from a slot needs to be sure of it."""
        done = len(self._order.trace)
        return (
            bool(self._call and 0 < done < len(self._forecast)) and self._forecast[done] == extent
        )

    def _serve(
        self, weight: Watched, tensor: torch.Tensor, extent: Extent, kernel: Callable[..., Any]
    ) -> Any:
        if not (extent.buffer.slow_bytes and self._will_stage(extent, extent)):
            return kernel(tensor)
        return self._slots.run(weight, tensor, extent, kernel)

    def _will_stage(self, source: Extent, extent: Extent) -> bool:
        stager = self._slots.stager
        if not stager.wants(source):
            return False
        if not stager.expects_more():
            stager.expect(map(self._source_of, self._order.after(extent)))
        return True

    def _source_of(self, extent: Extent) -> Extent:
        """What to fetch for a read of `extent`."""
        return extent

    def _wants_review(self) -> bool:
        """Before the next one is due."""
        return False

    def _look_up(self, weight: Watched, nbytes: int) -> None:
        self._follow_call(weight.address)
        self._usage.lookup(weight.block, nbytes)

    def _route(self, weight: Watched, note: Callable[[], int]) -> None:
        self._follow_call(weight.address)
        self._usage.lookup(weight.block, note())

    def _follow_call(self, first_read: Extent | int) -> None:
        call = calls.current_call()
        if call == self._call:
            return
        self._slots.stager.cancel()
        entry = (first_read, call.kind)
        self._learned = ()
        expected = learned = self._order.begin(entry)
        is_due = self._usage.call_begins(entry) or self._wants_review()
        if is_due and call.kind is not calls.Kind.BACKWARD:
            self._review()
        if expected is None and call.kind is calls.Kind.FORWARD:
            expected = self._order.guess(first_read if isinstance(first_read, Extent) else None)
        self._forecast = expected or ()
        self._slots.begin(map(self._source_of, self._forecast))
        self._call, self._learned = call, learned or ()
