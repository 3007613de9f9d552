"""Turning the reads that were seen into a profile for the planner."""

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from overspill.policy.cost import PREFILL_ROWS, Access, Profile, Use
from overspill.policy.layout import Block

_REVIEW_PERIOD = 64
_COLDEST = 2.0**-10
_UNSEEN_HEAT = 0.5  # it may be read by an operator that we do not watch, or never


@dataclass(slots=True)
class _Seen:
    read: float = 0
    operand: int = 0
    rows: int = 1


class Usage:
    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}
        self._calls: Counter[Hashable] = Counter()
        self._most_repeats = 0
        self._settled = False

    def product(self, block: int, nbytes: int, rows: int) -> None:
        seen = self._seen.get(block) or self._seen.setdefault(block, _Seen())
        seen.read += nbytes
        seen.operand = max(seen.operand, nbytes)
        seen.rows = max(seen.rows, rows)

    def lookup(self, block: int, nbytes: int) -> None:
        self._seen.setdefault(block, _Seen()).read += nbytes

    def call_begins(self, entry: Hashable) -> bool:
        """Count a call, and say whether the placement is due for review.

        That is when some kind of call repeats for the first, second, fourth... time, and then at
        a steady period. Waiting for a repeat means an encoder is not judged without its decoder.
        """
        repeats = self._calls[entry]
        self._calls[entry] += 1
        if repeats <= self._most_repeats:
            return False
        self._most_repeats = repeats
        if repeats < _REVIEW_PERIOD:
            return not self._settled and repeats.bit_count() == 1
        self._settled, self._most_repeats = True, 0
        self._calls.clear()
        for seen in self._seen.values():
            seen.read /= 2  # an earlier phase fades
        return True

    def profile(self, guess: Profile) -> dict[int, Use]:
        """Correct `guess` by what was seen, coarsely enough that steady use gives one answer."""
        seen = {block: reads for block, reads in self._seen.items() if block in guess}
        heats = {block: reads.read / guess[block].size for block, reads in seen.items()}
        products = [heats[block] for block, reads in seen.items() if reads.operand]
        typical = max(1.0, statistics.median(products or [self._most_repeats]))
        profile = {
            block: replace(
                guess[block],
                access=Access.PRODUCT if reads.operand else Access.LOOKUP,
                heat=_power_of_two(max(_COLDEST, heats[block] / typical)),
                operand=reads.operand,
                rows=int(_power_of_two(reads.rows)),
            )
            for block, reads in seen.items()
        }
        for block, use in guess.items():
            if block not in profile:
                heat = min(use.heat, _UNSEEN_HEAT)
                profile[block] = Use(use.size, use.priority, Access.UNKNOWN, heat)
        return profile


def guess_use(block: Block, weights: Sequence[tuple[int, Access]]) -> Use:
    """What to expect of a block before any call, from its weights' sizes and likely access."""
    operands = [size for size, access in weights if access is Access.PRODUCT]
    if operands:
        return Use(block.size, block.priority, Access.PRODUCT, 1.0, max(operands), PREFILL_ROWS)
    if all(access is Access.LOOKUP for _, access in weights):
        return Use(block.size, block.priority, Access.LOOKUP, _COLDEST)
    return Use(block.size, block.priority, Access.UNKNOWN)


def _power_of_two(value: float) -> float:
    return 2.0 ** round(math.log2(value))
