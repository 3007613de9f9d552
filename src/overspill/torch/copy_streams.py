"""Copies that run beside the arithmetic, one lane for each direction of the link."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

import torch

from overspill.torch.storage import stream_at

Pairs = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""Each a destination and its source."""


class Transfer:
    """It keeps its tensors until it is finished, which it also is when it is dropped."""

    def __init__(self, wait: Callable[[], None]) -> None:
        self._wait = weakref.finalize(self, wait)
        self._wait.atexit = False

    def finish(self) -> None:
        """Work queued from now on comes after the copies. The host does not wait."""
        self._wait()


class Lane:
    """The CPU's, which copies at once."""

    def copy(self, pairs: Pairs, stream: int) -> Transfer:
        """After the work now queued on `stream`, to which the tensors' memory belongs."""
        for destination, source in pairs:
            destination.copy_(source)
        return Transfer(lambda: None)


class GpuLane(Lane):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def copy(self, pairs: Pairs, stream: int) -> Transfer:
        device, owner = self._device, stream_at(stream, self._device)
        self._stream.wait_stream(owner)
        try:
            with torch.cuda.stream(self._stream):
                for destination, source in pairs:
                    destination.copy_(source, non_blocking=True)
        except BaseException:
            owner.wait_stream(self._stream)
            raise
        done = self._stream.record_event()

        def wait() -> None:
            owner.wait_event(done)
            if (user := torch.cuda.current_stream(device)).cuda_stream != stream:
                user.wait_event(done)
                for destination, _ in pairs:
                    destination.record_stream(user)

        return Transfer(wait)
