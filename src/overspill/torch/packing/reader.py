"""Serving reads from packed copies, whoever owns the memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Set
from typing import Any

import torch

from overspill._base.ram import DEFAULT_PINNED_SHARE, read_ram
from overspill.memory.staging import Extent
from overspill.policy.weights import packing
from overspill.policy.weights.cost import Machine, Plan, Profile
from overspill.torch.packing.candidates import Candidates
from overspill.torch.packing.copies import Copies, Member, Memory
from overspill.torch.packing.form import load_codec, warn_unpacked
from overspill.torch.weights.reader import Reader
from overspill.torch.weights.registry import Watched
from overspill.torch.weights.write_tracking import ANY_TIME


class PackedReader(Reader):
    """It starts raw, since only the calls can show whether the link holds them up."""

    _weights: Collection[Watched]

    def _allow_packing(self, memory: Memory) -> None:
        self._memory = memory
        self._copies = Copies(memory, self.target, self.writes)
        self._candidates = Candidates()
        self._has_failed = False
        self._is_review_due = False

    def _source_of(self, extent: Extent) -> Extent:
        copy = self._copies.by_home.get(extent)
        return extent if copy is None else copy.extent

    def _serve(
        self, weight: Watched, tensor: torch.Tensor, extent: Extent, kernel: Callable[..., Any]
    ) -> Any:
        copy = self._copies.by_home.get(extent)
        if copy is None and extent.size == weight.nbytes:
            self._candidates.note_read(weight, tensor.dtype)
        if copy is not None and not self._copies.can_serve(copy, tensor):
            self._retire_stale()
            copy = None
        if copy is None:
            return super()._serve(weight, tensor, extent, kernel)
        if copy.extent.buffer.slow_bytes and self._will_stage(copy.extent, extent):
            self._slots.read(copy.extent, copy.contents, lambda at: self._copies.unpack(copy, at))
        else:
            self._copies.unpack(copy, copy.contents)
        return self._copies.multiply(tensor, kernel)

    def _retire_stale(self) -> None:
        """One write seldom comes alone. The memory is freed between calls."""
        for home, copy in list(self._copies.by_home.items()):
            if not self._copies.is_current(copy):
                self._copies.retire(home)
                self._review_soon()

    def _review_soon(self) -> None:
        self._reviewed, self._is_review_due = {}, True

    def _wants_review(self) -> bool:
        """Asking one copy is cheap, and spares a slow call after a write to every weight."""
        sample = next(iter(self._copies.by_home.values()), None)
        is_stale = sample is not None and not self._copies.is_current(sample)
        return self._is_review_due or is_stale or super()._wants_review()

    def _drop_stale(self) -> None:
        self._retire_stale()
        self._is_review_due = False
        for block in self._copies.stale:
            self._candidates.note_write(block)
        self._keep_only(self._copies.buffers.keys() - self._copies.stale)

    def _with_copies(self, raw: Plan) -> Plan:
        buffers = self._copies.buffers
        resident = {block: buffer.size - buffer.slow_bytes for block, buffer in buffers.items()}
        packed = {block: buffer.size for block, buffer in buffers.items()}
        return Plan(
            {**raw.fast_bytes, **resident}, raw.ring_bytes, packed, self._memory.scratch_bytes
        )

    def _plan_packing(
        self, profile: Profile, now: Plan, raw: Plan, budget: int, machine: Machine, host: int
    ) -> Plan:
        if self._has_failed:
            return raw
        members = self._packable()
        spare_ram = int(read_ram().available * DEFAULT_PINNED_SHARE)
        host = min(host, packing.host_bytes(profile, now) + spare_ram)

        def choose() -> Plan:
            sizes = self._candidates.sizes(members, profile)
            return packing.choose(profile, sizes, raw, budget, machine, host)

        plan = choose()
        if not self.writes.was_quiet() and plan.packed.keys() - now.packed.keys():
            self._reviewed = {}  # so that the next review tries again
            members = {block: members[block] for block in now.packed if block in members}
            plan = choose()
        try:
            with self.target.current():
                if plan.packed:
                    load_codec().check(self.target.device)
                while self._candidates.measure(
                    plan.packed, lambda block: self._copies.packed_size(members[block])
                ):
                    plan = choose()
        except Exception as error:  # Triton may be missing, or lack a compiler
            self._fail(error)
            return raw
        except BaseException:  # Ctrl-C, perhaps while Triton compiles
            self._review_soon()
            raise
        return plan

    def _packable(self) -> dict[int, list[Member]]:
        def may_copy(weight: Watched) -> bool:
            is_steady = weight.extent not in self._slots.not_prefetched
            return is_steady and self.writes.last_write(weight) != ANY_TIME

        return self._candidates.members(list(self._weights), may_copy)

    def _switch_to(self, plan: Plan, move: Callable[[Plan], None]) -> bool:
        """`move` places the homes, and the copies that exist. Return False if packing failed."""
        self._keep_only(plan.packed.keys())
        if plan.scratch_bytes != self._memory.scratch_bytes:
            self._copies.resize_scratch(0)
        if not plan.packed:
            move(plan)
            return True
        reviewed = self._reviewed
        self._review_soon()  # should Ctrl-C leave homes in the slow tier, with no copies
        try:
            move(plan)
            if self.was_put_off:  # the copies would have no room
                return True
            self._pack(plan)
        except Exception as error:
            self._fail(error)
        self._reviewed, self._is_review_due = reviewed, False
        return not self._has_failed

    def _pack(self, plan: Plan) -> None:
        members = self._packable()
        now = self.writes.now()
        self._memory.drain()
        self._copies.resize_scratch(plan.scratch_bytes)
        with self.target.current():
            for block in plan.packed:
                if block in members and block not in self._copies.buffers:
                    self._copies.make(block, members[block], plan.fast_bytes[block], now)
        self._memory.drain()  # any stream may read them next

    def _keep_only(self, blocks: Set[int]) -> None:
        self._slots.stager.cancel()
        self._copies.drop(self._copies.buffers.keys() - blocks)

    def _give_up_copies(self) -> None:
        if self._copies.buffers or self._memory.scratch_bytes:
            self._call = None
            self._review_soon()
            self._keep_only(set())
            self._copies.resize_scratch(0)

    def _fail(self, error: Exception) -> None:
        self._has_failed = True
        warn_unpacked(error, "crosses the link")
