"""Knowing when each weight was last written, which is what proves a copy of it current."""

from __future__ import annotations

import itertools
from typing import Protocol

import torch

from overspill.memory.interposer import interposer
from overspill.torch import compat
from overspill.torch.storage import bytes_of
from overspill.torch.weights.registry import Watched

ANY_TIME = (1 << 64) - 1
"""The time of the last write to a weight that could be written without the tracker knowing."""

_clock = itertools.count(1)


class WriteTracker(Protocol):
    """A write gets its time once it has been queued on a stream.

    So a copy is current if it was made after all the work that was queued at some `now`, and the
    weight's `last_write` is no later than that.
    """

    def now(self) -> int: ...

    def last_write(self, weight: Watched, view: torch.Tensor | None = None) -> int:
        """Any view of the weight that the caller has at hand makes this faster."""

    def was_quiet(self) -> bool:
        """Return whether nothing that could have written every weight ran since the last call."""


class FlagTracker:
    """The tracker for `offload`, which knows whether a weight's address has left PyTorch.

    A weight carries PyTorch's copy-on-write flag from the moment it gets its address, and PyTorch
    lowers the flag before it gives anyone a pointer to write through. The flag is raised again
    only after an operator that had it up when it began. So while the flag is up, nothing else
    has the address.
    """

    def now(self) -> int:
        return next(_clock)

    def last_write(self, weight: Watched, view: torch.Tensor | None = None) -> int:
        if view is None:
            if (storage := weight.storage()) is None:
                return ANY_TIME
            view = bytes_of(storage)
        return weight.written_at if compat.is_unwritten(view) else ANY_TIME

    def was_quiet(self) -> bool:
        return True

    @staticmethod
    def note_write(weight: Watched, view: torch.Tensor, *, kept_no_pointer: bool) -> None:
        weight.written_at = next(_clock)
        if kept_no_pointer and not compat.is_unwritten(view):
            with torch.inference_mode(False):
                contents = bytes_of(view.untyped_storage())
                if compat.address_for_reading(contents) == weight.address:
                    compat.mark_unwritten(contents)


class LaunchTracker:
    """The tracker under `overspill run`, where the interposer sees every launch and copy."""

    def __init__(self) -> None:
        self._interposer = interposer()
        self._asked_at = self.now()

    def watch(self, weight: Watched) -> None:
        self._interposer.ovs_run_watch(weight.address, weight.nbytes)

    def unwatch(self, weight: Watched) -> None:
        self._interposer.ovs_run_unwatch(weight.address)

    def now(self) -> int:
        return int(self._interposer.ovs_run_write_clock())

    def last_write(self, weight: Watched, view: torch.Tensor | None = None) -> int:
        if not weight.is_at_home:
            return ANY_TIME
        return int(self._interposer.ovs_run_last_write(weight.address, weight.nbytes))

    def was_quiet(self) -> bool:
        asked_at, self._asked_at = self._asked_at, self.now()
        return bool(self._interposer.ovs_run_last_unknown_write() <= asked_at)
