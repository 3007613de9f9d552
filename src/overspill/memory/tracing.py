"""This module adds to the C core's trace journal what only Python knows: names and uses."""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, IntFlag

from overspill.memory.native import Event, core

JOURNAL, NVTX = "_OVERSPILL_TRACE", "_OVERSPILL_NVTX"  # They are environment variables.
LONGEST_NAME = 200  # It is in bytes, and equals the C core's limit.
PACKED_SUFFIX = " (packed)"
ALL_SPILLED_BYTES = (1 << 64) - 1
"""This stands for the bytes of a copy that crossed the link, if the caller does not know them."""


class RecordType(IntEnum):
    """These are the types of journal record. `native/core/overspill.h` says what each means."""

    OPENED = 0
    BUDGET = 1
    BUFFER = 2
    VIEW = 3
    FREED = 4
    BORN = 5
    MOVED = 6
    FLIPPED = 7
    PAUSED = 8
    FETCHED = 9
    SENT = 10
    STALLED = 11
    NAMED = 12
    USED = 13


class UseFlags(IntFlag):
    """These flags say how a range was used. The trace file stores their names."""

    READ = 0
    GUESSED = 1  # It comes from a launch's arguments, which say neither how much nor how.
    WRITTEN = 2
    STAGED = 4  # It went through a staging slot.
    BY_CPU = 8  # The CPU used an array that belongs to a GPU.


class NameKind(IntEnum):
    """A name's kind decides the advice about it. The trace file stores the members' names."""

    ARRAY = 0
    WEIGHT = 1
    ADOPTED = 2  # It is a weight that was registered under `overspill run`.
    PACKED = 3
    SCRATCH = 4
    CACHE = 5
    TRAINING = 6


def is_on() -> bool:
    return bool(core().ovs_is_tracing())


def record(event: Event, name: str = "") -> None:
    core().ovs_trace(None, event, _encoded(name))


def name(address: int, size: int, text: str, kind: NameKind = NameKind.ARRAY) -> None:
    """Name a range of addresses, or remove its name if `text` is empty."""
    if is_on():
        record(Event(RecordType.NAMED, address, size, kind), text)


def use(address: int, size: int, how: UseFlags, start_ns: int = 0, duration_ns: int = 0) -> None:
    record(Event(RecordType.USED, address, size, how, start_ns, duration_ns))


def enter_use(label: str) -> None:
    """Open an NVTX range, which `leave_use` closes."""
    core().ovs_range_push(_encoded(f"overspill: use {label}"))


def leave_use() -> None:
    core().ovs_range_pop()


@contextmanager
def using(address: int, size: int, how: UseFlags, label: str) -> Iterator[None]:
    """Record a use that lasts as long as the block, and open an NVTX range around it."""
    start = time.monotonic_ns()
    enter_use(label)
    try:
        yield
    finally:
        leave_use()
        use(address, size, how, start, time.monotonic_ns() - start)


def _encoded(text: str) -> ctypes.c_char_p:
    """Return a C string. A long text loses its middle, since names differ at their ends."""
    data = text.replace("\0", "\\0").encode(errors="backslashreplace")
    if len(data) > LONGEST_NAME:
        half = (LONGEST_NAME - len("…".encode())) // 2
        ends = (end.decode(errors="ignore") for end in (data[:half], data[-half:]))
        data = "…".join(ends).encode()
    return ctypes.c_char_p(data)
