"""Giving up part of the budget where the card would otherwise lack working memory.

Working memory, such as the logits, is outside the budget and grows with the batch. PyTorch asks
nobody before it reports that it is out of memory, so the need must be foreseen.
"""

from collections import deque
from typing import NamedTuple

from overspill.torch.backends import Backend, return_freed_memory

_ROUNDS_REMEMBERED = 32
_COPIES_OF_THE_LARGEST = 3.5  # a loss's backward pass holds three, and the caller a narrower one
_MARGIN = 1.1


class Batch(NamedTuple):
    size: int
    """The elements of its largest input."""
    largest_bytes: int
    """A guess at its largest activation, or 0."""


class Growth:
    def __init__(self, backend: Backend, budget: int) -> None:
        self.squeeze = 0
        """What the budget must leave unused."""
        self._backend, self._budget = backend, budget
        self._sizes: deque[int] = deque(maxlen=_ROUNDS_REMEMBERED)
        self._allocated = self._peak = self._sized_for = self._retries = 0
        self._measured = self._largest = 0.0  # for each element of input

    def resize(self, budget: int) -> None:
        self._budget, self._sized_for, self.squeeze = budget, 0, 0

    def learn(self, largest_bytes: int, passing: int) -> None:
        """From the round that has ended, in which `passing` bytes of the budget were ordinary."""
        if not self._sizes:
            return
        size = max(1, self._sizes[-1])
        self._largest = largest_bytes / size
        if (peak := self._backend.allocated_bytes()[1]) != self._peak:  # else it tells nothing new
            self._measured = max(0, peak - self._allocated - passing) / size

    def begin(self, batch: Batch, used: int, idle: int = 0, saved: int = 0) -> None:
        """`used` of the budget is taken now, and the forward pass will take `saved` more.

        `idle` of it is kept for gradients. They come once the loss has freed its copies of the
        largest activation, so those may lie there meanwhile.
        """
        if not self._sizes:
            self._backend.forget_peak()  # that of loading would hide a step's
        self._allocated, self._peak = self._backend.allocated_bytes()
        self._sizes.append(batch.size)
        size = max(self._sizes)
        largest = max(batch.largest_bytes * size / max(1, batch.size), self._largest * size)
        self._keep_blocks_whole(largest, saved)
        foreseen = max(largest, largest * _COPIES_OF_THE_LARGEST - idle)
        working = int(max(foreseen, self._measured * size * _MARGIN))
        if not self._sized_for / _MARGIN <= working <= self._sized_for:
            self._sized_for = working
            lacking = self._budget + working - used - self._backend.free_bytes()
            if lacking > self._budget // 8:  # so much would take the gradients' room too
                lacking += idle
            self.squeeze = max(0, min(lacking, self._budget * 7 // 8))

    def _keep_blocks_whole(self, largest: float, saved: int) -> None:
        """Activations that linger in a freed block of that size would keep it from its next use."""
        retries, self._retries = self._retries, self._backend.allocator_retries()
        is_at_risk = self._retries > retries or saved >= largest / 2
        if is_at_risk and self._backend.spare_bytes() < largest > self._budget / 16:
            return_freed_memory(self._backend.device)
