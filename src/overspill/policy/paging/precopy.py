"""When a job that is being copied should stop for the rest, and when it never can."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

STEPS_SAMPLED = 3
_MARGIN = 0.8
_SHRINKS = 0.9
_MOST_STALLS, _MOST_ROUNDS, _MOST_OVERRUNS = 3, 30, 3
_SHARE_OF_A_STEP = 0.25
_ENOUGH_BYTES = 8 << 20


class Verdict(Enum):
    GO_ON = auto()
    STOP = auto()
    REFUSE = auto()


@dataclass
class Precopy:
    max_pause: float
    rounds: list[int] = field(default_factory=list)
    """The dirty bytes at the start of each."""
    steps: list[int] = field(default_factory=list)
    """The bytes that some single steps changed."""
    needed: float = 0.0
    """The pause that the last verdict reckoned with."""
    _stalls: int = 0
    _overruns: list[float] = field(default_factory=list)

    def judge_steps(self, rate: float, sent: float = math.inf) -> Verdict:
        """Pages leave only between steps, so the last step's writes are always left to send.

        The rate was measured on `sent` bytes.
        """
        if len(self.steps) < STEPS_SAMPLED:
            return Verdict.GO_ON
        self.needed = min(self.steps) / rate
        return _refusal(min(self.steps), sent) if self.needed > self.max_pause else Verdict.GO_ON

    def judge_round(self, dirty: int, rate: float, fixed: float, sent: float = math.inf) -> Verdict:
        """All of a round has arrived. A pause takes `fixed` seconds besides sending."""
        self._stalls = self._stalls + 1 if dirty >= _SHRINKS * self.rounds[-1] else 0
        self.rounds.append(dirty)
        self.needed = fixed + dirty / rate
        is_last = self._stalls >= _MOST_STALLS or len(self.rounds) > _MOST_ROUNDS
        if len(self._overruns) >= _MOST_OVERRUNS:
            self.needed = max(self.needed, min(self._overruns))
            return _refusal(dirty, sent)
        if self.needed <= self.max_pause * (1 if is_last else _MARGIN):
            return Verdict.STOP
        return _refusal(dirty, sent) if is_last else Verdict.GO_ON

    def overran(self, seconds: float) -> None:
        """A stop was given up, and would have taken so long."""
        self._overruns.append(seconds)

    def feeding_seconds(self, step_seconds: float) -> float:
        """How long a job may be held between two steps, to keep the connection busy."""
        return min(self.max_pause / 2, _SHARE_OF_A_STEP * step_seconds)


def _refusal(due: int, sent: float) -> Verdict:
    """The time that a few bytes took is all latency, and says nothing of how long many take."""
    return Verdict.REFUSE if sent >= min(due, _ENOUGH_BYTES) else Verdict.GO_ON
