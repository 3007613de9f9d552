"""This module makes plain calls of the CUDA driver. Paging goes through the core instead."""

import ctypes
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint64

from overspill._base.errors import NoRoomError, OverspillError, UnsupportedError
from overspill.memory.space import DRIVER

USES_HOST_PAGE_TABLES = 100  # A coherent link sets this device attribute.
INTEGRATED = 18
NO_DEVICE = "CUDA_ERROR_NO_DEVICE"
_OUT_OF_MEMORY = 2


class Driver:
    def __init__(self, path: str = DRIVER) -> None:
        self.path = path
        try:
            self._library = ctypes.CDLL(path)
        except OSError:
            raise UnsupportedError(f"the CUDA driver, {path}, is not installed") from None
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: object) -> None:
        """Call a function, with every integer as a 64-bit word, and raise if it fails."""
        words = [c_uint64(each) if isinstance(each, int) else each for each in arguments]
        if result := getattr(self._library, name)(*words):
            self._library.cuGetErrorName(result, byref(text := c_char_p()))
            error = NoRoomError if result == _OUT_OF_MEMORY else OverspillError
            raise error(f"{name} gave {text.value.decode() if text.value else result}")

    def make(self, name: str, *arguments: object) -> int:
        """Call a function whose first parameter receives a handle, and return that."""
        self.call(name, byref(made := c_uint64()), *arguments)
        return made.value

    def ask(self, name: str, *arguments: object) -> int:
        """Call a function whose first parameter receives an `int`, and return that."""
        self.call(name, byref(answer := c_int()), *arguments)
        return answer.value

    def has(self, name: str) -> bool:
        return hasattr(self._library, name)

    def current_context(self) -> int:
        """Return this thread's context, or 0. It precedes most calls, so it skips `call`."""
        self._library.cuCtxGetCurrent(byref(context := c_uint64()))
        return context.value

    @contextmanager
    def pushed(self, context: int) -> Iterator[None]:
        self.call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            self.make("cuCtxPopCurrent_v2")

    @contextmanager
    def primary_context(self, ordinal: int) -> Iterator[int]:
        """Make a GPU's primary context current, and yield its device."""
        device = self.ask("cuDeviceGet", ordinal)
        context = self.make("cuDevicePrimaryCtxRetain", device)
        try:
            with self.pushed(context):
                yield device
        finally:
            self.call("cuDevicePrimaryCtxRelease_v2", device)

    def uuids(self) -> list[str]:
        """Return the UUIDs of the GPUs, by ordinal."""
        found, digits = [], ctypes.create_string_buffer(16)
        for ordinal in range(self.ask("cuDeviceGetCount")):
            self.call("cuDeviceGetUuid_v2", digits, self.ask("cuDeviceGet", ordinal))
            found.append(f"GPU-{uuid.UUID(bytes=digits.raw)}")
        return found
