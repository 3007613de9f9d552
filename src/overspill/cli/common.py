"""This module holds the options and the paragraph printer that several commands share."""

import shutil
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from overspill._base.errors import ArgumentError
from overspill.cli.paths import expanded
from overspill.cli.terminal import escape_controls, stream

_FROM_HELP = "Read saved output, not this machine. - is standard input."
_ROOT_HELP = "Treat DIR as the file system's root."
From = Annotated[list[Path] | None, typer.Option("--from", metavar="FILE...", help=_FROM_HELP)]
MoreFiles = Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="FILE")]
Root = Annotated[Path, typer.Option(metavar="DIR", exists=True, file_okay=False, help=_ROOT_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

DRIVER_SECONDS = 30.0  # Commands wait this long where an answer matters more than speed.
_WIDEST = 100


def saved_files(first: list[Path] | None, more: list[Path] | None) -> list[Path]:
    """Return the files of --from. Click gives an option one value, so the rest are arguments."""
    if more and not first:
        raise ArgumentError(f"To read saved output from {str(more[0])!r}, put --from before it.")
    return [expanded(path) for path in (first or []) + (more or [])]


def show(text: str = "", label: str = "", margin: int = 0) -> None:
    """Print a wrapped paragraph with its label in the margin. Control characters are escaped."""
    width = max(margin + 40, min(shutil.get_terminal_size().columns, _WIDEST))
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    wrapper.initial_indent, wrapper.subsequent_indent = label.ljust(margin), " " * margin
    stream(wrapper.fill(escape_controls(text)) + "\n")
