"""What to do about each cost, from the evidence in the trace. Code is set between backticks."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate

from overspill._base.sizes import GRANULE, format_enough, format_size, round_up
from overspill.diagnostics.trace.model import Kind
from overspill.diagnostics.trace.report.costs import Account, Cost, merged
from overspill.memory.tracing import PACKED_SUFFIX

_LEAST_TURNS = 4
_THRASHING = 4  # moves of one page
_CLEARLY_HOTTER = 1.5
_NEGLIGIBLE = 1 / 100  # of the time
_MOST_KEPT = 3
_NUMBER = re.compile(r"(?<![^. ])[0-9]+(?![^. ])")
_WEIGHTS = (Kind.WEIGHT, Kind.ADOPTED, Kind.PACKED)


class Remedy(Enum):
    READ_MOSTLY = auto()
    LEAVE_ON_HOST = auto()
    CHUNKS = auto()
    HOLD = auto()
    PREFETCH = auto()
    KEEP = auto()
    STAGED = auto()
    HIDDEN = auto()
    UNTIMED = auto()
    IN_PLACE = auto()
    PACKED = auto()
    SETTLED = auto()
    PLACED = auto()
    RESTLESS = auto()


# What happened, and what to do.
_TEXTS = {
    Remedy.READ_MOSTLY: (
        "The CPU and the GPU took {turns} turns on it, and seldom wrote.",
        "Call `advise(read_mostly=True)`, so that each side keeps a copy.",
    ),
    Remedy.LEAVE_ON_HOST: (
        "The CPU and the GPU took {turns} turns on it, and its pages went back and forth.",
        'Leave it in one place with `advise(preferred="host")`, or do more on each side before '
        "handing it over.",
    ),
    Remedy.CHUNKS: (
        "It is larger than the budget, and work waited for {unhidden} of it to cross.",
        "Sweep it with `chunks()`, which fetches the next piece while one is in use.",
    ),
    Remedy.HOLD: (
        "It was evicted and brought back: {moved} moved, for a size of {size}.",
        "Raise the budget by up to {whole}, or sweep it with `chunks()`, which evicts less.",
    ),
    Remedy.PREFETCH: (
        "It fits the budget, but {in_place} was used where it lay, spilled.",
        "Call `prefetch()` on it before the work, or declare it in `space.use()`.",
    ),
    Remedy.KEEP: (
        "It spills, though it is read more often than weights that are resident.",
        "Give `offload` or `load` `keep={keep}`.",
    ),
    Remedy.STAGED: (
        "It was fetched ahead, but the {link} could not keep up with the work.",
        "Raise the budget by {more}, or do more work for each read, as with a larger batch.",
    ),
    Remedy.HIDDEN: (
        "It was fetched ahead, and work hardly waited for it.",
        "Nothing: more memory would gain little here.",
    ),
    Remedy.UNTIMED: (
        "It was copied beside the work. Such copies are not timed.",
        "If the {link} is busy, raise the budget by {more}, or use {smaller}.",
    ),
    Remedy.IN_PLACE: (
        "It was used where it lay, spilled, which does not overlap with other work.",
        "Raise the budget by {more}.",
    ),
    Remedy.PACKED: ("A packed copy has since taken its place.", "Nothing."),
    Remedy.SETTLED: ("It spilled at first, and was resident by its last use.", "Nothing."),
    Remedy.PLACED: ("Its pages moved to where they were wanted, and stayed.", "Nothing."),
    Remedy.RESTLESS: (
        "Its pages moved again and again: {moved} in all.",
        "Raise the budget by {whole}. If it is a tenant's and keeps changing, raise the quota.",
    ),
}
_MOSTLY_MOVES = " Most of the time went on moving its pages."
_MOSTLY_IN_PLACE = " Most of the time went on uses that were not fetched, such as a first one."


@dataclass(frozen=True, slots=True)
class Finding:
    title: str
    """A name, or a pattern that stands for several."""
    cost: Cost
    remedy: Remedy
    evidence: list[str]
    action: list[str]
    """This and the evidence are prose and code by turns, so that no name is ever parsed."""


def findings(account: Account, most: int) -> list[Finding]:
    """The costliest first. A model's layers that are alike, and fare alike, count as one."""
    judge = _Judge(account)
    groups: dict[tuple[str, Kind | None, Remedy], list[Cost]] = {}
    for cost in account.costs:
        if cost.crossed or cost.lost_ns:
            is_layer = cost.kind in (*_WEIGHTS, Kind.CACHE)
            pattern = _NUMBER.sub("*", cost.names[0]) if is_layer else cost.names[0]
            groups.setdefault((pattern, cost.kind, judge.remedy(cost)), []).append(cost)
    totals = [(pattern, remedy, merged(costs)) for (pattern, _, remedy), costs in groups.items()]
    totals.sort(key=lambda total: (-total[2].lost_ns, -total[2].crossed))
    return [_finding(*total, account) for total in totals[:most]]


