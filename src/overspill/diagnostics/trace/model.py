"""This module defines a trace in memory. Sizes are bytes, and times are nanoseconds."""

from collections import defaultdict
from collections.abc import Iterator
from enum import Enum
from operator import attrgetter, itemgetter
from typing import Annotated

from msgspec import Meta, Struct

from overspill.memory.tracing import NameKind, UseFlags

Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
_Size = Annotated[int, Meta(gt=0, le=(1 << 63) - 1)]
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
    address: Annotated[int, Meta(ge=0)]
    size: _Size
    page_size: _Size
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

    process: Count
    device: str
    budget: Count | None  # It is the one at the last use. None means no limit but the card's.
    buffers: list[TracedBuffer] = []
    uses: list[TraceEvent] = []
    moves: list[TraceEvent] = []
    fetches: list[TraceEvent] = []
    stalls: list[TraceEvent] = []
    sends: list[TraceEvent] = []
    pauses: list[TraceEvent] = []
    births: list[TraceEvent] = []
    budgets: list[tuple[int, Count | None]] = []  # Each change is a time and a size.
    names: dict[str, tuple[NameKind, int]] = {}  # The size is that of a name's largest range.

    @property
    def kinds(self) -> set[NameKind]:
        return {kind for kind, _ in self.names.values()}

    @property
    def has_guesses(self) -> bool:
        return not flags_with(UseFlags.GUESSED).isdisjoint(use.how for use in self.uses)

    @property
    def title(self) -> str:
        """Return a heading that tells a model's or an array's space from the program's own."""
        what = "arrays on " if NameKind.ARRAY in self.kinds else ""
        what = "a model on " if NameKind.WEIGHT in self.kinds else what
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
    command: list[str] = []
    truncated: bool = False  # The program went on after recording had stopped.
