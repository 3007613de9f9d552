"""The planner under `overspill run`, when it may also serve weights from packed copies."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from overspill.memory.interposed import GuestSpace, Page, Span
from overspill.policy.weights import packing
from overspill.policy.weights.cost import Plan, Profile
from overspill.torch.loading.storages import Source
from overspill.torch.packing.reader import PackedReader
from overspill.torch.targets import Target
from overspill.torch.weights import calls
from overspill.torch.weights.interposed_pager import MACHINE, Adopted, GuestPager

_MOST_OF_HOST_LIMIT = 3 / 4  # the rest is for what the program allocates next
_GIVING_WAY_AT = 7 / 8


class PackingGuest(PackedReader, GuestPager):
    _weights: set[Adopted]

    def __init__(
        self, space: GuestSpace, target: Target, on_calm: Callable[[], None], host_limit: int
    ) -> None:
        GuestPager.__init__(self, space, target, on_calm)
        self._allow_packing(space)
        self._host_limit = host_limit
        self._process = os.getpid()

    def _make_blocks(self, taken: Sequence[tuple[Source, Adopted]]) -> None:
        if taken:  # the first plan for a new set of weights is raw
            self._give_up_copies()
        super()._make_blocks(taken)

    def _note_death(self, key: int, weight: Adopted) -> None:
        """The program may be making room for another model, so its copies go now if they can."""
        super()._note_death(key, weight)
        is_packed = weight.block in self._copies.buffers and os.getpid() == self._process
        is_quiet = is_packed and calls.others_are_idle() and not self.target.is_capturing()
        if is_quiet and not self._lock.locked():
            with self._lock:
                self._give_up_copies()

    def _bury(self) -> None:
        dead = list(self._dead)
        if not self._weights or any(weight.block in self._copies.buffers for weight in dead):
            self._give_up_copies()
        self._candidates.forget(dead)
        super()._bury()

    def _keep_room(self) -> None:
        if self.space.account.spilled_bytes > self._host_limit * _GIVING_WAY_AT:
            self._give_up_copies()
        super()._keep_room()

    def _review(self) -> None:
        self._bury()
        self._drop_stale()
        super()._review()

    def _placement(self) -> Plan:
        return self._with_copies(super()._placement())

    def _improve(self, profile: Profile, now: Plan, raw: Plan, share: int) -> None:
        if not calls.others_are_idle():  # draining would spoil a capture in another thread
            if not now.packed:
                self._copies.resize_scratch(0)
                super()._improve(profile, now, raw, share)
            self._reviewed = {}  # so that the next review tries again
            return
        others = self.space.account.spilled_bytes - packing.host_bytes(profile, now)
        host = int(self._host_limit * _MOST_OF_HOST_LIMIT) - others
        then = self._plan_packing(profile, now, raw, share, MACHINE, host)
        if not (now.scratch_bytes or then.packed):
            super()._improve(profile, now, raw, share)
        elif packing.worth_switching(profile, now, then, MACHINE):
            is_done = self._switch_to(then, self._carry_out)
            # New copies are born wherever there was room.
            self._carry_out(then) if is_done else self._switch_to(raw, self._carry_out)

    def _pages_for(self, plan: Plan) -> Mapping[Page, bool]:
        raw = replace(plan, fast_bytes={**plan.fast_bytes, **dict.fromkeys(plan.packed, 0)})
        spill = dict(super()._pages_for(raw))
        for block, copy in self._copies.buffers.items():
            if isinstance(copy, Span):
                spill |= Page.beyond(copy.pages, plan.fast_bytes[block])
        return spill
