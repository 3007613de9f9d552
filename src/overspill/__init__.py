"""Overspill, a pager for GPU memory.

The names in `__all__` are the public interface. Every submodule is private. Importing the package
loads neither PyTorch nor the CUDA driver.
"""

from overspill._api import enable, load, offload, release, stats
from overspill._errors import (
    ArgumentError,
    BudgetError,
    CheckpointError,
    NoRoomError,
    OverspillError,
    OverspillWarning,
    UnsupportedError,
)
from overspill.memory.stats import Stats

__all__ = [
    "ArgumentError",
    "BudgetError",
    "CheckpointError",
    "NoRoomError",
    "OverspillError",
    "OverspillWarning",
    "Stats",
    "UnsupportedError",
    "enable",
    "load",
    "offload",
    "release",
    "stats",
]
