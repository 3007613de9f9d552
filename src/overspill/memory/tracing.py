"""Adding to the core's journal what only Python knows: names, and uses."""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, IntFlag

from overspill.memory.native import Event, core

JOURNAL, NVTX = "_OVERSPILL_TRACE", "_OVERSPILL_NVTX"
"""In the environment of a program that is traced."""
LONGEST_NAME = 200
"""In bytes, as in `native/core/trace.c`."""
PACKED_SUFFIX = " (packed)"
WHAT_IS_SPILLED = (1 << 64) - 1
"""For the bytes of a copy that crossed the link, if the caller does not know."""


class Happening(IntEnum):
    """`native/core/overspill.h` says what each means."""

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


class Use(IntFlag):
    READ = 0
    GUESSED = 1
    """From a launch's arguments, which say neither how much nor how."""
    WRITTEN = 2
    STAGED = 4
    """Through a slot."""
    BY_CPU = 8
    """Of a GPU's array."""


class Kind(IntEnum):
    """What a name stands for, which decides the advice about it."""

    ARRAY = 0
    WEIGHT = 1
    ADOPTED = 2
    """A weight under `overspill run`."""
    PACKED = 3
    SCRATCH = 4
    CACHE = 5
    TRAINING = 6


def is_on() -> bool:
    return bool(core().ovs_is_tracing())


def record(event: Event, name: str = "") -> None:
    core().ovs_trace(None, event, _encoded(name))


def name(address: int, size: int, text: str, kind: Kind = Kind.ARRAY) -> None:
    """An empty text takes a name away."""
    if is_on():
        record(Event(Happening.NAMED, address, size, kind), text)


def use(address: int, size: int, how: Use, start_ns: int = 0, duration_ns: int = 0) -> None:
    record(Event(Happening.USED, address, size, how, start_ns, duration_ns))


def enter_use(label: str) -> None:
    """Open an NVTX range, until `leave_use`."""
    core().ovs_range_push(_encoded(f"overspill: use {label}"))


def leave_use() -> None:
    core().ovs_range_pop()


@contextmanager
def using(address: int, size: int, how: Use, label: str) -> Iterator[None]:
    """`use`, with the time that the host spends in the block, and an NVTX range around it."""
    start = time.monotonic_ns()
    enter_use(label)
    try:
        yield
    finally:
        leave_use()
        use(address, size, how, start, time.monotonic_ns() - start)


def _encoded(text: str) -> ctypes.c_char_p:
    """A long text loses its middle, since names tend to differ at their ends."""
    data = text.replace("\0", "\\0").encode(errors="backslashreplace")
    if len(data) > LONGEST_NAME:
        half = (LONGEST_NAME - len("…".encode())) // 2
        ends = (end.decode(errors="ignore") for end in (data[:half], data[-half:]))
        data = "…".join(ends).encode()
    return ctypes.c_char_p(data)
