"""A space over time, as charts whose size does not depend on the trace's.

The plots stretch to any width, so their labels are HTML around them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain, count
from typing import NamedTuple

from overspill._base.sizes import format_size
from overspill.diagnostics.trace.model import Space
from overspill.diagnostics.trace.report.costs import IN_PLACE
from overspill.diagnostics.trace.report.markup import Markup, element
from overspill.diagnostics.trace.report.units import format_rate, format_time
from overspill.diagnostics.trace.residency import levels

_LEVEL_STEPS, _LINK_STEPS = 400, 100
_SIDE = 1000  # of the plot, in its own units
_MOST_TICKS = 5
_FARTHEST_BUDGET = 2  # times the peak; beyond that it would flatten the rest


class Series(NamedTuple):
    label: str
    style: str
    values: Sequence[float]


class Period(NamedTuple):
    start_ns: int
    length_ns: int

    @classmethod
    def of(cls, space: Space) -> Period:
        tracks = (space.births, space.uses, space.moves, space.fetches, space.sends)
        events = [event for track in tracks for event in (*track[:1], *track[-1:])]
        start = min((event.time_ns for event in events), default=0)
        end = max((event.time_ns + event.duration_ns for event in events), default=0)
        return cls(start, max(1, end - start))

    def step_at(self, time_ns: int, steps: int) -> int:
        return max(0, (time_ns - self.start_ns) * steps // (self.length_ns + 1))


def residency(space: Space, period: Period) -> Markup:
    resident = _held(((level.time_ns, level[1:]) for level in levels(space)), period, (0, 0))
    series = [
        Series("Resident", "resident", [level[0] for level in resident]),
        Series("Spilled", "spilled", [level[1] for level in resident]),
    ]
    limits = ((budget.time_ns, (budget.size or 0,)) for budget in space.budgets)
    budgets = [level[0] for level in _held(limits, period, (space.budget or 0,))]
    peak = max(map(sum, resident))
    line = Series("Budget", "budget", budgets)
    has_line = 0 < max(budgets) <= _FARTHEST_BUDGET * peak
    return _chart("Residency", series, line if has_line else None, period, _size_ticks, format_size)


def link(space: Space, period: Period, title: str) -> Markup:
    in_place = (use for use in space.uses if use.spilled and use.flags in IN_PLACE)
    flows = {
        ("Fetched ahead", "fetched"): (
            (e.time_ns, e.duration_ns, e.crossed) for e in space.fetches
        ),
        ("Sent back", "sent"): ((e.time_ns, e.duration_ns, e.crossed) for e in space.sends),
        ("Moved", "moved"): ((e.time_ns, e.duration_ns, e.size * e.copied) for e in space.moves),
        ("Used in place", "in-place"): ((e.time_ns, e.duration_ns, e.spilled) for e in in_place),
    }
    series = [Series(*key, _rates(flow, period)) for key, flow in flows.items()]
    series = [each for each in series if any(each.values)]
    return _chart(title, series, None, period, _round_ticks, format_rate) if series else Markup()


def _held(
    changes: Iterable[tuple[int, tuple[int, ...]]], period: Period, first: tuple[int, ...]
) -> list[tuple[int, ...]]:
    """For each step, the largest of the levels that it saw, so that no peak is lost."""
    steps: list[tuple[int, ...]] = []
    level = first
    for time_ns, new in changes:
        if (step := period.step_at(time_ns, _LEVEL_STEPS)) >= _LEVEL_STEPS:
            break
        steps += [level] * (step + 1 - len(steps))
        if sum(level := new) >= sum(steps[step]):
            steps[step] = level
    return steps + [level] * (_LEVEL_STEPS - len(steps))


def _rates(flow: Iterable[tuple[int, int, int]], period: Period) -> list[float]:
    sums = [0.0] * _LINK_STEPS
    width = (period.length_ns + 1) / _LINK_STEPS
    for time_ns, duration_ns, nbytes in flow:
        start = (time_ns - period.start_ns) / width
        end = min(start + duration_ns / width, _LINK_STEPS)
        if end <= (first := min(int(start), _LINK_STEPS - 1)) + 1 or end <= start:
            sums[first] += nbytes
            continue
        for step in range(first, math.ceil(end)):
            sums[step] += nbytes * (min(end, step + 1) - max(start, step)) / (end - start)
    return [nbytes / width * 1e9 for nbytes in sums]


def _size_ticks(top: float) -> int:
    return next(step for step in (1 << power for power in count()) if top <= step * _MOST_TICKS)


def _round_ticks(top: float) -> int:
    steps = (digit * 10**power for power in count() for digit in (1, 2, 5))
    return int(next(step for step in steps if top <= step * _MOST_TICKS))


def _chart(
    title: str,
    series: Sequence[Series],
    line: Series | None,
    period: Period,
    ticks_for: Callable[[float], int],
    label: Callable[[int], str],
) -> Markup:
    stacks = list(
        accumulate(
            (each.values for each in series),
            lambda below, values: [sum(pair) for pair in zip(below, values, strict=True)],
        )
    )
    highest = max(chain(stacks[-1], line.values if line else (), [1]))
    tick = ticks_for(highest)
    top = math.ceil(highest / tick) * tick
    ticks = range(0, top + 1, tick)
    grid = "".join(f"M0 {_SIDE - value * _SIDE // top}H{_SIDE}" for value in ticks)
    shapes = [element("path", d=grid, class_="grid")]
    for each, stack in reversed(list(zip(series, stacks, strict=True))):
        shapes.append(
            element("path", d=f"M0 {_SIDE}L{_steps(stack, top)}V{_SIDE}Z", class_=each.style)
        )
    if line:
        shapes.append(element("path", d=f"M{_steps(line.values, top)}", class_=line.style))
    plot = element(
        "svg",
        *shapes,
        viewBox=f"0 0 {_SIDE} {_SIDE}",
        preserveAspectRatio="none",
        role="img",
        aria_label=f"{title} over time, up to {label(round(highest))}",
    )
    heights = (
        element(
            "span", label(value) if value else "0", class_="y", style=f"bottom:{value / top:.1%}"
        )
        for value in ticks
    )
    keys = (element("li", each.label, class_=each.style) for each in (*series, line) if each)
    caption = element("figcaption", element("h3", title), element("ul", *keys, class_="legend"))
    return element(
        "figure", caption, element("div", plot, *heights, *_times(period), class_="plot")
    )


def _steps(values: Sequence[float], top: int) -> str:
    """The data of a path, from the coordinates of its first point on."""
    heights = [round(_SIDE - value * _SIDE / top) for value in values]
    turns = (
        f"H{index * _SIDE / len(heights):g}V{height}"
        for index, height in enumerate(heights)
        if index and height != heights[index - 1]
    )
    return f"0 {heights[0]}{''.join(turns)}H{_SIDE}"


def _times(period: Period) -> list[Markup]:
    """From the space's first page."""
    return [
        element(
            "span",
            format_time(time) if time else "0",
            class_="x",
            style=f"left:{time / period.length_ns:.1%}",
        )
        for time in range(0, period.length_ns + 1, _round_ticks(period.length_ns))
    ]
