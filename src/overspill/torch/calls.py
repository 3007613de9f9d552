"""Which outermost call of a model an operator belongs to, read off the Python stack.

Hooks would change what they watch: they turn off the fused path of `nn.TransformerEncoderLayer`,
and with it change its bits, and `torch.compile` and `copy.deepcopy` take them along.
"""

import itertools
import sys
import threading
from collections.abc import Hashable
from types import CodeType, FrameType

import torch

from overspill.torch import internals

_MODULE_CALL = torch.nn.Module.__call__.__code__
_STARTS_WORK = {_MODULE_CALL, torch.autograd.backward.__code__, torch.autograd.grad.__code__}
_serial = itertools.count()


def current_call() -> tuple[Hashable, bool]:
    """A value that is equal throughout one outermost call, and whether that is a backward pass.

    An operator outside any call counts as a call of its own.
    """
    if (backward := internals.backward_pass()) >= 0:
        return ("backward", backward), True
    outermost = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            outermost = frame
        frame = frame.f_back
    if outermost is None:
        return next(_serial), False
    # A frame keeps extra names for debuggers. Holding the frame would keep its tensors alive.
    return outermost.f_locals.setdefault("__overspill_call__", next(_serial)), False


def others_are_idle() -> bool:
    """Whether no other thread is in a model's call or in a backward pass."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return not any(_is_within(frame, _STARTS_WORK) for frame in frames.values())


def _is_within(frame: FrameType | None, functions: set[CodeType]) -> bool:
    while frame is not None and frame.f_code not in functions:
        frame = frame.f_back
    return frame is not None
