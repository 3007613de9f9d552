"""This module lists the objects of the process, also after `gc.freeze()`."""

import gc
import inspect
import itertools
import operator
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any


@contextmanager
def live_objects() -> Iterator[list[Any]]:
    """List the objects that the collector tracks and the program can reach, for the block only.

    `gc.get_objects` leaves out what is frozen. Unfreezing cannot be undone for just those objects,
    so they are found by following references from the modules and the running functions.
    """
    found = _all_but_tuples()
    try:
        if gc.get_freeze_count() and not any(thing is sys.modules for thing in found):
            _add_frozen(found)
        yield found
    finally:
        found.clear()  # it holds itself, and so would keep everything until a collection


def _all_but_tuples() -> list[Any]:
    """List all objects but tuples, since a thread that builds a tuple fails if we refer to it.

    These steps run no bytecode, so no other thread runs until the tuples have been dropped.
    """
    listed: list[Any] = []
    found: list[Any] = []
    is_wanted = map(operator.is_not, map(type, listed), itertools.repeat(tuple))
    call: Any = operator.call
    steps = (
        partial(listed.extend, itertools.chain.from_iterable(map(call, [gc.get_objects]))),
        partial(found.extend, itertools.compress(listed, is_wanted)),
        listed.clear,
    )
    list(map(call, steps))
    return found


def _add_frozen(found: list[Any]) -> None:
    seen = set(map(id, found))
    reached = [sys.modules, *_local_variables(), *gc.get_referents(*found)]
    while new := {id(x): x for x in filter(gc.is_tracked, reached) if id(x) not in seen}:
        seen.update(new)
        found += new.values()
        reached = gc.get_referents(*new.values())


def untracked_objects(objects: Sequence[Any]) -> Iterator[Any]:
    """Yield what those objects and the running functions hold that the collector does not list."""
    reached = [*_local_variables(), *gc.get_referents(*objects)]
    while reached:
        yield from itertools.filterfalse(gc.is_tracked, reached)
        unlisted = (
            x for x in reached if type(x) is tuple or (type(x) is dict and not gc.is_tracked(x))
        )
        reached = gc.get_referents(*{id(x): x for x in unlisted}.values())


def _local_variables() -> Iterator[Any]:
    """Yield the local variables of every running function, which the collector does not list."""
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            if frame.f_globals is not globals():
                yield from _locals_of(frame)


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
