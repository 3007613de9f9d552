"""This module defines a trace in memory. Sizes are bytes, and times are nanoseconds."""

from collections import defaultdict
from collections.abc import Iterator
from enum import Enum
from operator import attrgetter, itemgetter
from typing import Annotated

from msgspec import Meta, Struct, field

from overspill.memory.tracing import NameKind, UseFlags

Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
ALL_FLAGS = frozenset(map(UseFlags, range(sum(UseFlags) + 1)))


def flags_with(wanted: UseFlags) -> frozenset[UseFlags]:
    """Return every combination with any of `wanted`. A lookup is far faster than `&` on flags."""
    return frozenset(flags for flags in ALL_FLAGS if flags & wanted)


class TraceTier(Enum):
    FAST = "fast"
    SLOW = "slow"
    BOTH = "both"  # The page is resident, and has a copy on the host.


class TracedBuffer(Struct):
    name: str
    address: int
    size: int
    page_size: int
    born_ns: int = 0
    freed_ns: int | None = None


class TraceEvent(Struct, gc=False):
    """A TraceEvent is one slice on a track, and concerns a range of one of its space's buffers.

    `name` is that of the weight or array in the range, since a buffer may hold several. Each of
    the later fields belongs to some tracks only, as docs/tracing.md lists under the same names.
    """

    buffer: Count = 0
    offset: Count = 0
    size: Count = 0
    time_ns: Count = 0
    duration_ns: Count = 0
    name: str = ""
    how: UseFlags = UseFlags.READ
    spilled: Count = 0
    crossed: Count = 0
    tier: TraceTier = TraceTier.FAST
    copied: bool = False


class SpaceTrace(Struct):
    """A SpaceTrace holds the events of one budget of one process on one device, by track."""

    process: int
    device: str
    budget: int | None
    """This is the budget at the last use. None means no limit but the card's."""
    buffers: list[TracedBuffer] = field(default_factory=list)
    uses: list[TraceEvent] = field(default_factory=list)
    moves: list[TraceEvent] = field(default_factory=list)
    fetches: list[TraceEvent] = field(default_factory=list)
    stalls: list[TraceEvent] = field(default_factory=list)
    sends: list[TraceEvent] = field(default_factory=list)
    pauses: list[TraceEvent] = field(default_factory=list)
    births: list[TraceEvent] = field(default_factory=list)
    budgets: list[tuple[int, int | None]] = field(default_factory=list)
    """Each change of the budget is a time and a size."""
    names: dict[str, tuple[NameKind, int]] = field(default_factory=dict)
    """Each name that was given has a kind, and the size of the largest range that bore it."""

    @property
    def kinds(self) -> set[NameKind]:
        return {kind for kind, _ in self.names.values()}

    @property
    def has_guesses(self) -> bool:
        return not flags_with(UseFlags.GUESSED).isdisjoint(use.how for use in self.uses)

    @property
    def title(self) -> str:
        """Return a heading that tells a model's or an array's space from the program's own."""
        kinds = self.kinds
        what = (
            "a model on " if NameKind.WEIGHT in kinds else "arrays on " * (NameKind.ARRAY in kinds)
        )
        return f"{what}{self.device} in process {self.process}"

    def sort(self) -> None:
        """Put each track in the order of time, which all that reads a trace relies on."""
        copies = (self.moves, self.fetches, self.sends)
        for events in (self.uses, *copies, self.stalls, self.pauses, self.births):
            events.sort(key=attrgetter("time_ns"))
        self.budgets.sort(key=itemgetter(0))

    def residency(self) -> Iterator[tuple[int, int, int]]:
        """Yield the time, the resident bytes and the spilled bytes at each birth, move and free."""
        changes: list[tuple[int, int, TraceEvent | None]] = [
            (move.time_ns + move.duration_ns, move.buffer, move)
            for move in (*self.births, *self.moves)
        ]
        frees = ((buffer.freed_ns, index) for index, buffer in enumerate(self.buffers))
        changes += [(time_ns, index, None) for time_ns, index in frees if time_ns is not None]
        pages: defaultdict[int, dict[int, TraceEvent]] = defaultdict(dict)
        totals = [0, 0]
        for time_ns, buffer, move in sorted(changes, key=itemgetter(0)):
            gone = [pages[buffer].get(move.offset)] if move else pages.pop(buffer, {}).values()
            for page in filter(None, gone):
                totals[page.tier is TraceTier.SLOW] -= page.size
            if move:
                pages[buffer][move.offset] = move
                totals[move.tier is TraceTier.SLOW] += move.size
            yield time_ns, totals[0], totals[1]


class Trace(Struct):
    spaces: list[SpaceTrace]
    command: list[str] = field(default_factory=list)
    truncated: bool = False
    """This is true if the program went on after recording had stopped."""
