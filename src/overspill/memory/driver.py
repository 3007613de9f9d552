"""Plain calls of the CUDA driver, for asking and measuring. Paging goes through the core."""

import ctypes
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint64

from overspill._base.errors import NoRoomError, OverspillError, UnsupportedError
from overspill.memory.space import DRIVER

USES_HOST_PAGE_TABLES = 100
"""The device attribute that a coherent link sets."""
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
        """Every integer is passed as a whole word."""
        words = [c_uint64(each) if isinstance(each, int) else each for each in arguments]
        if result := getattr(self._library, name)(*words):
            self._library.cuGetErrorName(result, byref(text := c_char_p()))
            cause = (text.value or b"%d" % result).decode()
            raise (NoRoomError if result == _OUT_OF_MEMORY else OverspillError)(
                f"{name} gave {cause}"
            )

    def current_context(self) -> int:
        """Return this thread's, or 0. It comes before most calls, and so is kept lean."""
        context = c_uint64()
        self._library.cuCtxGetCurrent(byref(context))
        return context.value

    def has(self, name: str) -> bool:
        return hasattr(self._library, name)

    def make(self, name: str, *arguments: object) -> int:
        """For a call whose first parameter receives a handle."""
        self.call(name, byref(made := c_uint64()), *arguments)
        return made.value

    def ask(self, name: str, *arguments: object) -> int:
        self.call(name, byref(answer := c_int()), *arguments)
        return answer.value

    @contextmanager
    def primary_context(self, ordinal: int) -> Iterator[int]:
        """Make it current, and give its device."""
        device = self.ask("cuDeviceGet", ordinal)
        context = self.make("cuDevicePrimaryCtxRetain", device)
        try:
            self.call("cuCtxPushCurrent_v2", context)
            try:
                yield device
            finally:
                self.make("cuCtxPopCurrent_v2")
        finally:
            self.call("cuDevicePrimaryCtxRelease_v2", device)

    def uuids(self) -> list[str]:
        """By ordinal."""
        found = []
        for ordinal in range(self.ask("cuDeviceGetCount")):
            digits = ctypes.create_string_buffer(16)
            self.call("cuDeviceGetUuid_v2", digits, self.ask("cuDeviceGet", ordinal))
            found.append(f"GPU-{uuid.UUID(bytes=digits.raw)}")
        return found
