"""What `overspill checkpoint info` says."""

from __future__ import annotations

from typing import Any

from overspill._base.errors import CheckpointError
from overspill.state.checkpoint.folder import Folder
from overspill.state.job.schema import PLAIN, Entry, specs_in


def describe(folder: Folder, number: int | None) -> dict[str, Any]:
    """What it holds is told of that checkpoint, or else of the last that opens, if any does."""
    summaries = [_summary(folder, each) for each in folder.existing()]
    if number is None and folder.named is None:
        number = max((each["number"] for each in summaries if not each["problem"]), default=None)
        if number is None:
            return {"checkpoints": summaries, "number": None, "state": {}}
    manifest = folder.open(number)
    state = {key: _contents(entry) for key, entry in manifest.outline.items()}
    return {"checkpoints": summaries, "number": manifest.number, "state": state}


def _summary(folder: Folder, number: int) -> dict[str, Any]:
    try:
        manifest = folder.open(number)
    except CheckpointError as error:
        return {"number": number, "problem": str(error)}
    sizes = {"total_bytes": manifest.total_bytes, "written_bytes": manifest.written_bytes}
    return {"number": number, "problem": None, "time": manifest.time, **sizes}


def _contents(entry: Entry) -> dict[str, Any]:
    items = [
        {
            "name": spec.name,
            "dtype": spec.dtype if isinstance(spec.dtype, str) else "records",
            "shape": spec.natural_shape,
            "bytes": spec.nbytes,
        }
        for spec in specs_in([entry])
    ]
    value = entry.parts[0].values
    is_simple = entry.kind == PLAIN and not isinstance(value, dict | list)
    return {"kind": entry.kind, "items": items} | ({"value": value} if is_simple else {})
