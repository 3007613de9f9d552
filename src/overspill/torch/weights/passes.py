"""This module finds the forward or backward pass that the calling code is part of.

It reads the Python stack, at the start of a pass and after a wrong prediction. Hooks would change
what they watch: they turn off the fused path of `nn.TransformerEncoderLayer`, which changes its
bits, and `torch.compile` and `copy.deepcopy` take them along.
"""

import itertools
import sys
import threading
import traceback
from dataclasses import dataclass, field
from enum import Enum
from types import FrameType

import torch

from overspill.torch import compat

_MODULE_CALL = torch.nn.Module.__call__.__code__
_STARTS_WORK = {_MODULE_CALL, torch.autograd.backward.__code__, torch.autograd.grad.__code__}
_serial = itertools.count()


class PassKind(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    OPERATOR = "operator"
    """An operator outside any module counts as a pass of its own."""


@dataclass(slots=True, unsafe_hash=True)
class Pass:
    kind: PassKind
    number: int
    depth: int = field(default=0, compare=False)
    """The caller is inside so many calls of modules and compiled functions."""


def current_pass() -> Pass:
    """Return a value that is equal throughout one outermost module call, or one `backward`."""
    if (backward := compat.backward_pass()) >= 0:
        return Pass(PassKind.BACKWARD, backward)
    outermost, depth = None, 0
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _MODULE_CALL or frame.f_code.co_name == compat.COMPILED_CALL:
            outermost, depth = frame, depth + 1
        frame = frame.f_back
    if outermost is None:
        return Pass(PassKind.OPERATOR, next(_serial))
    # A frame keeps extra names for debuggers. Holding the frame would keep its tensors alive.
    number = outermost.f_locals.setdefault("__overspill_pass__", next(_serial))
    return Pass(PassKind.FORWARD, number, depth)


def others_are_idle() -> bool:
    """Return whether no other thread is in a forward or a backward pass."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    codes = (frame.f_code for top in frames.values() for frame, _ in traceback.walk_stack(top))
    return not any(code in _STARTS_WORK or code.co_name == compat.COMPILED_CALL for code in codes)
