"""Handing a kernel a staged copy in place of a weight, and only a copy that is current."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from overspill.memory.native import BusyError
from overspill.memory.staging import Extent, Ring, Stager
from overspill.torch.storage import bytes_at
from overspill.torch.targets import Target
from overspill.torch.weights.registry import Watched
from overspill.torch.weights.write_tracking import ANY_TIME, WriteTracker


class Slots:
    """A prefetched copy is used only if its weight was last written before the copy stream last
    waited for all streams. Any other weight is copied at its use, in the order of its user's
    stream, which shows the kernel what the weight itself would.

    On the CPU a slot is the weight's own memory, so there is nothing to check.
    """

    def __init__(self, space: Ring, target: Target, writes: WriteTracker) -> None:
        self.not_prefetched: set[Extent] = set()
        """What could have been written during the call that last read it."""
        self.stager = Stager(space, self.not_prefetched)
        self._space = space
        self._target = target
        self._writes = writes
        self._arenas: dict[tuple[int, int, torch.dtype], torch.Tensor] = {}
        self._waited_at = self._call_began_at = -1

    def begin(self, expected: Iterable[Extent]) -> None:
        self._call_began_at = self._writes.now()
        self.stager.begin(expected, self._target.stream())

    def run(
        self, weight: Watched, tensor: torch.Tensor, extent: Extent, kernel: Callable[..., Any]
    ) -> Any:
        if not self._space.arena:
            return self.read(extent, tensor, kernel)
        written_at = self._writes.last_write(weight, tensor)
        if (
            tensor.is_conj()
            or tensor.is_neg()
            or (written_at == ANY_TIME and not weight.is_at_home)
        ):
            return kernel(tensor)
        if written_at > self._call_began_at:
            self.not_prefetched.add(extent)
            self.stager.refetch(self._target.stream())
        else:
            self.not_prefetched.discard(extent)
            if written_at > self._waited_at:
                self._wait_for_all_streams()
        return self.read(extent, tensor, kernel)

    def read(self, extent: Extent, tensor: torch.Tensor, kernel: Callable[..., Any]) -> Any:
        """For an extent that is known not to have changed since it was fetched."""
        try:
            offset = self.stager.acquire(extent, self._target.stream()) - self._space.arena
            if not self._space.arena or not 0 <= offset < self._space.ring_bytes:
                return kernel(tensor)
            arena = self._arena(tensor.dtype)
            return kernel(
                arena.as_strided(tensor.shape, tensor.stride(), offset // tensor.itemsize)
            )
        finally:
            self.stager.release()

    def _wait_for_all_streams(self) -> None:
        now, stream = self._writes.now(), self._target.stream()
        try:
            self.stager.refetch(stream, every_stream=True)
            self._waited_at = now
        except BusyError:  # another thread is capturing a graph
            self.stager.refetch(stream)

    def _arena(self, dtype: torch.dtype) -> torch.Tensor:
        key = (self._space.arena, self._space.ring_bytes, dtype)
        if key not in self._arenas:
            self._arenas = {k: view for k, view in self._arenas.items() if k[:2] == key[:2]}
            with torch.inference_mode(False):
                self._arenas[key] = bytes_at(key[0], 2 * key[1], self._target.device).view(dtype)
        return self._arenas[key]
