"""Listing the objects of the process, also after `gc.freeze()`."""

import gc
import inspect
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


def live_objects() -> list[Any]:
    """Return every object that the garbage collector tracks and the program can reach.

    `gc.get_objects` leaves out what is frozen. Unfreezing cannot be undone for just those objects,
    so they are found by following references from the modules and the running functions.
    """
    found = gc.get_objects()
    if not gc.get_freeze_count() or any(thing is sys.modules for thing in found):
        return found
    seen = set(map(id, found))
    reached = [sys.modules, *local_variables(), *gc.get_referents(*found)]
    while new := {id(x): x for x in filter(gc.is_tracked, reached) if id(x) not in seen}:
        seen.update(new)
        found += new.values()
        reached = gc.get_referents(*new.values())
    return found


def local_variables() -> Iterator[Any]:
    """Yield their values for every running function, which the collector does not list."""
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame.f_globals is not globals():
                yield from _locals_of(frame)
            frame = frame.f_back


def _locals_of(frame: FrameType) -> list[Any]:
    names, code = frame.f_locals, frame.f_code
    values = list(names.values())
    # Before Python 3.13 a function's frame keeps this copy, which would keep its tensors alive.
    is_copy = isinstance(names, dict) and code.co_flags & inspect.CO_OPTIMIZED
    is_traced = any((frame.f_trace, threading.gettrace(), threading.getprofile()))
    if is_copy and not is_traced and sys.getrefcount(names) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            names.pop(name, None)
    return values
