"""Giving up part of the budget before a batch that is larger than any so far."""

from collections import deque

from overspill.torch.targets import Target

_ROUNDS_REMEMBERED = 32
_MARGIN = 1.25


class Growth:
    """Working memory, such as the logits, is outside the budget and grows with the batch."""

    def __init__(self, target: Target) -> None:
        self.squeeze = 0
        """What the budget must leave to it."""
        self._target = target
        self._sizes: deque[int] = deque(maxlen=_ROUNDS_REMEMBERED)
        self._squeezed_for = 0

    def note(self, input_size: int, *, passing: int) -> None:
        """`passing` is the part of the budget that earlier rounds took from PyTorch's allocator."""
        largest = max(self._sizes, default=0)
        self._sizes.append(input_size)
        if max(self._sizes) < self._squeezed_for:
            self.squeeze = self._squeezed_for = 0
        if not 0 < largest < input_size:
            return
        cached = self._target.cached_bytes()
        working = max(0, cached - passing)
        needed = passing + int(working * _MARGIN * input_size / largest)
        if (lacking := needed - self._target.spare_bytes() - cached) > 0:
            self.squeeze += lacking
            self._squeezed_for = input_size
