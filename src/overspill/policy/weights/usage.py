"""This module counts how passes access each block, and turns that into a profile to plan for."""

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from overspill.policy.weights.cost import PREFILL_ROWS, BlockUse, Profile, WeightAccess
from overspill.policy.weights.layout import WeightBlock

_REPLAN_PERIOD = 64
_STREAK = 8  # passes in a row; bringing their blocks in costs about as much as they have lost
_IDLE_PASSES = 2
_COLDEST = 2.0**-10
_UNSEEN_HEAT = 0.5  # it may be read by an operator that we do not watch, or never
_WAITING_HEAT = 1 / 8  # of a model that has not run yet


@dataclass(slots=True)
class _AccessCounts:
    read: float = 0
    passes: float = 0
    last_pass: int = -1
    operand: int = 0
    rows: int = 1
    fewest_rows: float = math.inf
    fewest_rows_before: float = math.inf  # in the period before this one


class AccessTracker:
    def __init__(self) -> None:
        self.expects_decoding = False
        """If this is true, single rows are expected until the first replan period has ended."""
        self._seen: dict[int, _AccessCounts] = {}
        self._passes: Counter[Hashable] = Counter()
        self._most_repeats = 0
        self._settled = False
        self._pass_number = self._streak = 0
        self._entry: Hashable = None

    def gemm(self, block: int, nbytes: int, rows: int) -> None:
        seen = self._seen.get(block) or self._seen.setdefault(block, _AccessCounts())
        seen.read += nbytes
        seen.passes += seen.last_pass != self._pass_number
        seen.last_pass = self._pass_number
        if nbytes > seen.operand or not seen.fewest_rows <= rows <= seen.rows:
            seen.operand = max(seen.operand, nbytes)
            seen.rows = max(seen.rows, rows)
            seen.fewest_rows = min(seen.fewest_rows, rows)

    def widen(self, block: int, nbytes: int) -> None:
        """Note that staging one of the block's reads takes so many bytes of slots at once."""
        seen = self._seen.setdefault(block, _AccessCounts())
        seen.operand = max(seen.operand, nbytes)

    def lookup(self, block: int, nbytes: int) -> None:
        self._seen.setdefault(block, _AccessCounts()).read += nbytes

    def has_run(self) -> bool:
        """Return whether a read was seen, or a whole pass showed that none can be."""
        return bool(self._seen) or self._pass_number > 1

    def pass_begins(self, entry: Hashable) -> bool:
        """Count a pass, and return whether a replan is due.

        That is when some kind of pass repeats for the first, second, fourth... time, and then at
        a steady period. Waiting for a repeat means an encoder is not judged without its decoder.
        It is also due when one model has taken over from another.
        """
        self._pass_number += 1
        self._streak = self._streak + 1 if entry == self._entry else 0
        self._entry = entry
        has_taken_over = self._streak == _STREAK and self._cool_idle_blocks()
        return self._is_due(entry) or has_taken_over

    def _cool_idle_blocks(self) -> bool:
        """Cool the blocks that the streak did not read, and return whether any was too hot."""
        start = self._pass_number - _STREAK
        idle = [seen for seen in self._seen.values() if seen.passes and seen.last_pass < start]
        factor = max((seen.passes for seen in idle), default=0) / _IDLE_PASSES
        for seen in idle if factor > 1 else ():
            seen.read, seen.passes = seen.read / factor, seen.passes / factor
        return factor > 1

    def _is_due(self, entry: Hashable) -> bool:
        repeats = self._passes[entry]
        self._passes[entry] += 1
        if repeats <= self._most_repeats:
            return False
        self._most_repeats = repeats
        if repeats < _REPLAN_PERIOD:
            return not self._settled and repeats.bit_count() == 1
        self._settled, self._most_repeats, self.expects_decoding = True, 0, False
        self._passes.clear()
        for seen in self._seen.values():
            seen.read, seen.passes = seen.read / 2, seen.passes / 2  # an earlier phase fades
            seen.fewest_rows_before, seen.fewest_rows = seen.fewest_rows, math.inf
        return True

    def profile(self, guess: Profile) -> dict[int, BlockUse]:
        """Correct `guess` by what was seen, coarsely enough that steady use gives one answer."""
        seen = {block: reads for block, reads in self._seen.items() if block in guess}
        heats = {block: reads.read / guess[block].size for block, reads in seen.items()}
        gemm_heats = [heats[block] for block, reads in seen.items() if reads.operand]
        typical = max(1.0, statistics.median(gemm_heats or [self._most_repeats]))
        profile = {}
        for block, reads in seen.items():
            fewest_rows = min(reads.fewest_rows, reads.fewest_rows_before, reads.rows)
            profile[block] = replace(
                guess[block],
                access=WeightAccess.GEMM if reads.operand else WeightAccess.LOOKUP,
                heat=_power_of_two(max(_COLDEST, heats[block] / typical)),
                operand=reads.operand,
                rows=int(_power_of_two(reads.rows)),
                fewest_rows=1 if self.expects_decoding else int(_power_of_two(fewest_rows)),
            )
        have_run = {use.model for use in profile.values()}
        for block, use in guess.items():
            if have_run and use.model not in have_run:
                profile[block] = replace(use, heat=min(use.heat, _WAITING_HEAT))
            elif block not in profile:
                unseen = BlockUse(use.size, use.priority, WeightAccess.UNKNOWN, model=use.model)
                profile[block] = replace(unseen, heat=min(use.heat, _UNSEEN_HEAT))
        return profile


def guess_use(block: WeightBlock, weights: Sequence[tuple[int, WeightAccess]]) -> BlockUse:
    """Return what to expect of a block before any pass, from its weights' sizes and access."""
    operands = [size for size, access in weights if access is WeightAccess.GEMM]
    size, priority = block.size, block.priority
    if operands:
        return BlockUse(size, priority, WeightAccess.GEMM, 1.0, max(operands), PREFILL_ROWS)
    if all(access is WeightAccess.LOOKUP for _, access in weights):
        return BlockUse(size, priority, WeightAccess.LOOKUP, _COLDEST)
    return BlockUse(size, priority, WeightAccess.UNKNOWN)


def _power_of_two(value: float) -> float:
    return 2.0 ** round(math.log2(value))
