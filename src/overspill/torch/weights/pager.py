"""One offloaded model at run time: its weights, and the review of their placement."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from contextlib import ExitStack

import torch

from overspill._base.errors import OverspillError, warn
from overspill._base.sizes import GRANULE, MIB, format_size, round_up
from overspill.memory import tracing
from overspill.memory.native import FastTierFullError
from overspill.memory.rearrange import rearrange
from overspill.memory.space import Buffer, Resident, Space
from overspill.policy.weights import placement
from overspill.policy.weights.cost import Access, Machine, Plan, Profile, Use
from overspill.policy.weights.order import Order
from overspill.torch import pointers
from overspill.torch.loading import outside_budget
from overspill.torch.targets import Target, return_freed_memory
from overspill.torch.weights import buffers as homes
from overspill.torch.weights import calls, operators, write_overrides
from overspill.torch.weights.experts import Bank, hottest_pages
from overspill.torch.weights.reader import Reader
from overspill.torch.weights.registry import WEIGHTS, Weight
from overspill.torch.weights.write_tracking import ANY_TIME, FlagTracker


class Pager(Reader):
    """It refers to neither the model nor its tensors, and closes when its last weight dies."""

    def __init__(self, space: Space, target: Target) -> None:
        super().__init__(target, space, FlagTracker())
        self.space = space
        self.share = space.budget
        """The weights' part of the budget."""
        self.homes = homes.Homes(target, self._lock, self._close)
        self._weights: set[Weight] = set()
        self._guess: Profile = {}
        self._process = os.getpid()
        self.replaced_bytes = 0
        """The size of the weights that were replaced, up to the warning of that."""
        self._lost_ring = self._is_traced = False
        self._tracks_writes = target.stages_copies
        self._patches = ExitStack()
        self._patches.enter_context(outside_budget.HOOKS)
        self._patches.enter_context(pointers.WRAPPERS)
        if self._tracks_writes:
            self._patches.enter_context(write_overrides.overrides_on(target.device.type))
            space.exposed = self._exposed_weights

    def machine(self) -> Machine:
        return self.target.machine(self.space)

    def plan(self, profile: Profile) -> Plan:
        if not self.target.can_stage:
            profile = {
                block: Use(use.size, use.priority, Access.UNKNOWN, use.heat)
                for block, use in profile.items()
            }
        return placement.plan_placement(profile, self.share, self.machine, self.space.host_limit)

    def add(self, weight: Weight, home: torch.Tensor) -> None:
        storage = home.untyped_storage()
        WEIGHTS[id(storage)] = weight
        self._weights.add(weight)
        tracing.name(weight.address, weight.nbytes, weight.name, tracing.Kind.WEIGHT)
        self.homes.hold(weight.block)
        remove = weakref.finalize(storage, self._remove, id(storage), weight)
        remove.atexit = False
        self.target.when_left(home, remove)

    def track_writes(self, weight: Weight, contents: torch.Tensor) -> None:
        """Call this once a new weight is filled, and before anything else can see it."""
        if self._tracks_writes:
            FlagTracker.note_write(weight, contents, kept_no_pointer=True)

    def add_bank(self, block: int, count: int, expert_bytes: int) -> None:
        self.banks[block] = Bank(self.homes.buffers[block], count, expert_bytes, self.target.device)

    def start(self, guess: Profile, plan: Plan, products: list[Weight]) -> None:
        """Begin paging, with a guess at the blocks' use and at the order of the products."""
        self._guess = self._reviewed = guess
        self._order = Order([weight.extent for weight in products])
        with self._lock:
            self._adopt_plan(plan)
        self._set_spills(placement.spilled_bytes(guess, plan) > 0)
        self._set_traced(tracing.is_on())

    def weight_bytes(self) -> tuple[int, int]:
        """What all the weights would take, and the least that they can do with."""
        live = self._live_guess()
        return placement.total_size(live), placement.least_budget(live)

    def set_share(self, nbytes: int) -> None:
        """Between calls, and only if `may_move`."""
        whole = self.weight_bytes()[0]
        before, self.share = self.share, nbytes
        if min(before, whole) == min(nbytes, whole) and not (self._lost_ring or self.was_put_off):
            return
        self._lost_ring = False
        self.give_up_copies()
        with self._lock:
            self._call, self._reviewed = None, {}
            self._slots.stager.cancel()
            profile = self._profile() if self._usage.has_seen_reads() else self._live_guess()
            try:
                self._adopt_plan(self.plan(profile))
            except OverspillError as error:
                warn(f"The weights could not make room: {error}.")
            finally:
                self._set_spills(any(weight.buffer.slow_bytes for weight in list(self._weights)))

    def close_ring(self) -> None:
        """Until the next `set_share`, what spills is read in place."""
        with self._lock:
            self._call, self._lost_ring = None, True
            self._slots.stager.cancel()
            self.space.resize_ring(0)

    def may_move(self) -> bool:
        """A GPU page is unmapped for a moment, and there is no gate to keep others off it."""
        return self.target.device.type == "cpu" or calls.others_are_idle()

    def forget_call(self) -> None:
        """Drop what was fetched ahead, which keeps its buffers from being freed."""
        with self._lock:
            self._call = None
            if self.spills:
                self._slots.stager.cancel()

    def give_up_copies(self) -> None:
        """Free the fast memory that no weight's home is in, before the weights move elsewhere."""

    def last_call_bytes(self) -> int:
        """The weight bytes that the latest call read, as far as can be known."""
        unknown = (use.size for use in self._profile().values() if use.access is Access.UNKNOWN)
        return sum(extent.size for extent in set(self._order.trace)) + sum(unknown)

    def _exposed_weights(self) -> dict[str, int]:
        """While all is resident, an exposed address costs nothing."""
        weights = list(self._weights) if self.spills else ()
        exposed = (weight for weight in weights if self.writes.last_write(weight) == ANY_TIME)
        return {f"the weight {weight.name!r}": weight.nbytes for weight in exposed}

    def _profile(self) -> Profile:
        return self._usage.profile(self._live_guess())

    def _live_guess(self) -> Profile:
        return {block: use for block, use in self._guess.items() if block in self.homes.buffers}

    def _review(self) -> None:
        if not self.may_move():
            return
        for bank in self._routed_banks().values():
            reads, hits = bank.collect()
            self.space.expert_reads += reads
            self.space.expert_hits += hits
        profile, plan = self._profile(), None
        if profile != self._reviewed:
            self._reviewed = profile
            plan = self._better_plan(profile, self._placement(profile))
        try:
            self._adopt_plan(plan) if plan else self._follow_the_router()
        except OverspillError as error:
            warn(f"The weights stay where they are, though a better plan was found: {error}.")

    def _routed_banks(self) -> dict[int, Bank]:
        live = self.homes.buffers
        return {
            block: bank for block, bank in self.banks.items() if bank.is_routed and block in live
        }

    def _follow_the_router(self) -> None:
        banks = self._routed_banks().values()
        room = sum(bank.buffer.fast_bytes for bank in banks)
        pages = hottest_pages(banks, room)
        if any(buffer.changes_to(resident) for buffer, resident in pages.items()):
            self._rearrange(pages, self.space.ring_bytes)

    def _placement(self, profile: Profile) -> Plan:
        buffers = dict(self.homes.buffers)
        fast_bytes = {b: buffers[b].fast_bytes if b in buffers else 0 for b in profile}
        return Plan(fast_bytes, self.space.ring_bytes)

    def _better_plan(self, profile: Profile, now: Plan) -> Plan | None:
        return self._if_worth_moving(profile, now, self.plan(profile))

    def _if_worth_moving(self, profile: Profile, now: Plan, then: Plan) -> Plan | None:
        is_worth = placement.worth_moving(profile, now, then, self.share, self.machine())
        return then if is_worth else None

    def _buffers_for(self, plan: Plan) -> dict[Buffer, Resident]:
        """The plan says how much of the experts is resident, and the router which."""
        buffers, banks = dict(self.homes.buffers), self._routed_banks()
        banks = {block: banks[block] for block in banks if block not in plan.packed}
        starts = {buffers[b]: fast for b, fast in plan.fast_bytes.items() if b in buffers}
        room = sum(plan.fast_bytes.get(block, 0) for block in banks)
        return {**starts, **hottest_pages(banks.values(), room)}

    def _adopt_plan(self, plan: Plan) -> None:
        self._rearrange(self._buffers_for(plan), plan.ring_bytes)

    def _rearrange(self, resident: Mapping[Buffer, Resident], ring_bytes: int) -> None:
        try:
            try:
                is_done = rearrange(self.space, resident, ring_bytes, self.may_move)
            except FastTierFullError:
                return_freed_memory(self.target.device)
                is_done = rearrange(self.space, resident, ring_bytes, self.may_move)
            self.was_put_off = not is_done
            if self.was_put_off:
                self._reviewed = {}
        finally:
            spilled = (w.nbytes for w in list(self._weights) if w.buffer.slow_bytes)
            self.space.set_stray_limit(round_up(max(spilled, default=0), GRANULE) + GRANULE)

    def _remove(self, key: int, weight: Weight) -> None:
        if os.getpid() != self._process:
            return
        WEIGHTS.pop(key, None)
        self._weights.discard(weight)
        self.homes.let_go(weight.block)
        if weight.owner is not None and weight.owner() is not None:
            self._note_replaced(weight)

    def _note_replaced(self, weight: Weight) -> None:
        outside_budget.note_change(weight.nbytes)
        if self.replaced_bytes < MIB:
            self.replaced_bytes += weight.nbytes
            if self.replaced_bytes >= MIB:
                warn(
                    f"The weight {weight.name!r} was replaced by a new tensor or moved to shared "
                    f"memory, so {format_size(self.replaced_bytes)} of weights has left the budget "
                    "so far. To page new tensors, call overspill.offload on the model again."
                )

    def _set_spills(self, spills: bool) -> None:
        if spills != self.spills:
            self.spills = spills
            self._watch(spills, experts=bool(self.banks))

    def _set_traced(self, is_traced: bool) -> None:
        """A trace shows the uses of a model that fits too, with nothing planned for it."""
        if is_traced != self._is_traced:
            self._is_traced = is_traced
            self._watch(is_traced, experts=True)

    def _watch(self, watches: bool, *, experts: bool) -> None:
        change = operators.watch if watches else operators.unwatch
        change(self.target.device.type)
        if experts:
            change(self.target.device.type, experts=True)

    def _close(self) -> None:
        self._set_spills(False)
        self._set_traced(False)
        self.space.close()
        self.space.exposed = dict
        self._patches.close()
