"""How much of a space was in each tier, over time."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from overspill.diagnostics.trace.model import Move, Space, Tier


class Level(NamedTuple):
    time_ns: int
    resident: int
    spilled: int


def levels(space: Space) -> Iterator[Level]:
    """One for each birth, move and free. A page with a twin counts as resident."""
    changes: list[tuple[int, Move | int]] = [
        (move.time_ns + move.duration_ns, move) for move in (*space.births, *space.moves)
    ]
    changes += [
        (buffer.freed_ns, index)
        for index, buffer in enumerate(space.buffers)
        if buffer.freed_ns is not None
    ]
    changes.sort(key=lambda change: change[0])
    pages: defaultdict[int, dict[int, Move]] = defaultdict(dict)
    totals = [0, 0]
    for time_ns, change in changes:
        if isinstance(change, Move):
            old = pages[change.buffer].get(change.offset)
            gone = [] if old is None else [old]
            pages[change.buffer][change.offset] = change
            totals[change.tier is Tier.SLOW] += change.size
        else:
            gone = list(pages.pop(change, {}).values())
        for page in gone:
            totals[page.tier is Tier.SLOW] -= page.size
        yield Level(time_ns, totals[0], totals[1])
