"""Changes to PyTorch that last only while a model needs them."""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class Patch:
    """It is applied by the first `acquire`, and undone by the last `release`."""

    def __init__(self, apply: Callable[[ExitStack], None]) -> None:
        """`apply` makes the change, and puts what undoes it on the stack."""
        self._apply = apply
        self._lock = threading.RLock()
        self._users = 0
        self._undo = ExitStack()

    def acquire(self) -> None:
        with self._lock:
            if not self._users:
                with ExitStack() as undo:
                    self._apply(undo)
                    self._undo = undo.pop_all()
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()


def replace(kind: type, name: str, wrap: Callable[[Any], Any], undo: ExitStack) -> None:
    """Set a method to `wrap(method)`. Undoing that spares a later wrapper of someone else's."""
    original, is_own = getattr(kind, name), name in vars(kind)
    wrapper = functools.wraps(original)(wrap(original))
    setattr(kind, name, wrapper)

    @undo.callback
    def put_back() -> None:
        if vars(kind).get(name) is wrapper:
            setattr(kind, name, original) if is_own else delattr(kind, name)
