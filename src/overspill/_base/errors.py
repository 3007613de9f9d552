"""This module defines Overspill's exceptions and its warning."""

import contextlib
import os
import sys
import warnings
from pathlib import Path
from typing import Any


class OverspillError(Exception):
    """This is the base of every error that Overspill raises."""


class ArgumentError(OverspillError, ValueError):
    """An argument is malformed, ambiguous, or names something that cannot be used."""


class BudgetError(OverspillError, ValueError):
    """The budget is below the minimum that works."""


class NoRoomError(OverspillError, MemoryError):
    """There is too little GPU memory, host RAM or disk."""


class CheckpointError(OverspillError):
    """A checkpoint is missing, incomplete or damaged."""


class MigrationError(OverspillError):
    """The migration failed. The source keeps the whole state, and the destination must not run."""


class PauseError(MigrationError):
    """The job cannot move within `max_pause`. It would pause for `needed_seconds`."""

    def __init__(self, message: str, needed_seconds: float = 0.0) -> None:
        super().__init__(message)
        self.needed_seconds = needed_seconds


class HandoverError(OverspillError):
    """The connection broke at the very end. The state is whole on this side, but the other side
    may be running, so this one must not. On the destination, `state` is what arrived."""

    def __init__(self, message: str, state: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.state = state


class UnsupportedError(OverspillError):
    """The machine, its driver or the installed packages cannot do what was asked."""


class OverspillWarning(UserWarning):
    """Results are right, but something is slower or takes more memory than was asked for."""


def warn(message: str) -> None:
    """Issue a warning that points at the nearest caller outside this package and contextlib."""
    ours = (f"{Path(__file__).parents[1]}{os.sep}", contextlib.contextmanager.__code__.co_filename)
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, OverspillWarning, stacklevel=level)
