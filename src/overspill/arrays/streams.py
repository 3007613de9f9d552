"""This module finds the program's CUDA streams, and orders them with a sweep's copies."""

import sys
from typing import Any

from overspill._base.errors import ArgumentError
from overspill.memory.gpu import Gpu

_LEGACY_STREAM = 1


def stream_of(given: Any) -> int:
    """Return the handle of any framework's stream."""
    if protocol := getattr(given, "__cuda_stream__", None):
        given = (protocol() if callable(protocol) else protocol)[1]
    for attribute in ("cuda_stream", "ptr", "handle", "value"):
        given = getattr(given, attribute, given)
    if isinstance(given, bool) or not hasattr(given, "__int__") or not 0 <= int(given) < 1 << 64:
        raise ArgumentError(
            f"{given!r} is not a stream. Give one from PyTorch, CuPy or Numba, or its handle."
        )
    return 0 if int(given) == _LEGACY_STREAM else int(given)


def current_streams(gpu: Gpu) -> list[int]:
    """Return the default stream, and those that this thread's CuPy and PyTorch launch on."""
    streams = [0]
    if (cupy := sys.modules.get("cupy")) is not None:
        streams.append(stream_of(cupy.cuda.get_current_stream(gpu.ordinal)))
    if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
        streams.append(stream_of(torch.cuda.current_stream(gpu.ordinal)))
    return list(dict.fromkeys(streams))


class SweepStreams:
    """These are the streams that use a sweep's chunks. None stands for every stream."""

    def __init__(self, gpu: Gpu, stream: int | None, *, is_captured: bool) -> None:
        self.gpu, self.is_captured = Gpu(gpu.driver, gpu.ordinal), is_captured
        self.main = current_streams(gpu)[-1] if is_captured and stream is None else stream or 0
        self.users = {self.main, stream}
        self.event = self.gpu.event()
        self.ready = 0  # The current chunk's users must wait for this event, if there is one.
        self._waiting: set[int | None] = set()

    def begin_chunk(self) -> None:
        """Note that only the main stream has waited for a new chunk."""
        self._waiting = {self.main}

    def add_user(self, stream: int | None) -> None:
        """Make a stream wait for the current chunk, and later write-backs wait for that stream."""
        if self.is_captured and stream is None:
            return
        if self.ready and self._waiting.isdisjoint((stream, None)):
            self.gpu.wait(stream, self.ready)
        self._waiting.add(stream)
        self.users.add(stream)
