"""What checkpoints and migrations say of themselves."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckpointInfo:
    number: int
    """Its place in its folder, from 1."""
    total_bytes: int
    written_bytes: int
    """Of the pages that had changed."""


@dataclass(frozen=True, slots=True, kw_only=True)
class MigrationProgress:
    total_bytes: int
    sent_bytes: int
    """Pages that were sent again count again."""
    dirty_bytes: tuple[int, ...]
    """What the destination lacked at the start of each round."""
    bytes_per_second: float | None
    pause_seconds: float | None
    """How long the job stood still at the end. None until it has moved."""
