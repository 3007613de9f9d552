"""Which outermost call of a model an operator belongs to, read off the Python stack.

Hooks would change what they watch: they turn off the fused path of `nn.TransformerEncoderLayer`,
and with it change its bits, and `torch.compile` and `copy.deepcopy` take them along.
"""

import itertools
import sys
import threading
from enum import Enum
from types import FrameType
from typing import NamedTuple

import torch

from overspill.torch import compat

_MODULE_CALL = torch.nn.Module.__call__.__code__
_STARTS_WORK = {_MODULE_CALL, torch.autograd.backward.__code__, torch.autograd.grad.__code__}
_serial = itertools.count()


class Kind(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    LOOSE = "loose"
    """An operator outside any model, which counts as a call of its own."""


class Call(NamedTuple):
    kind: Kind
    number: int


def current_call() -> Call:
    """Equal throughout one outermost call of a module, a compiled function or `backward`."""
    if (backward := compat.backward_pass()) >= 0:
        return Call(Kind.BACKWARD, backward)
    outermost = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _MODULE_CALL or frame.f_code.co_name == compat.COMPILED_CALL:
            outermost = frame
        frame = frame.f_back
    if outermost is None:
        return Call(Kind.LOOSE, next(_serial))
    # A frame keeps extra names for debuggers. Holding the frame would keep its tensors alive.
    return Call(Kind.FORWARD, outermost.f_locals.setdefault("__overspill_call__", next(_serial)))


def others_are_idle() -> bool:
    """Whether no other thread is in a model's call or in a backward pass."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return not any(_starts_work(frame) for frame in frames.values())


def _starts_work(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code in _STARTS_WORK or frame.f_code.co_name == compat.COMPILED_CALL:
            return True
        frame = frame.f_back
    return False
