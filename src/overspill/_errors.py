"""What Overspill raises and warns of."""

import sys
import warnings
from pathlib import Path


class OverspillError(Exception):
    """The base of every error that Overspill raises."""


class ArgumentError(OverspillError, ValueError):
    """An argument is malformed, ambiguous, or names something that cannot be used."""


class BudgetError(OverspillError, ValueError):
    """The budget is below the least that works."""


class NoRoomError(OverspillError, MemoryError):
    """There is too little GPU memory, host RAM or disk."""


class CheckpointError(OverspillError):
    """A checkpoint is missing, incomplete or damaged."""


class UnsupportedError(OverspillError):
    """The machine, its driver or the installed packages cannot do what was asked."""


class OverspillWarning(UserWarning):
    """Results are right, but something is slower or takes more memory than was asked for."""


def warn(message: str) -> None:
    """Warn, blaming the nearest caller outside this package."""
    package = str(Path(__file__).parent)
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, OverspillWarning, stacklevel=level)
