"""This module writes traces that a test has made up."""

from pathlib import Path

from overspill.diagnostics.trace.file import dump


def write(trace, path):
    with Path(path).open("w", encoding="ascii") as file:
        dump(trace, file)
