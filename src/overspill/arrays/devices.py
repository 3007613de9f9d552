"""Finding a device by its name, and what differs between the CPU and a GPU."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from overspill._base.errors import ArgumentError, OverspillError, UnsupportedError, warn
from overspill._base.ram import read_ram
from overspill.machine.selection.default import default_choice
from overspill.memory.driver import INTEGRATED, NO_DEVICE, Driver
from overspill.memory.gpu import Gpu
from overspill.memory.space import UNLIMITED

_CUDA = re.compile(r"(?:cuda|gpu)(?::([0-9]{1,4}))?|([0-9]{1,4})")
_SHARE_LEFT_FREE = 1 / 128  # for the driver's own needs, such as loading a kernel
_LEGACY_STREAM = 1
_RELAXED_CAPTURE = 2


@functools.cache
def driver() -> Driver:
    return Driver()


class Device:
    """The CPU. It has no streams, and its work is done when a call returns."""

    name = "cpu"
    is_integrated = False

    def free_and_total(self) -> tuple[int, int]:
        ram = read_ram()
        return ram.available, ram.total

    def spare_bytes(self) -> int:
        """What pages can take beyond those that they have, whatever the budget."""
        return UNLIMITED

    def is_capturing(self) -> bool:
        return False

    def other_contexts(self) -> list[int]:
        """Return the contexts that are known to reach the pages, besides the primary one."""
        return []

    def read(self, address: int, size: int) -> bytes:
        """Work in flight must have been drained."""
        return ctypes.string_at(address, size)


class Card(Device):
    def __init__(self, ordinal: int) -> None:
        self.name = f"cuda:{ordinal}"
        self.ordinal = ordinal
        self.gpu = Gpu(driver(), ordinal)
        self.is_integrated = bool(driver().ask("cuDeviceGetAttribute", INTEGRATED, self.gpu.handle))
        self.peers: dict[int, Card] = {}

    def free_and_total(self) -> tuple[int, int]:
        return self.gpu.free_and_total()

    def spare_bytes(self) -> int:
        free, total = self.free_and_total()
        return max(0, free - int(total * _SHARE_LEFT_FREE))

    def is_capturing(self, stream: int | None = None) -> bool:
        """By default it asks about the stream that PyTorch or CuPy would launch on."""
        status, stream = ctypes.c_int(), self.current_streams()[-1] if stream is None else stream
        try:
            self.gpu.call("cuStreamIsCapturing", stream, ctypes.byref(status))
        except OverspillError:  # as the default stream answers while another one captures
            return True
        return bool(status.value)

    @contextlib.contextmanager
    def beside_captures(self) -> Iterator[None]:
        """Let this thread wait for a stream of ours without spoiling the capture of a graph."""
        mode = ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE))
        self.gpu.call("cuThreadExchangeStreamCaptureMode", mode)
        try:
            yield
        finally:
            self.gpu.call("cuThreadExchangeStreamCaptureMode", mode)

    def other_contexts(self) -> list[int]:
        contexts, cuda = [peer.gpu.context for peer in self.peers.values()], self.gpu.driver
        if (current := cuda.current_context()) not in (0, self.gpu.context):
            with contextlib.suppress(OverspillError):  # it may have been destroyed
                contexts += [current] if cuda.ask("cuCtxGetDevice") == self.gpu.handle else []
        return contexts

    def read(self, address: int, size: int) -> bytes:
        result = ctypes.create_string_buffer(size)
        self.gpu.copy(ctypes.addressof(result), address, size, 0)
        self.gpu.finish(0)
        return result.raw

    def current_streams(self) -> list[int]:
        """The default stream, and where this thread's PyTorch and CuPy would launch."""
        streams = [0]
        if (cupy := sys.modules.get("cupy")) is not None:
            streams.append(stream_of(cupy.cuda.get_current_stream(self.ordinal)))
        if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
            streams.append(stream_of(torch.cuda.current_stream(self.ordinal)))
        return list(dict.fromkeys(streams))


def stream_of(given: Any) -> int:
    """The handle of any framework's stream."""
    if hasattr(given, "__cuda_stream__"):
        protocol = given.__cuda_stream__
        given = (protocol() if callable(protocol) else protocol)[1]
    for attribute in ("cuda_stream", "ptr", "handle", "value"):
        given = getattr(given, attribute, given)
    if isinstance(given, bool) or not hasattr(given, "__int__") or not 0 <= int(given) <= UNLIMITED:
        raise ArgumentError(
            f"{given!r} is not a stream. Give one from PyTorch, CuPy or Numba, or its handle."
        )
    return 0 if int(given) == _LEGACY_STREAM else int(given)


def device_named(given: object) -> Device:
    ordinal = ordinal_of(given)
    return Device() if ordinal is None else Card(ordinal)


def ordinal_of(given: object) -> int | None:
    """None for the CPU."""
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
        uuids = [uuid.lower() for uuid in driver().uuids()]
    except OverspillError as error:
        raise UnsupportedError(f'There is no GPU to use: {error}. Use device="cpu".') from None
    if text in uuids:
        return uuids.index(text)
    if match and not (match[1] or match[2]):
        return _default_ordinal()
    if match and (ordinal := int(match[1] or match[2])) < len(uuids):
        return ordinal
    known = ", ".join(f"cuda:{n} ({uuid})" for n, uuid in enumerate(driver().uuids()))
    raise ArgumentError(f"There is no GPU {given!r:.80}. CUDA sees {known}.")


def _has_gpu() -> bool:
    try:
        return driver().ask("cuDeviceGetCount") > 0
    except UnsupportedError:
        return False
    except OverspillError as error:
        if NO_DEVICE not in str(error):
            warn(f"CUDA does not start ({error}), so the CPU is used. Run `overspill doctor`.")
        return False


def _default_ordinal() -> int:
    """The current GPU. Without one, and with two kinds to choose from, the coherent one."""
    with contextlib.suppress(OverspillError):
        if driver().current_context():
            return driver().ask("cuCtxGetDevice")
    uuids = driver().uuids()
    if len(uuids) < 2 or not (choice := default_choice(os.environ, sys.executable)):
        return 0
    return next((n for n, uuid in enumerate(uuids) if choice.gpus[0].own_uuid(uuid)), 0)
