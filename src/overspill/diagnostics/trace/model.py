"""What a trace holds. Sizes are bytes, and times are nanoseconds from the start of the trace.

An event's `buffer` is an index into its space's buffers, and its range lies within that buffer. Its
`name` is that of the weight or array there, of which a buffer may hold several.
"""

from dataclasses import dataclass, field
from enum import Enum
from operator import attrgetter

from overspill.memory.tracing import Kind
from overspill.memory.tracing import Use as How

__all__ = [
    "EVERY_HOW",
    "Budget",
    "Buffer",
    "How",
    "Kind",
    "Move",
    "Pause",
    "Space",
    "Stall",
    "Tier",
    "Trace",
    "Transfer",
    "Use",
    "hows_with",
]

EVERY_HOW = frozenset(map(How, range(sum(How) + 1)))


def hows_with(flags: How) -> frozenset[How]:
    """Any of them. Looking a use's flags up is several times faster than testing them."""
    return frozenset(how for how in EVERY_HOW if how & flags)


class Tier(Enum):
    FAST = "fast"
    SLOW = "slow"
    BOTH = "both"
    """Resident, with a twin on the host."""


@dataclass(slots=True)
class Buffer:
    name: str
    address: int
    size: int
    page_size: int
    born_ns: int = 0
    freed_ns: int | None = None


@dataclass(slots=True)
class Use:
    buffer: int
    offset: int
    size: int
    flags: How = How.READ
    time_ns: int = 0
    duration_ns: int = 0
    """What the host spent on it. On a GPU that is the launch, and not the kernel."""
    spilled: int = 0
    """How much of the range was in the slow tier alone."""
    name: str = ""


@dataclass(slots=True)
class Move:
    """One page, which is in `tier` from now on."""

    buffer: int
    offset: int
    size: int
    tier: Tier
    time_ns: int = 0
    duration_ns: int = 0
    copied: bool = True
    name: str = ""


@dataclass(slots=True)
class Transfer:
    """A copy between a range and a slot."""

    buffer: int
    offset: int
    size: int
    crossed: int
    """How much of it went over the link."""
    time_ns: int = 0
    duration_ns: int = 0
    name: str = ""


@dataclass(slots=True)
class Stall:
    """Work waited for the slot of a range."""

    buffer: int
    offset: int
    size: int
    time_ns: int = 0
    duration_ns: int = 0
    name: str = ""


@dataclass(slots=True)
class Pause:
    """Work stood still for a batch of moves."""

    time_ns: int
    duration_ns: int


@dataclass(slots=True)
class Budget:
    time_ns: int
    size: int | None


@dataclass(slots=True)
class Space:
    """One budget of one process on one device. Each list of events is in the order of time."""

    process: int
    device: str
    """`cpu`, or `cuda:N` by that process's ordinals."""
    budget: int | None
    """As it was at the last use. None stands for no limit but the card's."""
    buffers: list[Buffer] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    fetches: list[Transfer] = field(default_factory=list)
    stalls: list[Stall] = field(default_factory=list)
    sends: list[Transfer] = field(default_factory=list)
    pauses: list[Pause] = field(default_factory=list)
    births: list[Move] = field(default_factory=list)
    """The tier in which each page began."""
    budgets: list[Budget] = field(default_factory=list)
    kinds: dict[str, Kind] = field(default_factory=dict)
    """By name, for each that was given and not made up."""
    sizes: dict[str, int] = field(default_factory=dict)
    """The largest range that had each of those names."""

    @property
    def title(self) -> str:
        """Under `overspill run`, arrays and models have spaces beside that of the program."""
        kinds = set(self.kinds.values())
        what = "a model on " if Kind.WEIGHT in kinds else "arrays on " * (Kind.ARRAY in kinds)
        return f"{what}{self.device} in process {self.process}"

    def sort(self) -> None:
        tracks = (self.uses, self.moves, self.fetches, self.stalls, self.sends)
        for events in (*tracks, self.pauses, self.births, self.budgets):
            events.sort(key=attrgetter("time_ns"))


@dataclass(slots=True)
class Trace:
    spaces: list[Space]
    command: list[str] = field(default_factory=list)
    truncated: bool = False
    """Whether the program went on after recording had reached its limit."""
