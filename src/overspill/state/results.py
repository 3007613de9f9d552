"""This module holds the public results of checkpoints and migrations."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckpointInfo:
    """This describes a checkpoint that was just written."""

    number: int  # A folder's checkpoints are numbered from 1.
    total_bytes: int
    written_bytes: int  # Only the pages that had changed were written.


@dataclass(frozen=True, slots=True, kw_only=True)
class MigrationProgress:
    """This says how far a migration has come."""

    total_bytes: int
    sent_bytes: int  # A page that was sent again counts again.
    dirty_bytes: tuple[int, ...]  # The destination lacked so much at the start of each round.
    bytes_per_second: float | None
    pause_seconds: float | None  # The job stood still so long. It is None until the job has moved.
