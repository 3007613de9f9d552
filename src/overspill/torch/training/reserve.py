"""The reserve is the part of the budget that stays unused, so that the card has working memory.

Working memory, such as the logits, is outside the budget and grows with the batch. PyTorch asks
nobody before it reports that it is out of memory, so the need must be predicted.
"""

from collections import deque

from overspill.torch.backends import Backend, return_freed_memory

_STEPS_REMEMBERED = 32
_COPIES_OF_THE_LARGEST = 3.5  # a loss's backward pass holds three, and the caller a narrower one
_MARGIN = 1.1


class WorkingMemoryReserve:
    def __init__(self, backend: Backend, limit: int) -> None:
        self.nbytes = 0
        self._backend, self._limit = backend, limit
        self._sizes: deque[int] = deque(maxlen=_STEPS_REMEMBERED)
        self._allocated = self._peak = self._sized_for = self._retries = 0
        self._measured = self._largest = 0.0  # for each element of input

    def follow_limit(self, limit: int) -> None:
        if limit != self._limit:
            self._limit, self._sized_for, self.nbytes = limit, 0, 0

    def begin_step(self, size: int, largest: int, used: int, idle: int = 0, saved: int = 0) -> None:
        """Size the reserve for an input of `size` elements, and a guess at its largest activation.

        `used` of the budget is taken now, and the forward pass will take `saved` more. `idle` of it
        is kept for gradients. Those come once the loss has freed its copies of the largest
        activation, so the copies may lie there meanwhile.
        """
        if not self._sizes:
            self._backend.reset_peak()  # that of loading would hide a step's
        retries = self._retries
        self._allocated, self._peak, self._retries = self._backend.allocator_stats()
        self._sizes.append(size)
        most = max(self._sizes)
        block = max(largest * most / max(1, size), self._largest * most)
        # Activations that linger in a freed block of that size would keep it from its next use.
        is_at_risk = self._retries > retries or saved >= block / 2
        if is_at_risk and self._backend.spare_bytes() < block > self._limit / 16:
            return_freed_memory(self._backend.device)
        predicted = max(block, block * _COPIES_OF_THE_LARGEST - idle)
        working = int(max(predicted, self._measured * most * _MARGIN))
        if not self._sized_for / _MARGIN <= working <= self._sized_for:
            self._sized_for = working
            lacking = self._limit + working - used - self._backend.free_bytes()
            if lacking > self._limit // 8:  # so much would take the gradients' room too
                lacking += idle
            self.nbytes = max(0, min(lacking, self._limit * 7 // 8))

    def end_step(self, largest: int, counted: int) -> None:
        """Learn from a step in which `counted` bytes of ordinary memory were within the budget."""
        if self._sizes:
            size = max(1, self._sizes[-1])
            self._largest = largest / size
            if (peak := self._backend.allocator_stats()[1]) != self._peak:  # else it tells nothing
                self._measured = max(0, peak - self._allocated - counted) / size
