"""This policy decides when a pre-copy migration stops the job to send the rest, or gives up."""

import math
from dataclasses import dataclass, field
from enum import Enum

STEPS_SAMPLED = 3
_MARGIN = 0.8  # While rounds still shrink, a stop must fit this share of the pause.
_STALL_RATIO = 0.9  # A round has stalled if it is at least this share of the one before.
_MAX_STALLS, _MAX_ROUNDS, _MAX_OVERRUNS = 3, 30, 3
_SHARE_OF_A_STEP = 0.25
_ENOUGH_BYTES = 8 << 20

PrecopyDecision = Enum("PrecopyDecision", ["CONTINUE", "STOP", "REFUSE"])


@dataclass
class PrecopyPolicy:
    """The rates that it is given are in bytes a second, and were measured on `sent` bytes."""

    max_pause: float
    rounds: list[int] = field(default_factory=list)  # So many bytes were dirty before each round.
    steps: list[int] = field(default_factory=list)  # So many bytes changed in some single steps.
    overruns: list[float] = field(default_factory=list)  # Abandoned stops took so many seconds.
    needed: float = 0.0  # The last decision expected a pause of so many seconds.
    _stalls: int = 0

    def judge_steps(self, rate: float, sent: float = math.inf) -> PrecopyDecision:
        """Refuse a job if each step writes too much, as a stop must send the last one's pages."""
        if len(self.steps) < STEPS_SAMPLED:
            return PrecopyDecision.CONTINUE
        self.needed = min(self.steps) / rate
        is_too_long = self.needed > self.max_pause
        return _refusal(min(self.steps), sent) if is_too_long else PrecopyDecision.CONTINUE

    def judge_round(
        self, dirty: int, rate: float, fixed: float, sent: float = math.inf
    ) -> PrecopyDecision:
        """Decide after a round has arrived. A pause takes `fixed` seconds besides the sending."""
        self._stalls = self._stalls + 1 if dirty >= _STALL_RATIO * self.rounds[-1] else 0
        self.rounds.append(dirty)
        self.needed = fixed + dirty / rate
        is_last = self._stalls >= _MAX_STALLS or len(self.rounds) > _MAX_ROUNDS
        if len(self.overruns) >= _MAX_OVERRUNS:
            self.needed = max(self.needed, min(self.overruns))
            return _refusal(dirty, sent)
        if self.needed <= self.max_pause * (1 if is_last else _MARGIN):
            return PrecopyDecision.STOP
        return _refusal(dirty, sent) if is_last else PrecopyDecision.CONTINUE

    def producing_seconds(self, step_seconds: float) -> float:
        """Return how long a job may be held between two steps, to keep the connection busy."""
        return min(self.max_pause / 2, _SHARE_OF_A_STEP * step_seconds)


def _refusal(due: int, sent: float) -> PrecopyDecision:
    """Refuse only if the rate is known. The time that a few bytes took is all latency."""
    return PrecopyDecision.REFUSE if sent >= min(due, _ENOUGH_BYTES) else PrecopyDecision.CONTINUE
