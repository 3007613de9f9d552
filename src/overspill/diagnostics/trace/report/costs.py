"""What each weight, array or unnamed buffer of a space cost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace

from overspill.diagnostics.trace.model import (
    EVERY_HOW,
    How,
    Kind,
    Move,
    Space,
    Stall,
    Use,
    hows_with,
)
from overspill.diagnostics.trace.residency import levels

_USUAL_LINK, _USUAL_DISK = 25e9, 1e9  # bytes a second: PCIe 4, and a modest SSD
_COPIES = (Kind.PACKED, Kind.SCRATCH)
_GROWING = (Kind.CACHE, Kind.TRAINING)  # their names cover room to grow, or many small ranges
IN_PLACE = EVERY_HOW - hows_with(How.STAGED | How.BY_CPU)
"""The uses for which what is spilled crosses the link as it is read or written."""
_BY_CPU, _WRITTEN = hows_with(How.BY_CPU), hows_with(How.WRITTEN)


@dataclass(slots=True)
class Cost:
    """Each number adds up over several."""

    names: list[str]
    kind: Kind | None
    size: int = 0
    spilled: int = 0
    """How much of it was ever used while spilled."""
    spilled_at_end: int = 0
    """The same, at the last use of each range."""
    uses: int = 0
    writes: int = 0
    used: int = 0
    turns: int = 0
    """How often it passed between the CPU and the GPU."""
    staged: int = 0
    moved: int = 0
    most_moves: int = 0
    """Of any one page."""
    in_place: int = 0
    stalled_ns: int = 0
    moved_ns: int = 0
    in_place_ns: int = 0

    @property
    def crossed(self) -> int:
        return self.staged + self.moved + self.in_place

    @property
    def lost_ns(self) -> int:
        return self.stalled_ns + self.moved_ns + self.in_place_ns


@dataclass(slots=True)
class Account:
    space: Space
    costs: list[Cost]
    total: Cost
    speed: float
    """Of the link, in bytes a second."""
    is_speed_measured: bool
    span_ns: int
    """From the first use or move to the end of the last."""
    peak: int
    peak_spilled: int
    needed: int
    """The least budget that holds everything but copies, which then are not made."""


@dataclass(slots=True)
class _Reach:
    """Of one name's uses in one buffer."""

    start: int
    end: int
    most_spilled: dict[int, int] = field(default_factory=dict)
    last_spilled: dict[int, int] = field(default_factory=dict)


def merged(costs: Sequence[Cost]) -> Cost:
    total = Cost([name for cost in costs for name in cost.names], costs[0].kind if costs else None)
    for number in fields(Cost)[2:]:
        setattr(total, number.name, sum(getattr(cost, number.name) for cost in costs))
    return total


def account_for(space: Space) -> Account:
    costs: dict[str, Cost] = {}

    def cost_of(name: str, buffer: int) -> Cost:
        name = name or space.buffers[buffer].name
        if name not in costs:
            kind, size = space.kinds.get(name), space.sizes.get(name, space.buffers[buffer].size)
            costs[name] = Cost([name], kind, 0 if kind in _GROWING else size)
        return costs[name]

    by_name: dict[str, list[Use]] = {}
    for use in space.uses:
        by_name.setdefault(use.name or space.buffers[use.buffer].name, []).append(use)
    for name, uses in by_name.items():
        _add_uses(cost_of(name, uses[0].buffer), uses)
    for transfer in (*space.fetches, *space.sends):
        cost_of(transfer.name, transfer.buffer).staged += transfer.crossed
    for stall in space.stalls:
        cost_of(stall.name, stall.buffer).stalled_ns += stall.duration_ns
    counts: Counter[tuple[int, int]] = Counter()
    for move in space.moves:
        cost = cost_of(move.name, move.buffer)
        cost.moved += move.size * move.copied
        cost.moved_ns += move.duration_ns
        counts[move.buffer, move.offset] += 1
        cost.most_moves = max(cost.most_moves, counts[move.buffer, move.offset])

    timed = [fetch for fetch in space.fetches if fetch.crossed and fetch.duration_ns]
    busy_ns = sum(fetch.duration_ns for fetch in timed)
    usual = _USUAL_DISK if space.device == "cpu" else _USUAL_LINK
    speed = sum(fetch.crossed for fetch in timed) / busy_ns * 1e9 if timed else usual
    for cost in costs.values():
        cost.in_place_ns = round(cost.in_place / speed * 1e9)
    work: list[Use | Move | Stall] = [*space.uses, *space.moves, *space.stalls]
    start_ns = min((event.time_ns for event in work), default=0)
    span_ns = max((event.time_ns + event.duration_ns for event in work), default=0) - start_ns
    listed = list(costs.values())
    return Account(space, listed, merged(listed), speed, bool(timed), span_ns, *_peaks(space))


def _add_uses(cost: Cost, uses: Sequence[Use]) -> None:
    reaches: dict[int, _Reach] = {}
    was_by_cpu = uses[0].flags in _BY_CPU
    for use in uses:
        offset, spilled, how = use.offset, use.spilled, use.flags
        reach = reaches.get(use.buffer) or reaches.setdefault(use.buffer, _Reach(offset, offset))
        if offset < reach.start:
            reach.start = offset
        if offset + use.size > reach.end:
            reach.end = offset + use.size
        if spilled > reach.most_spilled.get(offset, 0):
            reach.most_spilled[offset] = spilled
        reach.last_spilled[offset] = spilled
        cost.used += use.size
        cost.writes += how in _WRITTEN
        if spilled and how in IN_PLACE:
            cost.in_place += spilled
        if (how in _BY_CPU) != was_by_cpu:
            cost.turns += 1
            was_by_cpu = not was_by_cpu
    cost.uses = len(uses)
    if cost.kind is not Kind.ARRAY:  # several arrays of one name most likely follow each other
        cost.size = max(cost.size, sum(reach.end - reach.start for reach in reaches.values()))
    cost.spilled = min(cost.size, sum(sum(r.most_spilled.values()) for r in reaches.values()))
    cost.spilled_at_end = min(
        cost.size, sum(sum(reach.last_spilled.values()) for reach in reaches.values())
    )


def _peaks(space: Space) -> tuple[int, int, int]:
    peak = spilled = 0
    for level in levels(space):
        peak, spilled = max(peak, level.resident + level.spilled), max(spilled, level.spilled)
    births = [birth for birth in space.births if space.kinds.get(birth.name) not in _COPIES]
    without_copies = levels(replace(space, births=births, moves=[]))
    needed = max((level.resident + level.spilled for level in without_copies), default=0)
    return peak, spilled, needed
