"""This module detects pages that thrash between the CPU and the GPU, and keeps them on the host.

A cycle is a phase of the GPU's uses and the phase of the CPU's that follows. Nobody knows how often
a kernel reads a page, so the clock judges whether keeping it on the host was right.
"""

from collections.abc import Collection, Set
from dataclasses import dataclass, field

_FIRST_THRESHOLD, _BACKOFF = 3, 4
_SHARE_OF_MOVES = 1 / 4  # If moves take less of a cycle's time, there is little to win.
_SLOWDOWN, _MOST_SLOW_CYCLES = 1.5, 2


@dataclass(slots=True)
class _Cycle:
    began: float
    uses: int = 0
    seconds: float | None = None  # Once the CPU's phase begins, this is the GPU's, with the moves.
    moving_seconds: float = 0.0
    promoted: set[int] = field(default_factory=set)
    thrashed: set[int] = field(default_factory=set)


class ThrashingDetector:
    def __init__(self) -> None:
        self.kept_on_host: Set[int] = frozenset()
        self._cycle: _Cycle | None = None
        self._last_thrashing = _Cycle(0.0)
        self._threshold = _FIRST_THRESHOLD
        self._thrashing_cycles = self._slow_cycles = 0

    def note_gpu_use(self, now: float) -> None:
        if self._cycle is not None and self._cycle.seconds is not None:
            self._judge(self._cycle, self._cycle.seconds)
            self._cycle = None
        self._cycle = self._cycle or _Cycle(now)
        self._cycle.uses += 1
        if self.kept_on_host and self._cycle.uses > 2 * self._last_thrashing.uses + 2:
            self._release()  # The CPU has stopped using the pages.

    def note_promotion(self, pages: Collection[int], seconds: float) -> None:
        if self._cycle is not None and pages:
            self._cycle.promoted.update(pages)
            self._cycle.moving_seconds += seconds

    def note_cpu_use(self, now: float, evicted: Collection[int], seconds: float) -> None:
        """Record that the GPU's work was done at `now`, and that evicting then took `seconds`."""
        if cycle := self._cycle:
            before = now - cycle.began if cycle.seconds is None else cycle.seconds
            cycle.seconds = before + seconds
            cycle.moving_seconds += seconds
            cycle.thrashed.update(cycle.promoted.intersection(evicted))

    def _judge(self, cycle: _Cycle, seconds: float) -> None:
        if cycle.thrashed and cycle.moving_seconds >= _SHARE_OF_MOVES * seconds:
            self._thrashing_cycles, self._last_thrashing = self._thrashing_cycles + 1, cycle
            if self._thrashing_cycles >= self._threshold:
                self.kept_on_host |= cycle.thrashed
        elif self.kept_on_host:
            is_slower = seconds > _SLOWDOWN * (self._last_thrashing.seconds or 0)
            self._slow_cycles = self._slow_cycles + 1 if is_slower else 0
            if self._slow_cycles >= _MOST_SLOW_CYCLES:
                self._release()
        else:
            self._thrashing_cycles = 0

    def _release(self) -> None:
        self.kept_on_host = frozenset()
        self._thrashing_cycles = self._slow_cycles = 0
        self._threshold *= _BACKOFF
