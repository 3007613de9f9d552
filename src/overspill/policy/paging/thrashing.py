"""Noticing that the CPU and the GPU take turns on the same pages, which then stay on the host.

A round is a turn of the GPU's and the turn of the CPU's that follows. Nobody knows how often a
kernel reads a page, so whether staying was right is judged by the clock.
"""

from collections.abc import Collection, Set
from dataclasses import dataclass, field

_ROUNDS = 3
_SHARE_OF_MOVES = 1 / 4  # of a round's time, below which there is little to win
_SLOWER, _STRIKES = 1.5, 2
_PATIENCE_FACTOR = 4


@dataclass(slots=True)
class _Round:
    began: float
    uses: int = 0
    seconds: float | None = None
    """The GPU's turn, and the moves that end it. None until the CPU's turn has begun."""
    moving_seconds: float = 0.0
    came: set[int] = field(default_factory=set)
    bounced: set[int] = field(default_factory=set)


class Guard:
    """For one array."""

    def __init__(self) -> None:
        self.staying: Set[int] = frozenset()
        self._round: _Round | None = None
        self._last_with_moves = _Round(0.0)
        self._patience = _ROUNDS
        self._bounces = self._strikes = 0

    def gpu_uses(self, now: float) -> None:
        if self._round is not None and self._round.seconds is not None:
            self._judge(self._round, self._round.seconds)
            self._round = None
        self._round = self._round or _Round(now)
        self._round.uses += 1
        if self.staying and self._round.uses > 2 * self._last_with_moves.uses + 2:
            self._let_go()  # the CPU has lost interest

    def came(self, pages: Collection[int], seconds: float) -> None:
        if self._round is not None and pages:
            self._round.came.update(pages)
            self._round.moving_seconds += seconds

    def cpu_uses(self, now: float, left: Collection[int], seconds: float) -> None:
        """At `now` the GPU's work was done. Then pages `left` the GPU, which took `seconds`."""
        if (this := self._round) is None:
            return
        this.seconds = (now - this.began if this.seconds is None else this.seconds) + seconds
        this.moving_seconds += seconds
        this.bounced.update(this.came.intersection(left))

    def _judge(self, this: _Round, seconds: float) -> None:
        if this.bounced and this.moving_seconds >= _SHARE_OF_MOVES * seconds:
            self._bounces, self._last_with_moves = self._bounces + 1, this
            if self._bounces >= self._patience:
                self.staying = self.staying | this.bounced
        elif self.staying:
            is_slower = seconds > _SLOWER * (self._last_with_moves.seconds or 0)
            self._strikes = self._strikes + 1 if is_slower else 0
            if self._strikes >= _STRIKES:
                self._let_go()
        else:
            self._bounces = 0

    def _let_go(self) -> None:
        self.staying = frozenset()
        self._bounces = self._strikes = 0
        self._patience *= _PATIENCE_FACTOR
