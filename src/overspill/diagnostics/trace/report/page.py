"""The page. It has no script, and loads nothing."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from importlib.resources import files

from overspill._base.sizes import counted, format_size
from overspill.diagnostics.trace.model import How, Kind, Trace
from overspill.diagnostics.trace.report import charts
from overspill.diagnostics.trace.report.advice import Finding, findings, verdict
from overspill.diagnostics.trace.report.costs import Account, Cost, account_for
from overspill.diagnostics.trace.report.markup import Markup, element
from overspill.diagnostics.trace.report.units import format_rate, format_time

_MOST_SPACES, _MOST_FINDINGS = 8, 10
_HEAD = Markup(
    '<meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_NOUNS = {
    Kind.ARRAY: ("array", "arrays"),
    Kind.WEIGHT: ("weight", "weights"),
    Kind.ADOPTED: ("weight", "weights"),
    Kind.PACKED: ("packed copy", "packed copies"),
    Kind.SCRATCH: ("scratch", "scratch"),
    Kind.CACHE: ("cache", "layers"),
    Kind.TRAINING: ("training", "training"),
    None: ("unnamed", "unnamed"),
}
_TRUNCATED = "Recording stopped before the program did. This page covers only the start of the run."
_EMPTY = (
    "No use of paged memory was seen. A trace shows kernels that point into GPU memory, and what "
    "offload, load and arrays read."
)


def render(trace: Trace) -> str:
    accounts = sorted(map(account_for, trace.spaces), key=lambda each: -each.total.lost_ns)
    parts = [element("h1", "What paging cost")]
    if trace.command:
        parts.append(element("p", element("code", shlex.join(trace.command)), class_="command"))
    if trace.truncated:
        parts.append(element("p", _TRUNCATED, class_="notice"))
    if not accounts:
        parts.append(element("p", _EMPTY, class_="notice"))
    parts += map(_section, accounts[:_MOST_SPACES])
    if rest := accounts[_MOST_SPACES:]:
        lost = format_time(sum(account.total.lost_ns for account in rest))
        parts.append(element("p", f"{len(rest):,} more lost {lost} in all.", class_="note"))
    style = Markup(files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    head = element("head", _HEAD, element("title", "Overspill report"), element("style", style))
    body = element("body", element("main", *parts))
    return f"<!doctype html>\n{element('html', head, body, lang='en')}\n"


def _section(account: Account) -> Markup:
    space, period = account.space, charts.Period.of(account.space)
    link = "Disk" if space.device == "cpu" else "Link"
    parts = [
        element("h2", space.title),
        element("p", *_prose(verdict(account)), class_="verdict"),
        element("dl", *_figures(account, link), class_="figures"),
        charts.residency(space, period),
        charts.link(space, period, f"{link} use"),
    ]
    if found := findings(account, _MOST_FINDINGS):
        rows = (_row(finding, found[0].cost) for finding in found)
        parts += [element("h3", "What cost most"), element("ol", *rows, class_="findings")]
    return element("section", *parts, element("p", " ".join(_notes(account)), class_="note"))


def _figures(account: Account, link: str) -> list[Markup]:
    space, total = account.space, account.total
    slow = "on disk" if space.device == "cpu" else "in host RAM"
    speed = f"fetches ran at {format_rate(account.speed)}"
    figures = [
        (
            "Budget",
            "None" if space.budget is None else format_size(space.budget),
            f"for {format_size(account.peak)} of pages",
        ),
        ("Spilled", format_size(account.peak_spilled), f"at most, {slow}"),
        (
            f"{link} traffic",
            format_size(total.crossed),
            speed if account.is_speed_measured else f"in {total.uses:,} uses",
        ),
        ("Time lost", _lost(total), f"in {format_time(account.span_ns)} of work"),
    ]
    return [
        element("div", element("dt", name), element("dd", value), element("dd", remark))
        for name, value, remark in figures
    ]


def _row(finding: Finding, worst: Cost) -> Markup:
    cost = finding.cost
    one, several = _NOUNS[cost.kind]
    facts = [f"{len(cost.names):,} {several}" if cost.names[1:] else one]
    facts += [format_size(cost.size)] if cost.size else []
    facts.append(counted(cost.uses, "use"))
    ways = {"staged": cost.staged, "moved": cost.moved, "in place": cost.in_place}
    facts += [f"{format_size(nbytes)} {way}" for way, nbytes in ways.items() if nbytes]
    times = {"fetched": cost.stalled_ns, "moved": cost.moved_ns, "in-place": cost.in_place_ns}
    bars = (
        element("i", class_=style, style=f"width:{time / worst.lost_ns:.1%}")
        for style, time in times.items()
        if time
    )
    about = element(
        "div",
        element("code", finding.title, class_="name"),
        element("b", _lost(cost)),
        element("div", *bars, class_="bar"),
        element("p", " · ".join(facts)),
        class_="about",
    )
    action = element("p", *_prose(finding.action), class_="action")
    return element("li", about, element("div", element("p", *_prose(finding.evidence)), action))


def _lost(cost: Cost) -> str:
    is_estimate = cost.in_place_ns * 10 > cost.lost_ns
    return ("≈ " if is_estimate else "") + (format_time(cost.lost_ns) if cost.lost_ns else "0")


def _notes(account: Account) -> list[str]:
    notes = ["Time lost is what work waited for slots and for moves."]
    if account.total.in_place:
        how = "measured" if account.is_speed_measured else "assumed"
        speed = format_rate(account.speed)
        notes.append(f"Uses in place add an estimate (≈), at the {how} speed of {speed}.")
    if any(use.flags is How.GUESSED for use in account.space.uses):
        notes.append(
            "Uses guessed from a kernel's arguments count as reading all of an array once."
        )
    kinds = set(account.space.kinds.values())
    if Kind.ARRAY in kinds:
        notes.append("Of an array, only what use(), numpy() and chunks() declare is seen.")
    if not kinds.isdisjoint((Kind.WEIGHT, Kind.ADOPTED)):
        notes.append("Residency leaves out the slots that weights are staged through.")
    return notes


def _prose(parts: Sequence[str]) -> list[str]:
    return [element("code", part) if index % 2 else part for index, part in enumerate(parts)]
