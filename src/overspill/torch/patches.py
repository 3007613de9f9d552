"""Every global change to PyTorch or transformers is made through this module.

A `Patch` lasts only while some model needs it.
"""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch

from overspill.torch import compat

Kernel = Callable[..., Any]

# The garbage collector can remove an override while it runs. These references keep it alive.
_kept_alive: dict[tuple[str, str], object] = {}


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


def override_kernels(
    names: Iterable[str], wrap: Callable[[str, Kernel], Kernel], dispatch_key: str, undo: ExitStack
) -> None:
    """Replace each ATen kernel by `wrap(name, original)`. Both take the dispatch keys first."""
    libraries = [torch.library.Library("aten", "IMPL")]
    undo.callback(libraries.clear)  # a library's kernels go when it does
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in names:
            current = functools.partial(torch.library.get_kernel, f"aten::{name}", dispatch_key)
            kernel = compat.untraced(wrap(name, current().call_boxed))
            libraries[0].impl(name, kernel, dispatch_key, with_keyset=True)
            _kept_alive[name, dispatch_key] = current()
