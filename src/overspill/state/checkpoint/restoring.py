"""This module loads a checkpoint. It writes only the pages that differ from what the job holds."""

import contextlib
from typing import Any

from overspill._base.errors import CheckpointError
from overspill.memory.hashing import differing
from overspill.state.checkpoint.folder import CheckpointFolder, PageReader
from overspill.state.checkpoint.manifest import ALIGNMENT, DIGEST
from overspill.state.job.job import JobState
from overspill.state.job.pages import DeviceIO, batches
from overspill.state.job.restore_target import RestoreTarget
from overspill.state.job.schema import Schema, specs_in


def restore_job(path: Any, job: JobState, number: int | None) -> dict[str, Any]:
    """Load a checkpoint. It is read twice, to find damage before anything is overwritten."""
    folder, target = CheckpointFolder(path), RestoreTarget(job, may_skip=True)
    reader = PageReader(folder, manifest := folder.open(number))
    with folder.reporting_damage(manifest.number):
        wanted, pages = target.check(manifest.schema), manifest.pages
        target.require_ties_agree(wanted, lambda n: pages[n][:, DIGEST].tobytes(), reader.contents)
        reader.verify(pages.select(specs_in(wanted)).rows)
    # What may yet reject its state is loaded first, so that the rest is then still untouched.
    for key in [key for key in wanted if key in job.adapters and job.adapters[key].may_reject]:
        _load(reader, target, {key: wanted.pop(key)})
    return _load(reader, target, wanted)


def restore_space(path: Any, space: Any, number: int | None) -> None:
    manifest = (folder := CheckpointFolder(path)).open(number)
    spaces = {key: entry for key, entry in manifest.schema.items() if entry.kind == "space"}
    if len(spaces) != 1:
        raise CheckpointError(
            f"Checkpoint {manifest.number} of {folder.path} holds {len(spaces)} spaces, and not "
            "one. Use overspill.restore."
        )
    target = RestoreTarget(JobState(dict.fromkeys(spaces, space), with_random=False), may_skip=True)
    with folder.reporting_damage(manifest.number):
        target.check(spaces)
    _load(PageReader(folder, manifest), target, spaces)


def _load(reader: PageReader, target: RestoreTarget, wanted: Schema) -> dict[str, Any]:
    pages = reader.manifest.pages.select(specs_in(wanted))
    with contextlib.closing(DeviceIO(reader.manifest.seed)) as io:
        with reader.folder.reporting_damage(reader.manifest.number):
            target.prepare(wanted, io)
            is_stale = differing(io.scan(target.items).rows, pages.rows[:, DIGEST])
            runs, buffer = pages.runs(is_stale), io.new_buffer()
            for batch in batches(runs, ALIGNMENT):
                reader.read(pages.rows[pages.indices(batch)], buffer)
                io.copy(target.items, batch, buffer, to_items=True, alignment=ALIGNMENT)
            reader.compare(pages.rows[is_stale], io.hash(target.items, runs))
        return target.finish(io)
