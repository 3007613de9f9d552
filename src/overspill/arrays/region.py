"""What the pager knows of one array's memory: the advice on its pages, and who is using them."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol

from overspill._base.errors import warn
from overspill.arrays.layout import Layout
from overspill.memory.native import SLOW
from overspill.memory.space import Buffer, PageMove
from overspill.policy.paging.prefetch import Stride
from overspill.policy.paging.thrashing import Guard


class Hold(Enum):
    USE = auto()
    """The pages are not evicted, and only the claim's own thread moves them."""
    VIEW = auto()
    """The CPU reaches them at their homes, so they stay on the host."""
    MIRROR = auto()
    """The CPU reads their host copies, so each keeps one."""
    NONE = auto()


@dataclass(eq=False)
class Claim:
    """It ends with `Region.claims.discard`, or with its life."""

    pages: Sequence[int]
    hold: Hold
    writes: bool
    thread: int = field(default_factory=threading.get_ident)


class Copies(Protocol):
    """Pieces of a region that are in slots."""

    def write_back(self) -> None:
        """Copy what was written in slots to the array. The present piece stays in use."""

    def note_export(self, pages: Sequence[int]) -> None:
        """Those pages are about to be reached in place, so they can have no copy in a slot."""


class Leftover(Copies, Protocol):
    def leave_slots(self, *, is_required: bool = True) -> None:
        """Map the array's own pages under the views, and give up the slots' room."""


class Sweep(Copies, Protocol):
    window: Window

    def interrupt(self) -> None:
        """End it for another access. Pointers to the present piece stay valid."""


@dataclass(eq=False)
class Export:
    """What a framework's view holds. While it lives, any kernel may use those pages at any time."""

    owner: object
    pages: Sequence[int] = ()


@dataclass(slots=True)
class Trail:
    """How a window moves from one use to the next."""

    stride: Stride = field(default_factory=Stride)
    pages: Sequence[int] = ()


class Region:
    def __init__(self, buffer: Buffer, page_size: int, label: str) -> None:
        self.buffer = buffer
        self.page_size = page_size
        self.label = label
        self.pages = [Page(self, number) for number in range(len(buffer.tiers))]
        self.claims: weakref.WeakSet[Claim] = weakref.WeakSet()
        self.sweeps: dict[Sweep, None] = {}
        """Those that are under way."""
        self.leftovers: dict[Leftover, None] = {}
        """The slots of finished sweeps, while frameworks' views of their pieces live."""
        self.was_swept = False
        self.piece_exports: weakref.WeakSet[Export] = weakref.WeakSet()
        """Frameworks' live views of chunks."""
        self.exports: weakref.WeakSet[Export] = weakref.WeakSet()
        self.has_bare_pointer = False
        """Whether the program was given a pointer whose end cannot be seen."""
        self.is_arriving = False
        """Whether copies that a prefetch queued may still be on their way."""

        self.read_mostly: set[int] = set()
        self.prefers_device: set[int] = set()
        self.prefers_host: set[int] = set()
        self.read_in_place: set[int] = set()

        self.guard = Guard()
        self.trails: defaultdict[int, Trail] = defaultdict(Trail)
        """For the first of its windows that a use names, the second, and so on."""
        self.ahead: set[int] = set()
        """Prefetched for a pattern, and not used yet."""
        self._warned: set[str] = set()
        buffer.held_pages, buffer.is_private = self._held_for_lease, True

    def claim(self, pages: Sequence[int], hold: Hold, *, writes: bool = False) -> Claim:
        self.claims.add(claim := Claim(pages, hold, writes))
        return claim

    def held(self, *holds: Hold) -> set[int]:
        return self._claimed(lambda claim: claim.hold in holds)

    def written(self) -> set[int]:
        return self._claimed(lambda claim: claim.writes)

    def open_to_writes(self) -> set[int]:
        """The pages that a view or a use may write at their homes at any time."""
        return self._claimed(lambda claim: claim.writes and claim.hold is not Hold.NONE)

    def exported(self) -> set[int]:
        """Return the pages that the program may have a pointer to, other than a chunk's."""
        if self.has_bare_pointer:
            return set(range(len(self.pages)))
        return {page for export in list(self.exports) for page in export.pages}

    def clear_leftovers(self, pages: Sequence[int]) -> None:
        """Make those pages the only copy of their bytes that a finished sweep's views reach."""
        for leftover in list(self.leftovers):
            leftover.note_export(pages)

    def used_elsewhere(self) -> set[int]:
        this = threading.get_ident()
        return self._claimed(lambda claim: claim.hold is Hold.USE and claim.thread != this)

    def is_resident(self, page: int) -> bool:
        return self.buffer.tiers[page] != SLOW

    def stays_on_host(self, page: int) -> bool:
        """By advice, or because the CPU and the GPU take turns on it."""
        return page in self.prefers_host or page in self.read_in_place or page in self.guard.staying

    def pages_in(self, offset: int, size: int) -> range:
        return range(offset // self.page_size, -(-(offset + size) // self.page_size) if size else 0)

    def runs(self, offset: int, size: int) -> Iterator[tuple[int, int, bool]]:
        """A range in parts that each lie in one tier: offset, size, and whether it is resident."""
        page, end = self.page_size, offset + size
        for is_resident, run in itertools.groupby(self.pages_in(offset, size), self.is_resident):
            pages = list(run)
            start = max(offset, pages[0] * page)
            yield start, min(end, (pages[-1] + 1) * page) - start, is_resident

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def _held_for_lease(self) -> set[int]:
        """A page that came back would lose the host's copy that a view shows."""
        mirrored = {page for page in self.held(Hold.MIRROR) if not self.is_resident(page)}
        return self.held(Hold.USE, Hold.VIEW) | mirrored

    def _claimed(self, counts: Callable[[Claim], bool]) -> set[int]:
        return {page for claim in list(self.claims) if counts(claim) for page in claim.pages}


@dataclass(eq=False, slots=True)
class Page:
    """Each exists once, in `Region.pages`, which makes it a quick key."""

    region: Region
    number: int

    @property
    def size(self) -> int:
        return self.region.buffer.page_sizes[self.number]

    @property
    def is_resident(self) -> bool:
        return self.region.is_resident(self.number)

    def to(self, tier: int) -> PageMove:
        return PageMove(self.region.buffer, self.number, tier)


class Window(NamedTuple):
    """A part of a region, as one access declares it."""

    region: Region
    layout: Layout
    pages: Sequence[int]
    writes: bool
    owner: object
    """What keeps the region from being freed."""
