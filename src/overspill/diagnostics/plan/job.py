"""What is asked, and what is answered."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from overspill._base.sizes import GIB
from overspill.diagnostics.plan.shape import Shape
from overspill.policy.platforms import Platform

RUNTIME_BYTES = GIB
"""Fast memory outside the budget: a CUDA context with its libraries, or Python and PyTorch."""
NO_LIMIT = 1 << 62
LORA_RANK = 16


class Work(StrEnum):
    GENERATE = "generate"
    FINE_TUNE = "fine-tune"
    LORA = "lora"


@dataclass(frozen=True, slots=True)
class Job:
    budget: int
    context: int
    host_limit: int = NO_LIMIT
    batch: int = 1
    work: Work = Work.GENERATE
    checkpointing: bool = True
    pack: bool = True

    @property
    def tokens(self) -> int:
        return self.batch * self.context


class Part(NamedTuple):
    """Where one kind of data is."""

    fast_bytes: int = 0
    host_bytes: int = 0
    disk_bytes: int = 0
    outside_bytes: int = 0
    """In fast memory too, but outside the budget."""


class Bound(StrEnum):
    LINK = "link"
    DISK = "disk"
    HOST = "host"
    """Python and PyTorch, as they launch kernels."""
    COMPUTE = "compute"


class Speed(NamedTuple):
    """Of one call, or one step of training."""

    tokens: int
    seconds: float
    bound: Bound
    floor_seconds: float

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


@dataclass(frozen=True, slots=True)
class Outcome:
    job: Job
    parts: dict[str, Part]
    speeds: dict[str, Speed]
    """The first is the one that matters most."""
    packed_bytes: int
    """The raw size of the weights that are served packed."""
    whole_bytes: int
    """The budget at which nothing spills."""
    overflow_bytes: int
    """What should spill, and stays in fast memory because the host limit is full."""

    @property
    def total(self) -> Part:
        return Part(*map(sum, zip(*self.parts.values(), strict=True)))

    @property
    def speed(self) -> Speed:
        return next(iter(self.speeds.values()))


@dataclass(frozen=True, slots=True)
class Refusal:
    reason: str
    remedies: list[Job]
    """The nearest limits that work, if any do."""


@dataclass(frozen=True, slots=True)
class Report:
    shape: Shape
    platform: Platform
    job: Job
    answer: Outcome | Refusal
    with_more_memory: list[Outcome]
    notes: list[str]
