"""This module renders the report from page.html. The page has no script, and loads nothing.

The size of its charts does not depend on that of the trace.
"""

import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, count
from typing import NamedTuple
from unicodedata import category

import jinja2

from overspill._base.sizes import counted, format_enough, format_size
from overspill.diagnostics.formatting import format_rate, format_time
from overspill.diagnostics.trace.model import SpaceTrace, Trace
from overspill.diagnostics.trace.report.advice import NEGLIGIBLE_SHARE, Advisor
from overspill.diagnostics.trace.report.costs import ZERO_COPY, SpaceCosts
from overspill.memory.tracing import NameKind

_LONGEST_TEXT = 400
_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")
_LEVEL_STEPS, _LINK_STEPS = 400, 100
_SIDE = 1000  # It is the side of the template's viewBox.
_MOST_TICKS = 5
_FARTHEST_BUDGET = 2  # A budget beyond this multiple of the peak would flatten the rest.
_Series = Mapping[str, Sequence[float]]


def render(trace: Trace) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(size=format_size, enough=format_enough, counted=counted)
    environment.filters.update(rate=format_rate, time=lambda ns: format_time(ns / 1e9))
    environment.globals.update(Advisor=Advisor, Timeline=Timeline, negligible=NEGLIGIBLE_SHARE)
    environment.globals.update(NameKind.__members__)
    spaces = sorted(map(SpaceCosts, trace.spaces), key=lambda costs: -costs.total.lost_ns)
    template = environment.get_template("page.html")
    return template.render(spaces=spaces, command=shlex.join(trace.command), trace=trace)


def _visible(value: object) -> object:
    """Cut a long text, and show as escapes the characters that would hide or reorder others."""
    if type(value) is not str:  # It is a number, or markup that the template made.
        return value
    start = value[:_LONGEST_TEXT]
    shown = (ascii(char)[1:-1] if category(char) in _INVISIBLE else char for char in start)
    return "".join(shown) + "…" * (start != value)


class Chart(NamedTuple):
    """A Chart holds SVG paths by label, and the labels of each axis by their share of it."""

    areas: dict[str, str]
    budget_line: str
    peak: str
    y_ticks: dict[float, str]
    x_ticks: dict[float, str]


class Timeline:
    """A Timeline spans a space's events from its first page on, and charts them."""

    def __init__(self, space: SpaceTrace) -> None:
        tracks = (space.births, space.uses, space.moves, space.fetches, space.sends)
        events = [event for track in tracks for event in (*track[:1], *track[-1:])]
        self._space, self._start_ns = space, min((event.time_ns for event in events), default=0)
        end_ns = max((event.time_ns + event.duration_ns for event in events), default=0)
        self._length_ns = max(1, end_ns - self._start_ns)

    def residency_chart(self) -> Chart:
        levels = self._peaks(self._space.residency(), (0, 0))
        changes = ((time_ns, size or 0) for time_ns, size in self._space.budgets)
        budget = [size for (size,) in self._peaks(changes, (self._space.budget or 0,))]
        is_shown = 0 < max(budget) <= _FARTHEST_BUDGET * max(map(sum, levels))
        series = dict(zip(("Resident", "Spilled"), zip(*levels, strict=True), strict=True))
        return self._chart(series, budget if is_shown else [], of_sizes=True)

    def link_chart(self) -> Chart | None:
        space = self._space
        zero_copy = [use for use in space.uses if use.spilled and use.how in ZERO_COPY]
        flows = {
            "Prefetched": ((e.time_ns, e.duration_ns, e.crossed) for e in space.fetches),
            "Written back": ((e.time_ns, e.duration_ns, e.crossed) for e in space.sends),
            "Moved": ((e.time_ns, e.duration_ns, e.size * e.copied) for e in space.moves),
            "Zero-copy": ((e.time_ns, e.duration_ns, e.spilled) for e in zero_copy),
        }
        series = {label: rates for label, flow in flows.items() if any(rates := self._rates(flow))}
        return self._chart(series, [], of_sizes=False) if series else None

    def _peaks(self, changes: Iterable[Sequence[int]], level: Sequence[int]) -> list[Sequence[int]]:
        """Return each step's highest level, so that no peak is lost. A change is (time, *level)."""
        steps: list[Sequence[int]] = []
        for change in changes:
            step = max(0, (change[0] - self._start_ns) * _LEVEL_STEPS // (self._length_ns + 1))
            if step >= _LEVEL_STEPS:
                break
            steps += [level] * (step + 1 - len(steps))
            if sum(level := change[1:]) >= sum(steps[step]):
                steps[step] = level
        return steps + [level] * (_LEVEL_STEPS - len(steps))

    def _rates(self, flow: Iterable[tuple[int, int, int]]) -> list[float]:
        """Return the bytes a second in each step, with each copy spread over its duration."""
        sums = [0.0] * _LINK_STEPS
        width = (self._length_ns + 1) / _LINK_STEPS
        for time_ns, duration_ns, nbytes in flow:
            start = (time_ns - self._start_ns) / width
            end = min(start + duration_ns / width, _LINK_STEPS)
            if end <= (first := min(int(start), _LINK_STEPS - 1)) + 1 or end <= start:
                sums[first] += nbytes
                continue
            for step in range(first, math.ceil(end)):
                sums[step] += nbytes * (min(end, step + 1) - max(start, step)) / (end - start)
        return [nbytes / width * 1e9 for nbytes in sums]

    def _chart(self, series: _Series, budget: Sequence[float], *, of_sizes: bool) -> Chart:
        """Return a chart of sizes or of rates, with the series stacked, the first at the bottom."""
        rows, length = list(zip(*series.values(), strict=True)), self._length_ns
        peak = max(chain(map(sum, rows), budget, [1]))
        tick = _tick_step(peak, 2 if of_sizes else 10)
        label = format_size if of_sizes else format_rate
        top = math.ceil(peak / tick) * tick
        areas = {
            name: f"M0 {_SIDE}L{_staircase([sum(row[:depth]) for row in rows], top)}V{_SIDE}Z"
            for depth, name in enumerate(series, 1)
        }
        line = f"M{_staircase(budget, top)}" if budget else ""
        y_ticks = {value / top: label(value) for value in range(0, top + 1, tick)}
        times = range(0, length + 1, _tick_step(length, 10))
        x_ticks = {time / length: format_time(time / 1e9) for time in times}
        return Chart(areas, line, label(round(peak)), y_ticks, x_ticks)


def _tick_step(top: float, base: int) -> int:
    """Return the least round step, in base 2 or 10, that divides an axis into few enough parts."""
    steps = (digit * base**power for power in count() for digit in (1, 2, 5) if digit < base)
    return int(next(step for step in steps if top <= step * _MOST_TICKS))


def _staircase(values: Sequence[float], top: int) -> str:
    """Return the data of an SVG path, from the coordinates of its first point on."""
    heights = [round(_SIDE - value * _SIDE / top) for value in values]
    corners = (
        f"H{index * _SIDE / len(heights):g}V{height}"
        for index, height in enumerate(heights)
        if index and height != heights[index - 1]
    )
    return f"0 {heights[0]}{''.join(corners)}H{_SIDE}"
