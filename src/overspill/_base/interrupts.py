"""This module defers Ctrl-C and other signals to a point where nothing can be lost or leaked.

Python runs a signal's handler between almost any two steps. An exception from it is dropped if a
finalizer is running, and leaks whatever had been made but not yet stored.
"""

import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_Handler = Callable[[int, FrameType | None], Any]
_SIGACTION_BYTES = 256

_handlers: dict[int, _Handler] = {}
_pending: list[int] = []
_depth = 0


def _defer(number: int, frame: FrameType | None) -> None:
    if _depth:
        _pending.append(number)
    else:
        _handlers[number](number, frame)


def _set_handler(number: int, handler: _Handler) -> None:
    """Replace the Python handler, but keep any handler in C, such as `faulthandler`'s."""
    sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, action)
    signal.signal(number, handler)
    sigaction(number, action, None)


def _restore_handlers() -> None:
    for number, handler in _handlers.items():
        if signal.getsignal(number) is _defer:
            _set_handler(number, handler)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def deferred() -> Iterator[None]:
    """Within the block, the program's signal handlers run only in `deliver` and `allowed`."""
    global _depth
    if _depth or not _is_main_thread():
        yield
        return
    try:
        _depth = 1
        for number in signal.valid_signals():
            if callable(handler := signal.getsignal(number)) and handler is not _defer:
                _handlers[number] = handler
                _set_handler(number, _defer)
        yield
    finally:
        try:
            _restore_handlers()
        finally:
            _depth = 0
            _restore_handlers()  # A restored handler may have raised before all were restored.
            deliver()


@contextmanager
def allowed() -> Iterator[None]:
    """Run handlers at once within the block. Use it for a long wait that holds no resources."""
    global _depth
    if not _is_main_thread():
        yield
        return
    before = _depth
    try:
        _depth = 0
        deliver()
        yield
    finally:
        _depth = before


def deliver() -> None:
    """Run the handlers of the signals that were deferred."""
    if _pending and _is_main_thread():
        number = _pending.pop(0)
        try:
            _handlers[number](number, None)
        finally:
            deliver()
