"""A write tracker knows when each weight was last written, which proves a copy current.

A write gets its time once it has been queued on a stream. So a copy is current if it was made after
all the work that was queued at some `now`, and the weight's `last_write` is no later than that.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from overspill.memory.interposer import interposer
from overspill.torch import compat
from overspill.torch.storage import bytes_of
from overspill.torch.weights.weight import Weight

ANY_TIME = (1 << 64) - 1
"""This is the time of the last write to a weight that could be written unseen."""

_clock = itertools.count(1)


class FlagTracker:
    """This is the tracker for `offload`, which knows whether a weight's address has left PyTorch.

    A weight carries PyTorch's copy-on-write flag from the moment it gets its address, and PyTorch
    lowers the flag before it gives anyone a pointer to write through. The flag is raised again
    only after an operator that had it up when it began. So while the flag is up, nothing else
    has the address.
    """

    def now(self) -> int:
        return next(_clock)

    def last_write(self, weight: Weight, view: torch.Tensor | None = None) -> int:
        """Any view of the weight that the caller has at hand makes this faster."""
        if view is None:
            if (storage := weight.storage()) is None:
                return ANY_TIME
            view = bytes_of(storage)
        return weight.written_at if compat.is_clean(view) else ANY_TIME

    def was_quiet(self) -> bool:
        return True

    @staticmethod
    def note_write(weight: Weight, view: torch.Tensor, *, kept_no_pointer: bool) -> None:
        weight.written_at = next(_clock)
        if kept_no_pointer and not compat.is_clean(view):
            with torch.inference_mode(False):
                contents = bytes_of(view.untyped_storage())
                if compat.address_for_reading(contents) == weight.address:
                    compat.mark_clean(contents)


class LaunchTracker:
    """Under `overspill run`, this tracker asks the interposer, which sees every launch and copy."""

    def __init__(self) -> None:
        self._interposer = interposer()
        self._asked_at = self.now()

    def watch(self, weight: Weight) -> None:
        self._interposer.ovs_run_watch(weight.address, weight.nbytes)

    def unwatch(self, weight: Weight) -> None:
        self._interposer.ovs_run_unwatch(weight.address)

    def now(self) -> int:
        return int(self._interposer.ovs_run_write_clock())

    def last_write(self, weight: Weight, view: torch.Tensor | None = None) -> int:
        storage = weight.storage()
        if storage is None or storage.data_ptr() != weight.address:  # it has died or been resized
            return ANY_TIME
        return int(self._interposer.ovs_run_last_write(weight.address, weight.nbytes))

    def was_quiet(self) -> bool:
        """Return whether nothing that could have written every weight ran since the last call."""
        asked_at, self._asked_at = self._asked_at, self.now()
        return bool(self._interposer.ovs_run_last_unknown_write() <= asked_at)


WriteTracker = FlagTracker | LaunchTracker


def call_trusted(kernel: Callable[..., Any], *args: Any) -> Any:
    """Under `overspill run`, launch kernels that write only where their arguments point."""
    trust, was_trusted = interposer().ovs_run_trust_launches, False
    try:
        was_trusted = trust(True)
        return kernel(*args)
    finally:
        trust(was_trusted)
