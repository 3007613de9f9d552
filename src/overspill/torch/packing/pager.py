"""An offloaded model that may also be served from packed copies."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from overspill.memory.space import Buffer, Resident, Space
from overspill.policy.weights import packing
from overspill.policy.weights.cost import Plan, Profile
from overspill.torch.packing.reader import PackedReader
from overspill.torch.storage import span
from overspill.torch.targets import Target
from overspill.torch.weights.pager import Pager
from overspill.torch.weights.registry import Watched, Weight


class PackingPager(PackedReader, Pager):
    _weights: set[Weight]

    def __init__(self, space: Space, target: Target) -> None:
        Pager.__init__(self, space, target)
        self._allow_packing(space)

    def give_up_copies(self) -> None:
        with self._lock:
            self._give_up_copies()

    def multiply_quickly(
        self, weight: Watched, tensor: torch.Tensor, rows: int, kernel: Callable[..., Any]
    ) -> Any:
        """A resident copy needs no slot, and so need not know which call it is in."""
        copies = self._copies
        if weight.extent in copies.by_home and self._can_watch():
            with self._lock:
                copy = copies.by_home.get(weight.extent)
                if (
                    copy is not None
                    and not copy.extent.buffer.slow_bytes
                    and span(tensor) == weight.nbytes
                    and copies.can_serve(copy, tensor)
                    and self._counts_as_next(weight, tensor, rows)
                ):
                    copies.unpack(copy, copy.contents)
                    return copies.multiply(tensor, kernel)
        return self.multiply(weight, tensor, rows, kernel)

    def _review(self) -> None:
        if self.may_move():
            self._drop_stale()
            self._keep_only(self.homes.buffers.keys())
            super()._review()

    def _placement(self, profile: Profile) -> Plan:
        return self._with_copies(super()._placement(profile))

    def _better_plan(self, profile: Profile, now: Plan) -> Plan | None:
        raw, space, machine = self.plan(profile), self.space, self.machine()
        then = self._plan_packing(profile, now, raw, self.share, machine, space.host_limit)
        if not (now.scratch_bytes or then.packed):
            return self._if_worth_moving(profile, now, raw)
        return then if packing.worth_switching(profile, now, then, machine) else None

    def _adopt_plan(self, plan: Plan) -> None:
        if not self._switch_to(plan, super()._adopt_plan):
            self._adopt_plan(self.plan(self._profile()))

    def _buffers_for(self, plan: Plan) -> dict[Buffer, Resident]:
        raw = replace(plan, fast_bytes={**plan.fast_bytes, **dict.fromkeys(plan.packed, 0)})
        copies = {
            buffer: plan.fast_bytes[block]
            for block, buffer in self._copies.buffers.items()
            if isinstance(buffer, Buffer)
        }
        return {**super()._buffers_for(raw), **copies}
