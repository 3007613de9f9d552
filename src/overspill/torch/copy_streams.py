"""A copy stream overlaps copies of tensors with compute. Each direction of the link has one."""

import weakref
from collections.abc import Callable, Sequence

import torch

from overspill.torch.storage import stream_at

Copies = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""Each item is a destination and its source."""


class PendingCopy:
    """It keeps its tensors alive until `wait`, which dropping it calls too."""

    def __init__(self, wait: Callable[[], None]) -> None:
        """`wait` orders later work after the copy, and does not block the host."""
        self.wait = weakref.finalize(self, wait)
        self.wait.atexit = False


class CopyStream:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def copy(self, copies: Copies, stream: int) -> PendingCopy:
        """Start the copies after the work now on `stream`, which owns the tensors' memory."""
        if self._stream is None:
            for destination, source in copies:
                destination.copy_(source)
            return PendingCopy(lambda: None)
        device, owner = self.device, stream_at(stream, self.device)
        self._stream.wait_stream(owner)
        try:
            with torch.cuda.stream(self._stream):
                for destination, source in copies:
                    destination.copy_(source, non_blocking=True)
        except BaseException:
            owner.wait_stream(self._stream)
            raise
        done = self._stream.record_event()

        def wait() -> None:
            owner.wait_event(done)
            if (user := torch.cuda.current_stream(device)).cuda_stream != stream:
                user.wait_event(done)
                for destination, _ in copies:
                    destination.record_stream(user)

        return PendingCopy(wait)
