"""Every global change to PyTorch or transformers is made through this module.

A `Patch` lasts only while some model needs it.
"""

import functools
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from overspill.torch import compat
from overspill.torch.compat import dispatcher

Kernel = Callable[..., Any]

# The garbage collector can remove an override while it runs. These references keep it alive.
_kept_alive: dict[tuple[str, str], object] = {}
_covered: dict[str, list[dispatcher.Registration]] = {}


class Patch:
    """A patch is applied by the first `acquire`, and undone by the last `release`."""

    def __init__(self, apply: Callable[[ExitStack], None]) -> None:
        """`apply` makes the change, and puts what undoes it on the stack."""
        self._apply = apply
        self._lock = threading.RLock()
        self._users = 0
        self._undo = ExitStack()

    @property
    def is_applied(self) -> bool:
        return self._users > 0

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


class HeldPatches:
    """This keeps some patches applied until it is closed or dies."""

    def __init__(self) -> None:
        self._patches: set[Patch] = set()
        self._stack = ExitStack()
        self.close = weakref.finalize(self, self._stack.close)
        self.close.atexit = False

    def add(self, patch: Patch) -> None:
        if patch not in self._patches and self.close.alive:
            self._stack.enter_context(patch)
            self._patches.add(patch)


def assign(owner: object, name: str, value: object, undo: ExitStack) -> None:
    """Set an attribute of a class or module. Undoing that spares someone else's later value."""
    before = dict(vars(owner))
    setattr(owner, name, value)

    @undo.callback
    def put_back() -> None:
        if vars(owner).get(name) is value:
            setattr(owner, name, before[name]) if name in before else delattr(owner, name)


def replace(owner: object, name: str, wrap: Callable[[Any], Any], undo: ExitStack) -> None:
    """Set a method or function to `wrap(original)`."""
    original, is_static = getattr(owner, name), isinstance(vars(owner).get(name), staticmethod)
    wrapper = functools.wraps(original)(wrap(original))
    assign(owner, name, staticmethod(wrapper) if is_static else wrapper, undo)


def on_each_import(callback: Callable[[], None], undo: ExitStack) -> None:
    """Call back whenever a new module is about to be imported."""
    finder: Any = SimpleNamespace(find_spec=lambda *_, **__: callback())
    sys.meta_path = [finder, *sys.meta_path]  # another thread may be going through the old list

    @undo.callback
    def remove() -> None:
        sys.meta_path = [each for each in sys.meta_path if each is not finder]


def override_kernels(
    names: Iterable[str], wrap: Callable[[str, Kernel], Kernel], dispatch_key: str, undo: ExitStack
) -> None:
    """Replace each ATen kernel by `wrap(name, original)`. Both take the dispatch keys first."""
    with overriding():
        for name in names:
            original = dispatcher.current_kernel(f"aten::{name}", dispatch_key).call_boxed
            undo.callback(register_kernel(f"aten::{name}", dispatch_key, wrap(name, original)))


def register_kernel(name: str, dispatch_key: str, kernel: Kernel) -> Callable[[], None]:
    """Register a kernel within `overriding`, and return what removes it."""
    registration = dispatcher.Registration(name, dispatch_key, compat.untraced(kernel))
    _kept_alive[name, dispatch_key] = registration.handle
    return functools.partial(_remove_kernel, name, registration)


def _remove_kernel(name: str, registration: dispatcher.Registration) -> None:
    """Remove a kernel, or leave that until no later one can call it. That call would fail."""
    waiting = _covered.setdefault(name, [])
    waiting.append(registration)
    while on_top := [each for each in waiting if not each.is_covered()]:
        waiting.remove(on_top[0])
        on_top[0].remove()


@contextmanager
def overriding() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield
