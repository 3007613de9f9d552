"""This module holds the `--json` option and the paragraph printer that several commands share."""

import shutil
import textwrap
from typing import Annotated

import typer

from overspill.cli.terminal import escape_controls, stream

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
_WIDEST = 100


def show(text: str = "", label: str = "", margin: int = 0) -> None:
    """Print a wrapped paragraph with its label in the margin. Control characters are escaped."""
    width = max(margin + 40, min(shutil.get_terminal_size().columns, _WIDEST))
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    wrapper.initial_indent, wrapper.subsequent_indent = label.ljust(margin), " " * margin
    stream(wrapper.fill(escape_controls(text)) + "\n")
