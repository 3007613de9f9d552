"""Loading a checkpoint. Only pages that differ from what the job holds are written to it."""

from __future__ import annotations

from typing import Any

from overspill._base.errors import CheckpointError
from overspill.arrays.space import Space
from overspill.memory.hashing import differing
from overspill.state.checkpoint.folder import Folder
from overspill.state.checkpoint.manifest import DIGEST, Manifest
from overspill.state.job.adapters import Arrays
from overspill.state.job.device_io import Reach, Run, batches, runs_of
from overspill.state.job.job import Job
from overspill.state.job.restore_target import Landing
from overspill.state.job.schema import Outline, specs_in


def restore_job(path: Any, job: Job, number: int | None) -> dict[str, Any]:
    """It reads the pages twice, so that damage is found before anything is overwritten."""
    folder, landing = Folder(path), Landing(job, may_skip=True)
    manifest = folder.open(number)
    with folder.reading(manifest.number):
        wanted = landing.check(manifest.outline)
    landing.require_agreement(
        wanted,
        digest=lambda spec: manifest.rows[spec.name][:, DIGEST].tobytes(),
        read=lambda spec: folder.contents(manifest, spec),
    )
    folder.verify(manifest, specs_in(wanted.values()))
    state: dict[str, Any] = {}
    for turn in landing.in_turns(wanted):
        state = _land(folder, manifest, landing, turn)
    return state


def restore_space(path: Any, space: Space, number: int | None) -> None:
    folder = Folder(path)
    manifest = folder.open(number)
    keys = [key for key, entry in manifest.outline.items() if entry.kind == Arrays.kind]
    if len(keys) != 1:
        raise CheckpointError(
            f"Checkpoint {manifest.number} of {folder.path} holds {len(keys)} spaces, and not one. "
            "Use overspill.restore."
        )
    landing = Landing(Job({keys[0]: space}, with_random=False), may_skip=True)
    with folder.reading(manifest.number):
        wanted = landing.check({keys[0]: manifest.outline[keys[0]]})
    _land(folder, manifest, landing, wanted)


def _land(folder: Folder, manifest: Manifest, landing: Landing, wanted: Outline) -> dict[str, Any]:
    with Reach(manifest.seed) as reach, folder.reading(manifest.number):
        landing.prepare(wanted, reach)
        items, runs = landing.items, list[Run]()
        for name, digests in reach.digests(items.values()).items():
            differs = differing(digests, manifest.rows[name][:, DIGEST])
            runs += runs_of(name, items[name].spec.nbytes, differs)
        buffer = reach.buffer()
        for batch in batches(runs):
            starts = folder.read(manifest, batch, buffer)
            reach.carry([(items[run.name], run) for run in batch], buffer, starts, into=True)
        landed = reach.digests_of([(items[run.name], run) for run in runs])
        for run, digests in zip(runs, landed, strict=True):
            folder.require_same(manifest, run, digests)
    return landing.finish()
