"""One offloaded model at run time: watch its reads, stage them, and review the placement."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from overspill._errors import OverspillError, warn
from overspill._sizes import MIB, round_up
from overspill.memory.rearrange import rearrange
from overspill.memory.space import Space
from overspill.memory.staging import Extent
from overspill.policy import placement
from overspill.policy.cost import Access, Machine, Plan, Profile, Use
from overspill.policy.layout import GRANULE
from overspill.policy.order import Order
from overspill.policy.usage import Usage
from overspill.torch import calls, homes, operators
from overspill.torch.slots import Slots
from overspill.torch.storage import span
from overspill.torch.targets import Target
from overspill.torch.weights import WEIGHTS, Weight


class Pager:
    """It refers to neither the model nor its tensors, and closes when its last weight dies."""

    def __init__(self, space: Space, target: Target) -> None:
        self.space = space
        self.target = target
        self._lock = threading.Lock()
        self.homes = homes.Homes(target, self._lock, self._close)
        self._weights: set[Weight] = set()
        self._slots = Slots(space, target, lambda: list(self._weights))
        self._guess: Profile = {}
        self._usage = Usage()
        self._order: Order[Extent] = Order([])
        self._reviewed: Profile = {}
        self._call: calls.Call | None = None
        self._user: int | None = None  # the thread whose operator has the lock
        self._process = os.getpid()
        self._warned_of_replacement = False
        self.spills = False

    def machine(self) -> Machine:
        return self.target.machine(self.space)

    def plan(self, profile: Profile) -> Plan:
        if not self.target.can_stage:
            profile = {
                block: Use(use.size, use.priority, Access.UNKNOWN, use.heat)
                for block, use in profile.items()
            }
        limits = self.space
        return placement.plan_placement(profile, limits.budget, self.machine, limits.host_limit)

    def add(self, weight: Weight, storage: torch.UntypedStorage) -> None:
        WEIGHTS[id(storage)] = weight
        self._weights.add(weight)
        self.homes.hold(weight.block)
        weakref.finalize(storage, self._remove, id(storage), weight).atexit = False

    def start(self, guess: Profile, plan: Plan, products: list[Weight]) -> None:
        """Begin paging, with a guess at the blocks' use and at the order of the products."""
        self._guess = self._reviewed = guess
        self._order = Order([Extent(w.buffer, w.offset, w.nbytes) for w in products])
        with self._lock:
            self._adopt_plan(plan)
        if placement.spilled_bytes(guess, plan):
            self.spills = True
            operators.watch(self.target.device.type)

    def forget_call(self) -> None:
        """Drop what was fetched ahead, which keeps its buffers from being freed."""
        with self._lock:
            self._call = None
            if self.spills:
                self._slots.stager.cancel()

    def last_call_bytes(self) -> int:
        """The weight bytes that the latest call read, as far as can be known."""
        unknown = (use.size for use in self._profile().values() if use.access is Access.UNKNOWN)
        return sum(extent.size for extent in set(self._order.trace)) + sum(unknown)

    def multiply(
        self, weight: Weight, tensor: torch.Tensor, rows: int, kernel: Callable[..., Any]
    ) -> Any:
        """Return `kernel(tensor)`, where `tensor` is a view of `weight`."""
        offset = int(tensor.storage_offset()) * tensor.itemsize
        extent = Extent(weight.buffer, weight.offset + offset, span(tensor))
        if offset + extent.size > weight.nbytes or not self._can_watch():
            return kernel(tensor)
        return self._in_turn(self._multiply, weight, tensor, extent, rows, kernel)

    def look_up(self, weight: Weight, nbytes: int) -> None:
        if self._can_watch():
            self._in_turn(self._look_up, weight, nbytes)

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
        homes.collect_all()
        return result

    def _multiply(
        self,
        weight: Weight,
        tensor: torch.Tensor,
        extent: Extent,
        rows: int,
        kernel: Callable[..., Any],
    ) -> Any:
        self._follow_call(extent)
        self._usage.product(weight.block, extent.size, rows)
        self._order.record(extent)
        stager = self._slots.stager
        if not stager.wants(extent):
            return kernel(tensor)
        if not stager.expects_more():
            stager.expect(self._order.after(extent))
        return self._slots.run(weight, tensor, extent, kernel)

    def _look_up(self, weight: Weight, nbytes: int) -> None:
        self._follow_call(weight.address)
        self._usage.lookup(weight.block, nbytes)

    def _follow_call(self, first_read: Extent | int) -> None:
        call = calls.current_call()
        if call == self._call:
            return
        self._slots.stager.cancel()
        entry = (first_read, call.kind)
        expected = self._order.begin(entry)
        if self._usage.call_begins(entry) and call.kind is not calls.Kind.BACKWARD:
            self._review()
        if expected is None and call.kind is calls.Kind.FORWARD:
            expected = self._order.guess(first_read if isinstance(first_read, Extent) else None)
        self._slots.begin(expected or ())
        self._call = call

    def _profile(self) -> Profile:
        live = {block: use for block, use in self._guess.items() if block in self.homes.buffers}
        return self._usage.profile(live)

    def _review(self) -> None:
        buffers, profile = dict(self.homes.buffers), self._profile()
        if profile == self._reviewed or not self._may_move():
            return
        self._reviewed = profile
        fast_bytes = {block: buffers[block].size - buffers[block].slow_bytes for block in profile}
        now, then = Plan(fast_bytes, self.space.ring_bytes), self.plan(profile)
        if placement.worth_moving(profile, now, then, self.space.budget, self.machine()):
            try:
                self._adopt_plan(then)
            except OverspillError as error:
                warn(f"The weights stay where they are, though a better plan was found: {error}.")

    def _may_move(self) -> bool:
        """A GPU page is unmapped for a moment, and there is no gate to keep others off it."""
        return self.target.device.type == "cpu" or calls.others_are_idle()

    def _adopt_plan(self, plan: Plan) -> None:
        buffers = dict(self.homes.buffers)
        wanted = {
            buffers[block]: fast for block, fast in plan.fast_bytes.items() if block in buffers
        }
        try:
            rearrange(self.space, wanted, plan.ring_bytes, self._may_move)
        finally:
            spilled = (w.nbytes for w in list(self._weights) if w.buffer.slow_bytes)
            self.space.set_stray_limit(round_up(max(spilled, default=0), GRANULE) + GRANULE)
        self._slots.mark_all(self.target.stream())

    def _remove(self, key: int, weight: Weight) -> None:
        if os.getpid() != self._process:
            return
        WEIGHTS.pop(key, None)
        self._weights.discard(weight)
        self.homes.let_go(weight.block)
        replaced = weight.owner is not None and weight.owner() is not None
        if replaced and weight.nbytes >= MIB and not self._warned_of_replacement:
            self._warned_of_replacement = True
            warn(
                f"The weight {weight.name!r} was replaced by a new tensor, which is outside the "
                "budget. Call overspill.offload on the model again to page it."
            )

    def _close(self) -> None:
        if self.spills:
            self.spills = False
            operators.unwatch(self.target.device.type)
        self.space.close()
