"""This module finds the devices and streams that a user names, for the CPU and GPUs alike."""

import contextlib
import ctypes
import functools
import os
import re
import sys
from ctypes import byref, c_int, c_uint64
from typing import Any

from overspill._base.errors import ArgumentError, OverspillError, UnsupportedError, warn
from overspill._base.ram import read_ram
from overspill.machine.selection.default import default_gpu_selection
from overspill.memory.driver import INTEGRATED, NO_DEVICE, Driver
from overspill.memory.gpu import Gpu
from overspill.memory.space import UNLIMITED

_CUDA = re.compile(r"(?:cuda|gpu)(?::([0-9]{1,4}))?|([0-9]{1,4})")
_LEGACY_STREAM = 1
_SHARE_LEFT_FREE = 1 / 128  # The driver needs some room, such as to load a kernel.


@functools.cache
def driver() -> Driver:
    return Driver()


class ArrayDevice:
    """This is the GPU that arrays are on. For the CPU, `ordinal` and `gpu` are None."""

    def __init__(self, ordinal: int | None) -> None:
        self.ordinal, self.name = ordinal, "cpu" if ordinal is None else f"cuda:{ordinal}"
        self.gpu = gpu = None if ordinal is None else Gpu(driver(), ordinal)
        integrated = gpu and driver().ask("cuDeviceGetAttribute", INTEGRATED, gpu.handle)
        self.is_integrated = bool(integrated)
        self.peers: dict[int, Gpu] = {}

    def close(self) -> None:
        for gpu in filter(None, (self.gpu, *self.peers.values())):
            gpu.close()

    def free_and_total(self) -> tuple[int, int]:
        if not self.gpu:
            return (ram := read_ram()).available, ram.total
        self.gpu.call("cuMemGetInfo_v2", byref(free := c_uint64()), byref(total := c_uint64()))
        return free.value, total.value

    def spare_bytes(self) -> int:
        """Return how much more the pages could take, whatever the budget."""
        if not self.gpu:
            return UNLIMITED
        free, total = self.free_and_total()
        return max(0, free - int(total * _SHARE_LEFT_FREE))

    def is_capturing(self, stream: int | None = None) -> bool:
        """Return whether a CUDA graph is being captured, by default on the current stream."""
        if not self.gpu:
            return False
        stream = current_streams(self.gpu)[-1] if stream is None else stream
        try:
            self.gpu.call("cuStreamIsCapturing", stream, byref(status := c_int()))
        except OverspillError:  # The default stream answers so while another one captures.
            return True
        return bool(status.value)

    def other_contexts(self) -> list[int]:
        """Return the contexts that are known to reach the pages, besides the primary one."""
        contexts, gpu = [peer.context for peer in self.peers.values()], self.gpu
        if gpu and (current := gpu.driver.current_context()) not in (0, gpu.context):
            with contextlib.suppress(OverspillError):  # It may have been destroyed.
                contexts += [current] if gpu.driver.ask("cuCtxGetDevice") == gpu.handle else []
        return contexts

    def read(self, address: int, size: int) -> bytes:
        """Return the bytes at an address. Work in flight must have been drained."""
        if not self.gpu:
            return ctypes.string_at(address, size)
        self.gpu.copy(ctypes.addressof(data := ctypes.create_string_buffer(size)), address, size, 0)
        self.gpu.finish(0)
        return data.raw


def ordinal_of(given: object) -> int | None:
    """Return the ordinal of the GPU that the user named, or None for the CPU."""
    if given is None:
        return _default_ordinal() if _has_gpu() else None
    text = str(getattr(given, "id", given)).strip().lower()
    if text == "cpu":
        return None
    if not ((match := _CUDA.fullmatch(text)) or text.startswith("gpu-")):
        raise ArgumentError(
            f'{given!r:.80} is not a device. Use "cuda", "cuda:N", a GPU\'s UUID or "cpu".'
        )
    try:
        uuids = driver().uuids()
    except OverspillError as error:
        raise UnsupportedError(f'There is no GPU to use: {error}. Use device="cpu".') from None
    if text in ("cuda", "gpu"):
        return _default_ordinal()
    for ordinal, uuid in enumerate(uuids):
        if int(match[1] or match[2]) == ordinal if match else uuid.lower() == text:
            return ordinal
    known = ", ".join(f"cuda:{ordinal} ({uuid})" for ordinal, uuid in enumerate(uuids))
    raise ArgumentError(f"There is no GPU {given!r:.80}. CUDA sees {known}.")


def _has_gpu() -> bool:
    try:
        return driver().ask("cuDeviceGetCount") > 0
    except OverspillError as error:
        if not isinstance(error, UnsupportedError) and NO_DEVICE not in str(error):
            warn(f"CUDA does not start ({error}), so the CPU is used. Run `overspill doctor`.")
        return False


def _default_ordinal() -> int:
    """Return the current GPU. If there is none, prefer a GPU with a coherent link."""
    with contextlib.suppress(OverspillError):
        if driver().current_context():
            return driver().ask("cuCtxGetDevice")
    uuids = driver().uuids()
    if len(uuids) < 2 or not (choice := default_gpu_selection(os.environ, sys.executable)):
        return 0
    return next((n for n, uuid in enumerate(uuids) if choice.gpus[0].matching_uuid(uuid)), 0)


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
