"""This module renders the report from page.html. The page has no script, and loads nothing."""

import re
import shlex
import unicodedata

import jinja2

from overspill._base.sizes import counted, format_enough, format_size
from overspill.diagnostics.formatting import format_rate, format_time
from overspill.diagnostics.trace.model import Trace
from overspill.diagnostics.trace.report.advice import NEGLIGIBLE_SHARE, Advisor
from overspill.diagnostics.trace.report.charts import Timeline
from overspill.diagnostics.trace.report.costs import SpaceCosts
from overspill.memory.tracing import NameKind

_LONGEST_TEXT = 400
_NOT_ASCII = re.compile(r"[^\x20-\x7e]")
_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")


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

    def shown(match: re.Match[str]) -> str:
        return ascii(match[0])[1:-1] if unicodedata.category(match[0]) in _INVISIBLE else match[0]

    if type(value) is not str:  # It is a number, or markup that the template made.
        return value
    return _NOT_ASCII.sub(shown, value[:_LONGEST_TEXT]) + "…" * (len(value) > _LONGEST_TEXT)
