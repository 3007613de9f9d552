"""This module adds up what paging cost each weight, array or unnamed buffer of a space."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter

from msgspec import Struct, structs

from overspill.diagnostics.trace.model import ALL_FLAGS, SpaceTrace, TraceEvent, flags_with
from overspill.memory.tracing import NameKind, UseFlags

ZERO_COPY = ALL_FLAGS - flags_with(UseFlags.STAGED | UseFlags.BY_CPU)
"""In a use with these flags, a kernel reads or writes the spilled bytes across the link."""
_BY_CPU, _WRITTEN = flags_with(UseFlags.BY_CPU), flags_with(UseFlags.WRITTEN)
_USUAL_LINK, _USUAL_DISK = 25e9, 1e9  # These are the bytes a second of PCIe 4 and a modest SSD.
_COPIES = (NameKind.PACKED, NameKind.SCRATCH)
_GROWING = (NameKind.CACHE, NameKind.TRAINING)  # Their names cover spare room, or many ranges.


class NameCost(Struct):
    """A NameCost holds the bytes, counts and times of one name, or their sums over several."""

    names: list[str]
    kind: NameKind | None
    size: int = 0
    spilled: int = 0  # This much of it was ever used while spilled.
    spilled_at_end: int = 0  # This much was spilled at the last use of each range.
    uses: int = 0
    writes: int = 0
    used: int = 0
    handoffs: int = 0  # It passed between the CPU and the GPU this often.
    most_moves: int = 0  # One of its pages moved this often.
    staged: int = 0
    moved: int = 0
    zero_copy: int = 0
    stalled_ns: int = 0
    moved_ns: int = 0
    zero_copy_ns: int = 0

    @property
    def crossed(self) -> int:
        return self.staged + self.moved + self.zero_copy

    @property
    def lost_ns(self) -> int:
        return self.stalled_ns + self.moved_ns + self.zero_copy_ns


def total_cost(costs: Sequence[NameCost]) -> NameCost:
    sums = map(sum, zip(*(structs.astuple(cost)[2:] for cost in costs), strict=True))
    names = [name for cost in costs for name in cost.names]
    return NameCost(names, costs[0].kind if costs else None, *sums)


class SpaceCosts:
    """SpaceCosts holds the cost of each name in a space, and the figures of the whole space.

    `span_ns` runs from the first use or move to the end of the last. `needed` is the least budget
    that holds everything but packed copies and scratch, which would then not be made.
    """

    def __init__(self, space: SpaceTrace) -> None:
        self.space = space
        timed = [fetch for fetch in space.fetches if fetch.crossed and fetch.duration_ns]
        self.is_speed_measured = bool(timed)
        self.link_speed = _USUAL_DISK if space.device == "cpu" else _USUAL_LINK
        if timed:
            busy_ns = sum(fetch.duration_ns for fetch in timed)
            self.link_speed = sum(fetch.crossed for fetch in timed) / busy_ns * 1e9

        self.by_name: dict[str, NameCost] = {}
        self._add_events()
        self.total = total_cost(list(self.by_name.values()))

        work = [*space.uses, *space.moves, *space.stalls]
        end_ns = max((event.time_ns + event.duration_ns for event in work), default=0)
        self.span_ns = end_ns - min((event.time_ns for event in work), default=0)
        self.peak, self.peak_spilled = _peaks(space)
        copies = {name for name, (kind, _) in space.names.items() if kind in _COPIES}
        births = [birth for birth in space.births if birth.name not in copies]
        self.needed, _ = _peaks(structs.replace(space, births=births, moves=[]))

    def _cost_of(self, event: TraceEvent) -> NameCost:
        if event.name not in self.by_name:
            unnamed = None, self.space.buffers[event.buffer].size
            kind, size = self.space.names.get(event.name, unnamed)
            self.by_name[event.name] = NameCost([event.name], kind, 0 if kind in _GROWING else size)
        return self.by_name[event.name]

    def _add_events(self) -> None:
        uses: defaultdict[str, list[TraceEvent]] = defaultdict(list)
        for use in self.space.uses:
            uses[use.name].append(use)
        for events in uses.values():
            _add_uses(cost := self._cost_of(events[0]), events)
            cost.zero_copy_ns = round(cost.zero_copy / self.link_speed * 1e9)
        for transfer in (*self.space.fetches, *self.space.sends):
            self._cost_of(transfer).staged += transfer.crossed
        for stall in self.space.stalls:
            self._cost_of(stall).stalled_ns += stall.duration_ns
        page_moves: Counter[tuple[int, int]] = Counter()
        for move in self.space.moves:
            cost = self._cost_of(move)
            cost.moved += move.size * move.copied
            cost.moved_ns += move.duration_ns
            page_moves[move.buffer, move.offset] += 1
            cost.most_moves = max(cost.most_moves, page_moves[move.buffer, move.offset])


def _add_uses(cost: NameCost, uses: Sequence[TraceEvent]) -> None:
    cost.uses = len(uses)
    cost.handoffs = sum(a != b for a, b in pairwise(use.how in _BY_CPU for use in uses))
    starts, ends, most_spilled = dict[int, int](), Counter[int](), Counter[tuple[int, int]]()
    repeats = Counter(map(attrgetter("buffer", "offset", "size", "spilled", "how"), uses))
    for (buffer, offset, size, spilled, how), count in repeats.items():
        cost.used += count * size
        cost.writes += count * (how in _WRITTEN)
        cost.zero_copy += count * spilled * (how in ZERO_COPY)
        starts[buffer] = min(offset, starts.get(buffer, offset))
        ends[buffer] = max(offset + size, ends[buffer])
        most_spilled[buffer, offset] = max(spilled, most_spilled[buffer, offset])
    if cost.kind is not NameKind.ARRAY:  # Several arrays of one name most likely follow each other.
        cost.size = max(cost.size, ends.total() - sum(starts.values()))
    last_spilled = {(use.buffer, use.offset): use.spilled for use in uses}
    cost.spilled = min(cost.size, most_spilled.total())
    cost.spilled_at_end = min(cost.size, sum(last_spilled.values()))


def _peaks(space: SpaceTrace) -> tuple[int, int]:
    """Return the most bytes that ever existed at once, and the most that were spilled."""
    most = most_spilled = 0
    for _, resident, spilled in space.residency():
        most, most_spilled = max(most, resident + spilled), max(most_spilled, spilled)
    return most, most_spilled
