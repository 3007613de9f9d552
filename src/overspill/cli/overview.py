"""Drawing the daemon's status."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from overspill._base.sizes import format_size

Figures = Mapping[str, Any]

_WIDTH_OF_A_PIPE = 1000
_COLOURS = {"running": "green", "waiting": "yellow", "stuck": "red", "thrashing": "red"}
_SIZES = ("quota", "resident", "spilled", "borrowed")


def console() -> Console:
    return Console() if Console().is_terminal else Console(width=_WIDTH_OF_A_PIPE)


def render(status: Figures, *, is_live: bool = False) -> RenderableType:
    return Group(*_parts(status, is_live))


def _parts(status: Figures, is_live: bool) -> Iterator[RenderableType]:
    yield Text(f"Policy: {status['policy']}")
    for device in status["devices"]:
        tenants = [tenant for tenant in status["tenants"] if tenant["device"] == device["id"]]
        if is_live:
            tenants.sort(key=lambda tenant: -tenant["resident_bytes"])
        yield Text()
        yield _heading(device)
        yield _table(tenants) if tenants else Text("No tenants.", "dim")
    if status["queue"]:
        yield Text("\nQueued", "bold")
    for job in status["queue"]:
        quota, waited = format_size(job["quota_bytes"]), job["waited_seconds"]
        yield _plain(f"{job['name']} ({job['user']}) has waited {waited:,.0f} s for {quota}")


def _heading(device: Figures) -> Text:
    title = "CPU" if device["index"] is None else f"GPU {device['index']}, {device['name']}"
    figures = {"resident": "resident", "reserved": "guaranteed", "capacity": "for tenants"}
    parts = [f"{format_size(device[f'{key}_bytes'])} {label}" for key, label in figures.items()]
    if device["other_bytes"]:
        parts.append(f"{format_size(device['other_bytes'])} in contexts and other programs")
    return Text.assemble((title, "bold"), ": ", ", ".join(parts))


def _table(tenants: Sequence[Figures]) -> Table:
    table = Table(box=None, pad_edge=False, collapse_padding=True, header_style="dim")
    for name in ("name", "user"):
        table.add_column(name.upper(), overflow="fold")
    table.add_column("STATE", no_wrap=True)
    for name in (*_SIZES, "link/s", "stall"):
        table.add_column(name.upper(), justify="right", no_wrap=True)
    for tenant in tenants:
        state = tenant["state"]
        if tenant["is_thrashing"] and state != "stuck":
            state = "thrashing"
        table.add_row(
            _plain(tenant["name"]),
            _plain(tenant["user"]),
            Text(state, _COLOURS.get(state, "")),
            *(_short(tenant[f"{name}_bytes"]) for name in _SIZES),
            _short(tenant["traffic_bytes_per_second"]),
            f"{tenant['stall_share']:.0%}",
        )
    return table


def _short(nbytes: int) -> str:
    for power, unit in ((30, "Gi"), (20, "Mi"), (10, "Ki")):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.1f}".removesuffix(".0") + unit
    return str(nbytes)


def _plain(text: str) -> Text:
    """With no markup, and nothing that could move the cursor or turn the line around."""
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in text))
