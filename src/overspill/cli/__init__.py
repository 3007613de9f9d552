"""The `overspill` command: argument parsing and rendering, nothing else."""

import importlib
import sys
import warnings
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from overspill._base.errors import ArgumentError, BudgetError, OverspillError
from overspill.cli.terminal import say

_EXPLAINING = {"rich_help_panel": "Explaining the cost"}
_SHARING = {"rich_help_panel": "Sharing a GPU"}
_COMMANDS: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": ("generate", {}),
    "run": ("run", {"context_settings": {"allow_interspersed_args": False}}),
    **{name: (name, {}) for name in ("doctor", "configure", "select", "checkpoint", "bench")},
    **{name: (name, _EXPLAINING) for name in ("plan", "report", "simulate")},
    "daemon": ("daemon", _SHARING),
    **dict.fromkeys(("status", "top", "suspend", "resume", "resize"), ("tenants", _SHARING)),
}
"""Each one's module, and its options."""


def make_app(names: Iterable[str] = _COMMANDS) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_options)
    for name in names:
        module, options = _COMMANDS[name]
        command = getattr(importlib.import_module(f"overspill.cli.{module}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(**options)(command)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"overspill {version('overspill')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run what does not fit in GPU memory, with bit-identical results."""


def main() -> None:
    """Exit with 2 for a wrong call, and 1 for any other failure."""
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    named = _COMMANDS.keys() & sys.argv[1:2]  # setting up the others takes a fifth of a start
    try:
        make_app(named or _COMMANDS)(prog_name="overspill")
    except (OverspillError, OSError) as error:
        say(f"overspill: {error}")
        sys.exit(2 if isinstance(error, ArgumentError | BudgetError) else 1)
