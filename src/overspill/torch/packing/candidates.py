"""Which blocks could be packed, and how small they would be."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import torch

from overspill._base.sizes import GRANULE, round_up
from overspill.policy.weights.cost import Profile
from overspill.torch.packing.copies import Member
from overspill.torch.packing.form import FORMS
from overspill.torch.weights.registry import Watched

_WRITES_BEFORE_GIVING_UP = 3


class Candidates:
    def __init__(self) -> None:
        self._read_whole: dict[Watched, torch.dtype] = {}
        self._sizes: dict[int, int] = {}
        self._writes: Counter[int] = Counter()

    def note_read(self, weight: Watched, dtype: torch.dtype) -> None:
        """A product read all of the weight."""
        self._read_whole[weight] = dtype

    def note_write(self, block: int) -> None:
        """A merge is worth packing again for, and training is not."""
        self._writes[block] += 1
        self._sizes.pop(block, None)

    def forget(self, weights: Iterable[Watched]) -> None:
        for weight in weights:
            self._read_whole.pop(weight, None)

    def members(
        self, weights: Iterable[Watched], may_copy: Callable[[Watched], bool]
    ) -> dict[int, list[Member]]:
        """By block, where all of its weights can be packed."""
        blocks: dict[int, list[Member]] = {}
        for weight in sorted(weights, key=lambda weight: weight.address):
            member = Member(weight, self._read_whole.get(weight, torch.uint8))
            blocks.setdefault(weight.block, []).append(member)
        return {
            block: members
            for block, members in blocks.items()
            if self._writes[block] < _WRITES_BEFORE_GIVING_UP
            and all(dtype in FORMS and may_copy(weight) for weight, dtype in members)
        }

    def sizes(self, members: Mapping[int, list[Member]], profile: Profile) -> dict[int, int]:
        """As measured, or else the least that they could be."""
        return {
            block: self._sizes.get(block) or _least_size(members[block])
            for block in profile
            if block in members
        }

    def measure(self, blocks: Iterable[int], size_of: Callable[[int], int]) -> bool:
        """Return whether any was not measured before."""
        new = [block for block in blocks if block not in self._sizes]
        self._sizes |= {block: size_of(block) for block in new}
        return bool(new)


def _least_size(members: Iterable[Member]) -> int:
    return round_up(sum(FORMS[dtype].packed_bytes(w.nbytes, 0) for w, dtype in members), GRANULE)
