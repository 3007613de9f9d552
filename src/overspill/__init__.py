"""Overspill, a pager for GPU memory.

The names in `__all__` are the public interface. Every submodule is private. Importing the package
loads neither PyTorch nor the CUDA driver.
"""

from typing import TYPE_CHECKING

from overspill import _api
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

if TYPE_CHECKING:
    from overspill.torch.cache.cache import KVCache

__all__ = [
    "ArgumentError",
    "BudgetError",
    "CheckpointError",
    "KVCache",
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

if not TYPE_CHECKING:

    def __getattr__(name: str) -> type:
        if name != "KVCache":
            raise AttributeError(f"module 'overspill' has no attribute {name!r}")
        return _api.kv_cache_class()
