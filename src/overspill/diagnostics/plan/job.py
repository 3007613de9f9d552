"""This module defines the job that is planned, and the forecast of its memory and speed."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import msgspec

NO_LIMIT = 1 << 62


class JobKind(StrEnum):
    GENERATE = "generate"
    FINE_TUNE = "fine-tune"
    LORA = "lora"


@dataclass(frozen=True, slots=True)
class PlanJob:
    budget: int
    context: int
    host_limit: int = NO_LIMIT
    batch: int = 1
    kind: JobKind = JobKind.GENERATE
    checkpointing: bool = True
    pack: bool = True

    @property
    def tokens(self) -> int:
        return self.batch * self.context


class MemoryUse(NamedTuple):
    """A MemoryUse says where one kind of data is. `outside_bytes` are fast, beyond the budget."""

    fast_bytes: int = 0
    host_bytes: int = 0
    disk_bytes: int = 0
    outside_bytes: int = 0

    @property
    def slow_bytes(self) -> int:
        return self.host_bytes + self.disk_bytes


class Bottleneck(StrEnum):
    LINK = "link"
    DISK = "disk"
    HOST = "host"  # Python and PyTorch cannot launch kernels fast enough.
    COMPUTE = "compute"


class SpeedEstimate(msgspec.Struct):
    """A SpeedEstimate is that of one forward pass or one training step."""

    tokens: int
    seconds: float
    bound: Bottleneck
    floor_seconds: float
    tokens_per_second: float


class Forecast(NamedTuple):
    job: PlanJob
    parts: dict[str, MemoryUse]
    speeds: dict[str, SpeedEstimate]  # The first is the one that matters most.
    packed_bytes: int  # It is the raw size of the weights that are served packed.
    whole_bytes: int  # At this budget nothing spills.
    overflow_bytes: int  # They should spill, but stay in fast memory since the host limit is full.

    @property
    def total(self) -> MemoryUse:
        return MemoryUse(*map(sum, zip(*self.parts.values(), strict=True)))

    @property
    def speed(self) -> SpeedEstimate:
        return next(iter(self.speeds.values()))
