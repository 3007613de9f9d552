"""`overspill status`, `top`, `suspend`, `resume` and `resize`."""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from overspill._base.errors import OverspillError
from overspill._base.sizes import parse_size
from overspill.cli.paths import Socket
from overspill.cli.terminal import inert, stream

if TYPE_CHECKING:
    from overspill.quota.protocol import Request

Name = Annotated[str, typer.Argument(metavar="NAME", help="As overspill status shows it.")]


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    socket: Socket = None,
) -> None:
    """Show the daemon's pools and tenants."""
    from overspill.cli import overview

    if as_json:
        stream(json.dumps(_status(socket), indent=2) + "\n")
    else:
        overview.console().print(overview.render(_status(socket)))


def top(
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.1, max=3600, help="Between two looks.")
    ] = 1.0,
    socket: Socket = None,
) -> None:
    """Watch the tenants, the largest first, until Ctrl-C. Without a terminal it looks once."""
    from rich.live import Live
    from rich.text import Text

    from overspill.cli import overview

    console, first = overview.console(), overview.render(_status(socket), is_live=True)
    if not console.is_terminal:
        console.print(first)
        return
    screen = Live(first, console=console, screen=True, auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), screen:
        while True:
            screen.refresh()
            time.sleep(interval if interval > 0 else 1)  # NaN passes the option's range
            try:
                screen.update(overview.render(_status(socket), is_live=True))
            except OverspillError as error:  # the daemon may come back
                screen.update(Text(inert(str(error))))


def suspend(name: Name, socket: Socket = None) -> None:
    """Empty a tenant's GPU pages, free its quota, and hold its work."""
    from overspill.quota.protocol import Suspend

    _change(Suspend(name), socket)


def resume(name: Name, socket: Socket = None) -> None:
    """Bring a suspended tenant back. If its quota does not fit, nothing changes."""
    from overspill.quota.protocol import Resume

    _change(Resume(name), socket)


def resize(
    name: Name,
    size: Annotated[str, typer.Argument(metavar="SIZE", help="8GiB, or 25% of the pool.")],
    socket: Socket = None,
) -> None:
    """Change a tenant's quota while it runs."""
    from overspill.quota.protocol import Resize

    parse_size(size, name="quota")
    _change(Resize(name, size), socket)


def _status(socket: Path | None) -> dict[str, Any]:
    from overspill.quota.client import Client
    from overspill.quota.protocol import Overview, Status

    with Client(socket) as client:
        return client.ask(Status(), Overview).status


def _change(request: Request, socket: Path | None) -> None:
    from overspill.quota.client import Client
    from overspill.quota.protocol import Done

    with Client(socket) as client:
        stream(inert(client.ask(request, Done).message) + "\n")
