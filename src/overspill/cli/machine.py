"""What the commands about the machine share: their options, and how they print."""

import shutil
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from overspill._base.errors import ArgumentError
from overspill.cli.paths import expanded
from overspill.cli.terminal import inert, stream

From = Annotated[
    list[Path] | None,
    typer.Option(
        "--from",
        metavar="FILE...",
        help="Read saved output, not this machine. - is standard input.",
    ),
]
MoreFiles = Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="FILE")]
Root = Annotated[
    Path,
    typer.Option(
        metavar="DIR", exists=True, file_okay=False, help="Take DIR for the file system's root."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

PATIENCE = 30.0
"""Seconds to wait for the driver, where an answer matters more than speed."""
_WIDEST = 100


def saved_files(first: list[Path] | None, more: list[Path] | None) -> list[Path]:
    """Click gives an option one value, so the files after the first come as arguments."""
    if more and not first:
        raise ArgumentError(
            f"What is {str(more[0])!r} for? To read saved output, put --from first."
        )
    return [expanded(path) for path in (first or []) + (more or [])]


def show(text: str = "", label: str = "", margin: int = 0) -> None:
    """A wrapped paragraph, with its label in the margin. It is inert in a file too."""
    width = max(margin + 40, min(shutil.get_terminal_size().columns, _WIDEST))
    lines = textwrap.wrap(
        inert(text),
        width,
        initial_indent=label.ljust(margin),
        subsequent_indent=" " * margin,
        break_long_words=False,
        break_on_hyphens=False,
    )
    stream("\n".join(lines) + "\n")
