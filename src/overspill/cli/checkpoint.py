"""This module is the command `overspill checkpoint`."""

from __future__ import annotations

import datetime
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from overspill._base.errors import CheckpointError
from overspill._base.sizes import counted, format_size
from overspill.cli.common import Json
from overspill.cli.paths import expanded
from overspill.cli.terminal import escape_controls, say, stream

if TYPE_CHECKING:
    from overspill.state.checkpoint.folder import CheckpointFolder
    from overspill.state.job.schema import StateEntry

checkpoint = typer.Typer(no_args_is_help=True, help="Check, describe, export or prune checkpoints.")

Where = Annotated[
    Path, typer.Argument(metavar="FOLDER", help="What checkpoint() wrote to.", readable=False)
]
Number = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Which checkpoint.", show_default="the last")
]


@checkpoint.command()
def verify(
    path: Where,
    number: Number = None,
    every: Annotated[bool, typer.Option("--all", help="Check each of them.")] = False,
) -> None:
    """Read every page, and compare it with its digest. It exits with 1 if any is wrong."""
    from overspill.state.checkpoint.reader import verify_checkpoint

    folder, is_intact = _folder(path), True
    for each in folder.checkpoints() if every else [number]:
        try:
            found = verify_checkpoint(folder, each)
            stream(f"Checkpoint {found.number} is intact: {format_size(found.total_bytes)}.\n")
        except CheckpointError as error:
            say(f"overspill: {error}")
            is_intact = False
    raise typer.Exit(0 if is_intact else 1)


@checkpoint.command()
def info(path: Where, number: Number = None, as_json: Json = False) -> None:
    """List a folder's checkpoints, and what one of them holds. It reads no pages."""
    folder, state = _folder(path), {}
    summaries = [_summary(folder, each) for each in folder.checkpoints()]
    last = max((each["number"] for each in summaries if not each["problem"]), default=None)
    if (number := number or folder.named or last) is not None:
        state = {key: _contents(entry) for key, entry in folder.open(number).schema.items()}
    described = {"checkpoints": summaries, "number": number, "state": state}
    stream(json.dumps(described, indent=2) + "\n" if as_json else _rendered(described))
    raise typer.Exit(1 if number is None else 0)


@checkpoint.command()
def export(
    path: Where,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What to write.", readable=False)],
    number: Number = None,
    only: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="One key of the state, which the names then lack."),
    ] = None,
) -> None:
    """Write a checkpoint's tensors and arrays as safetensors."""
    from overspill.state.checkpoint import exporting

    specs = exporting.export(_folder(path), number, expanded(file), only)
    size = format_size(sum(spec.nbytes for _, spec in specs))
    say(f"overspill: {file} has {counted(len(specs), 'tensor')}, {size}")


@checkpoint.command()
def prune(
    path: Where, keep: Annotated[int, typer.Option(metavar="N", min=1, help="How many to keep.")]
) -> None:
    """Verify the last checkpoints, and remove the others and the pages that only those use."""
    from overspill.state.checkpoint import pruning

    say(f"overspill: removed {counted(len(pruning.prune(_folder(path), keep)), 'checkpoint')}")


def _folder(path: Path) -> CheckpointFolder:
    from overspill.state.checkpoint.folder import CheckpointFolder

    return CheckpointFolder(path)


def _summary(folder: CheckpointFolder, number: int) -> dict[str, Any]:
    try:
        manifest = folder.open(number)
    except CheckpointError as error:
        return {"number": number, "problem": str(error)}
    sizes = {"total_bytes": manifest.total_bytes, "written_bytes": manifest.written_bytes}
    return {"number": number, "problem": None, "time": manifest.time, **sizes}


def _contents(entry: StateEntry) -> dict[str, Any]:
    items = [
        {"name": s.name, "dtype": s.dtype_name, "shape": s.unpermuted_shape, "bytes": s.nbytes}
        for part in entry.parts
        for s in part.items
    ]
    value = entry.parts[0].values
    is_simple = entry.kind == "value" and not isinstance(value, dict | list)
    return {"kind": entry.kind, "items": items} | ({"value": value} if is_simple else {})


def _rendered(described: dict[str, Any]) -> str:
    lines = [f"{'Number':>6}  {'Taken':19}  {'Size':>10}  {'Written':>10}"]
    for each in described["checkpoints"]:
        if each["problem"]:
            lines.append(f"{each['number']:6}  {each['problem']}")
            continue
        taken = datetime.datetime.fromtimestamp(each["time"])
        total, written = format_size(each["total_bytes"]), format_size(each["written_bytes"])
        lines.append(f"{each['number']:6}  {taken}  {total:>10}  {written:>10}")
    if described["number"] is not None:
        lines += ["", f"Checkpoint {described['number']} holds:"]
    for key, entry in described["state"].items():
        items = entry["items"]
        if entry["kind"] == "space":
            lines += (f"  {i['name']!r}: {i['dtype']} {tuple(i['shape'])}" for i in items)
        elif items:
            size = format_size(sum(item["bytes"] for item in items))
            lines.append(f"  {key!r}: {entry['kind']}, {counted(len(items), 'tensor')}, {size}")
        else:
            lines.append(f"  {key!r}: {entry['value']!r:.60}" if "value" in entry else f"  {key!r}")
    return escape_controls("\n".join(lines)) + "\n"