def verdict(account: Account) -> list[str]:
    budget, total = account.space.budget, account.total
    if not (total.crossed or total.lost_ns):
        if account.peak_spilled:
            return ["What spilled was not seen in use."]
        return ["Nothing spilled, so paging cost nothing."]
    cost = f"Paging took {_share(total.lost_ns, account.span_ns)} of the time."
    if budget is None or account.needed <= budget:
        return [f"{cost} The last budget would hold everything."]
    more = format_size(account.needed - budget)
    return [
        f"{cost} A budget of ",
        format_enough(account.needed),
        f", which is {more} more, would hold everything.",
    ]


def _share(lost_ns: int, span_ns: int) -> str:
    """Estimates, and waits on several streams, can add up to more than the whole."""
    if lost_ns <= span_ns * _NEGLIGIBLE:
        return f"less than {_NEGLIGIBLE:.0%}"
    return f"about {lost_ns / span_ns:.0%}" if lost_ns < span_ns else "most"


class _Judge:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._budget = account.space.budget
        self._waits_matter = account.total.stalled_ns > account.span_ns * _NEGLIGIBLE
        resident = [
            (_heat(cost), cost.size - cost.spilled_at_end)
            for cost in account.costs
            if cost.kind is Kind.WEIGHT and not self._is_packed(cost)
        ]
        resident.sort()
        self._heats = [heat for heat, _ in resident]
        self._colder_bytes = [0, *accumulate(size for _, size in resident)]

    def remedy(self, cost: Cost) -> Remedy:
        if cost.kind is Kind.ARRAY:
            return self._for_array(cost)
        if cost.most_moves >= _THRASHING and cost.moved_ns * 2 > cost.lost_ns:
            return Remedy.RESTLESS
        if self._is_packed(cost):
            return Remedy.PACKED
        if not (cost.spilled_at_end or cost.staged):
            return Remedy.SETTLED if cost.spilled else Remedy.PLACED
        if cost.kind in (Kind.CACHE, Kind.TRAINING) and cost.staged >= cost.in_place:
            return Remedy.UNTIMED
        if not cost.spilled_at_end:
            return Remedy.SETTLED if cost.spilled else Remedy.HIDDEN
        # One use in place, as before a plan is made, is no pattern.
        is_in_place = cost.in_place > cost.staged or (
            cost.in_place > cost.spilled and cost.in_place_ns > cost.stalled_ns
        )
        if not (is_in_place or self._waits_matter):
            return Remedy.HIDDEN
        if cost.kind is Kind.WEIGHT and self._deserves_keeping(cost):
            return Remedy.KEEP
        return Remedy.IN_PLACE if is_in_place else Remedy.STAGED

    def _for_array(self, cost: Cost) -> Remedy:
        if cost.turns >= _LEAST_TURNS and cost.moved * 2 > cost.crossed:
            seldom_written = cost.writes * _LEAST_TURNS <= cost.turns
            return Remedy.READ_MOSTLY if seldom_written else Remedy.LEAVE_ON_HOST
        if cost.staged >= cost.moved + cost.in_place:
            return Remedy.STAGED if self._waits_matter else Remedy.HIDDEN
        if self._budget is not None and cost.size > self._budget:
            return Remedy.CHUNKS
        if cost.in_place > cost.moved:
            return Remedy.IN_PLACE if cost.turns >= _LEAST_TURNS else Remedy.PREFETCH
        return Remedy.HOLD if cost.most_moves >= _THRASHING else Remedy.PLACED

    def _is_packed(self, cost: Cost) -> bool:
        return self._account.space.kinds.get(cost.names[0] + PACKED_SUFFIX) is Kind.PACKED

    def _deserves_keeping(self, cost: Cost) -> bool:
        """Otherwise it would only push out another that is read as often."""
        colder = self._colder_bytes[bisect_right(self._heats, _heat(cost) / _CLEARLY_HOTTER)]
        return colder >= cost.spilled_at_end and cost.size + GRANULE <= (self._budget or 0)


def _heat(cost: Cost) -> float:
    return cost.used / cost.size if cost.size else 0.0


def _finding(pattern: str, remedy: Remedy, cost: Cost, account: Account) -> Finding:
    shortfall = max(account.needed - (account.space.budget or account.needed), 0)
    whole = min(cost.size, shortfall) or cost.size
    values = {
        "turns": f"{cost.turns:,}",
        "size": format_size(cost.size),
        "moved": format_size(cost.moved),
        "in_place": format_size(cost.in_place),
        "unhidden": format_size(cost.in_place + cost.moved),
        "more": _in_pages(min(cost.spilled, whole) or whole),
        "whole": _in_pages(whole),
        "keep": json.dumps(cost.names[:_MOST_KEPT], ensure_ascii=False),
        "link": "disk" if account.space.device == "cpu" else "link",
        "smaller": "a shorter context" if cost.kind is Kind.CACHE else "a smaller batch",
    }
    evidence, action = (
        [part.format(**values) for part in template.split("`")] for template in _TEXTS[remedy]
    )
    if remedy in (Remedy.HIDDEN, Remedy.STAGED) and cost.stalled_ns * 2 < cost.lost_ns:
        evidence[-1] += _MOSTLY_MOVES if cost.moved_ns > cost.in_place_ns else _MOSTLY_IN_PLACE
    return Finding(pattern if cost.names[1:] else cost.names[0], cost, remedy, evidence, action)


def _in_pages(nbytes: int) -> str:
    return format_size(round_up(nbytes, GRANULE))
