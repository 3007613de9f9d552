"""This module counts the zero-copy reads of spilled weights, and warns of a costly one."""

from collections import Counter

from overspill._base.errors import warn
from overspill._base.sizes import format_size
from overspill.policy.weights.cost import CostModel

_SHARE_TO_WARN_OF = 0.1
_LEAST_PASSES = 2
_LEAST_REREAD_SECONDS = 0.005  # in a pass


class ZeroCopyReads:
    def __init__(self, totals: Counter[str]) -> None:
        """`totals` gets the bytes of each operator, for `stats`."""
        self.passes = 0
        self._totals = totals
        self._suspects: Counter[tuple[str, int, bool]] = Counter()
        self._has_warned = False

    def note(self, operator: str, nbytes: int, rows: int = 0, *, is_unproved: bool = False) -> None:
        """Count a read. One that `is_unproved` is by an operator that might do more than read.

        Otherwise the plan chose zero-copy, which then loses time only if many rows read again.
        """
        if nbytes:
            self._totals[operator] += nbytes
            if rows > 1 or is_unproved:
                self._suspects[operator, 1 << rows.bit_length() >> 1, is_unproved] += nbytes

    def restart(self) -> None:
        """Forget what a warning would go by, since the plan has changed."""
        self.passes = 0
        self._suspects.clear()

    def has_suspects(self) -> bool:
        return bool(self._suspects) and self.passes >= _LEAST_PASSES and not self._has_warned

    def judge(self, pass_seconds: float, machine: CostModel) -> None:
        """Warn once of an operator whose reads take more than a tenth of a pass."""
        speed = machine.link_bytes_per_second * machine.zero_copy_efficiency
        costs: dict[tuple[str, bool], tuple[float, int]] = {}
        for (operator, rows, is_unproved), total in self._suspects.items():
            if is_unproved or machine.rereads(rows) > 1:
                seconds, nbytes = costs.get((operator, is_unproved), (0, 0))
                size = total // self.passes
                costs[operator, is_unproved] = (
                    seconds + size * machine.rereads(rows) / speed,
                    nbytes + size,
                )
        self.restart()
        for (operator, is_unproved), (seconds, nbytes) in sorted(
            costs.items(), key=lambda c: -c[1][0]
        ):
            least = max(_SHARE_TO_WARN_OF * pass_seconds, _LEAST_REREAD_SECONDS * (not is_unproved))
            if seconds > least:
                self._has_warned = True
                cause = "It is not known only to read them" if is_unproved else "They fit no slot"
                warn(
                    f"{operator} reads {format_size(nbytes)} of spilled weights zero-copy in each "
                    f"pass, which takes about {min(1, seconds / pass_seconds):.0%} of its time. "
                    f"{cause}, and so they are not prefetched. Results are the same. Raise the "
                    "budget, or name those weights in keep=."
                )
                return
