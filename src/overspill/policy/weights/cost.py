"""The cost model: how long a call takes under a placement."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from overspill._base.sizes import GRANULE
from overspill.policy.weights.layout import Priority

PREFILL_ROWS = 1024
"""A placement must serve a call of this many rows even if none has been seen yet."""

_MOST_STEPS_PER_BLOCK = 16


class Access(Enum):
    GEMM = "gemm"
    """An operand of a matrix product or a convolution, which can be staged."""
    LOOKUP = "lookup"
    """An embedding table, of which a call reads a few rows."""
    UNKNOWN = "unknown"
    """Read by another operator, or not at all."""


@dataclass(frozen=True, slots=True)
class Use:
    """How a call uses one block."""

    size: int
    priority: Priority
    access: Access
    heat: float = 1.0
    """How often each byte is read, against a typical block."""
    operand: int = 0
    """The most bytes that one product reads."""
    rows: int = 1
    """How many rows a product multiplies by them."""
    fewest_rows: int = 1
    """The same, in the lightest of recent calls."""
    model: int = 0
    """Which of those that share the budget. Each has calls of its own."""
    raw_size: int = 0
    """What it unpacks to, if it stands for a packed copy."""

    @property
    def is_reread(self) -> bool:
        """If it is read in place. Unpacking reads each byte once."""
        return self.access is Access.GEMM and not self.raw_size


Profile = Mapping[int, Use]
"""By block, in the order of use."""


@dataclass(frozen=True, slots=True)
class Plan:
    fast_bytes: Mapping[int, int]
    """By block: how much of it, from its start, is resident."""
    ring_bytes: int = 0
    packed: Mapping[int, int] = field(default_factory=dict)
    """By block: the size of its packed copy. `fast_bytes` is then of that copy, and the raw home
    is all in the slow tier."""
    scratch_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Machine:
    link_bytes_per_second: float
    fast_bytes_per_second: float
    fetch_seconds: float
    """What starting one fetch costs."""
    in_place_efficiency: float
    """The share of the link's speed that a kernel reaches when it reads in place."""
    rows_per_pass: float
    """A product in place reads its operand once more for each so many rows."""
    ring_margin: int
    """What the ring needs beyond an operand's own bytes."""
    row_bytes_per_second: float = 4e14
    """A call's arithmetic, in its products' rows times their operands' bytes. They alone run half
    as fast again."""
    launch_seconds: float = 25e-6
    """What starting to unpack costs."""

    @classmethod
    def gpu(cls, link_bytes_per_second: float) -> "Machine":
        """The constants are an H100's. Only their proportions matter."""
        return cls(link_bytes_per_second, 2e12, 10e-6, 0.87, 240, 0)

    @classmethod
    def cpu(cls, link_bytes_per_second: float) -> "Machine":
        """In place means one page fault at a time, but what is read stays until the end."""
        return cls(link_bytes_per_second, 1e10, 100e-6, 0.6, math.inf, 2 * GRANULE)

    def passes(self, rows: float) -> float:
        return max(1.0, rows / self.rows_per_pass)

    def unpack_seconds(self, raw_bytes: float, operands: float = 1) -> float:
        return operands * self.launch_seconds + raw_bytes / self.fast_bytes_per_second

    def can_stage(self, use: Use, ring_bytes: int) -> bool:
        return use.access is Access.GEMM and use.operand + self.ring_margin <= ring_bytes


def work_of(use: Use) -> float:
    """Arithmetic, in arbitrary units."""
    return (use.raw_size or use.size) * use.heat * use.rows


def call_seconds(profile: Profile, plan: Plan, machine: Machine, compute_seconds: float) -> float:
    """Simulate one call whose arithmetic takes `compute_seconds` in all.

    Zero stands for decoding, where a product takes only as long as reading its operand does.
    """
    total_work = sum(map(work_of, profile.values()))
    most_rows = max(use.rows for use in profile.values())
    row_scale = max(1.0, PREFILL_ROWS / most_rows) if compute_seconds else 0.0
    pipeline = _Pipeline(plan.ring_bytes)
    model = None
    for block, use in profile.items():
        if use.model != model:  # nothing is fetched for it before its call begins
            model, pipeline.link = use.model, pipeline.compute
        read, raw = use.size * use.heat, (use.raw_size or use.size) * use.heat
        compute = max(
            raw / machine.fast_bytes_per_second, compute_seconds * work_of(use) / total_work
        )
        if use.raw_size:
            compute += machine.unpack_seconds(raw, read / use.operand)
        crossing = read * (1 - plan.fast_bytes[block] / use.size) / machine.link_bytes_per_second
        if not crossing:
            pipeline.compute += compute
        elif machine.can_stage(use, plan.ring_bytes):
            steps = min(_MOST_STEPS_PER_BLOCK, max(1, round(use.size / use.operand)))
            fetch = crossing / steps + machine.fetch_seconds * use.heat
            for _ in range(steps):
                pipeline.stage(use.operand, fetch, compute / steps)
        else:
            passes = machine.passes(use.rows * row_scale) if use.is_reread else 1
            pipeline.read_in_place(crossing * passes / machine.in_place_efficiency, compute)
    return pipeline.compute


class _Pipeline:
    """Two clocks, the link's and the processor's, joined by the ring."""

    def __init__(self, ring_bytes: int) -> None:
        self.link = self.compute = 0.0
        self._capacity = ring_bytes
        self._head = 0
        self._occupied: deque[tuple[int, float]] = deque()  # where a slot starts, when it is free

    def stage(self, size: int, fetch_seconds: float, compute_seconds: float) -> None:
        start = at = self._head
        self._head += size
        while self._occupied and self._occupied[0][0] + self._capacity < self._head:
            blocker, free_at = self._occupied.popleft()
            free_until = max(at, blocker + self._capacity)
            self.link = max(self.link + fetch_seconds * (free_until - at) / size, free_at)
            at = free_until
        self.link += fetch_seconds * (self._head - at) / size
        self.compute = max(self.compute, self.link) + compute_seconds
        self._occupied.append((start, self.compute))

    def read_in_place(self, link_seconds: float, compute_seconds: float) -> None:
        self.link += link_seconds
        self.compute = max(self.compute + max(link_seconds, compute_seconds), self.link)


def link_floor_seconds(touched_bytes: int, budget: int, link_bytes_per_second: float) -> float:
    """No placement can be faster: what a call reads beyond the budget must cross the link."""
    return max(0, touched_bytes - budget) / link_bytes_per_second
