"""The KV pool owns the buffers of one budget's caches, and decides which pages are resident."""

import logging
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import nn

from overspill._base.sizes import GRANULE
from overspill.memory.budget import Charge, Tally
from overspill.memory.space import Buffer
from overspill.policy.budget import Demand, Shares, even_shares
from overspill.torch.auxiliary_pool import AuxiliaryPool, Keepalive
from overspill.torch.patches import HeldPatches

_PASSES_TO_TAKE_OVER = 8
_PASSES_BETWEEN_REPLANS = 64
_LEAST_GAIN = 1 / 16

_log = logging.getLogger(__name__)
_pools: weakref.WeakSet["KVPool"] = weakref.WeakSet()


def kv_pool_of(model: object) -> "KVPool | None":
    """Return the pool of an offloaded model, or of one inside it."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    pools = [each for each in list(_pools) if each.pool.is_open]
    return next((each for module in modules for each in pools if module in each.models), None)


class KVPool:
    """Caches get what the others leave of the budget, since a token reads a byte of either once.

    Every buffer has its start resident, so that the link has work in every layer. A buffer that is
    no longer used is kept for the next cache, since pinning host pages is slow.
    """

    def __init__(self, pool: AuxiliaryPool, models: Sequence[nn.Module]) -> None:
        self.pool, self.models = pool, weakref.WeakSet(models)
        self.caches: weakref.WeakSet[Any] = weakref.WeakSet()
        """These are the `PagedCache` objects."""
        self.patches = HeldPatches()
        """These last as long as any cache or tensor of this pool, which may outlive the model."""
        configs = (getattr(each, "config", None) for model in models for each in model.modules())
        lists = (getattr(config, "cross_attention_layers", None) or () for config in configs)
        self.cross_attention_layers = {index for indices in lists for index in indices}
        self._unpaged = Tally()
        self._room = max(0, pool.budget.limit - pool.pager.weight_bytes()[0])
        self._buffers: list[Buffer] = []
        self._spare: deque[Buffer] = deque()
        self._last_cache = self._passes = 0
        _pools.add(self)

    def demand(self) -> Demand:
        return Demand()

    def resize(self, shares: Shares) -> bool:
        """Evict at once whatever exceeds the spare part of the budget."""
        self._room = shares.spare
        if self._used_bytes() > self._room:
            self._evict_unpaged()
            self._share_out(self._buffers, self._room - self._unpaged.total)
        return False

    def place(self) -> bool:
        return True  # `note_pass` promotes the cache that is in use

    def allocate(self, capacity: int) -> tuple[Buffer, Keepalive]:
        """Return a buffer that can grow so far, which is spare again once its keepalive dies."""
        with self.pool.lock:
            while self._spare and self._spare[0].capacity < capacity:
                self._free_one()
            if not self._spare:
                self._buffers.append(self.pool.space.reserve(capacity, GRANULE))
                self._spare.append(self._buffers[-1])
            buffer, keepalive = self._spare.popleft(), Keepalive(self)
            weakref.finalize(keepalive, self._spare.append, buffer).atexit = False
            self.pool.fence.enter()
        return buffer, keepalive

    def charge(self, nbytes: int, layers: int) -> Charge | None:
        """Count ordinary memory for one of so many layers, if there is room."""
        with self.pool.lock:
            if nbytes > self._room // layers:
                return None
            if nbytes > self._free_bytes() and any(buffer.fast_bytes for buffer in self._spare):
                self.free_spare()
            if nbytes > self._free_bytes():
                return None
            charge = Charge(nbytes, self._unpaged, self.pool.budget.unpaged)
            self.pool.budget.note_peak()
            return charge

    def grow(self, buffer: Buffer, size: int, layers: int) -> None:
        """Grow a buffer, with an even share among `layers` resident. With 0, no new page is."""
        with self.pool.lock:
            share = layers and min(self._room // layers, buffer.fast_bytes + self._free_bytes())
            try:
                buffer.grow(size, share)
            finally:
                self._count()

    def note_pass(self, cache: object, buffers: Sequence[Buffer]) -> None:
        """Give a cache that has been read several times in a row the room of the others."""
        self._passes = self._passes + 1 if id(cache) == self._last_cache else 1
        self._last_cache = id(cache)
        if self._passes % _PASSES_BETWEEN_REPLANS != _PASSES_TO_TAKE_OVER or not self._room:
            return
        with self.pool.lock:
            sizes = [buffer.size for buffer in buffers]
            gain = sum(even_shares(self._room, sizes)) - sum(each.fast_bytes for each in buffers)
            if gain <= sum(buffer.slow_bytes for buffer in buffers) * _LEAST_GAIN:
                return
            _log.info("Up to %d bytes of the KV cache in use are promoted, before others.", gain)
            self._evict_unpaged(but_for=cache)
            room = self._room - self._unpaged.total
            shares = dict(zip(buffers, even_shares(room, sizes), strict=True))
            others = [buffer for buffer in self._buffers if buffer not in shares]
            self._share_out(others, room - sum(shares.values()))
            self.pool.move_pages(shares)

    def free_spare(self) -> None:
        with self.pool.lock:
            while self._spare:
                self._free_one()

    def _used_bytes(self) -> int:
        return sum(buffer.fast_bytes for buffer in self._buffers) + self._unpaged.total

    def _free_bytes(self) -> int:
        return min(self._room - self._used_bytes(), self.pool.budget.room())

    def _evict_unpaged(self, but_for: object = None) -> None:
        self.free_spare()
        for cache in set(self.caches) - {but_for}:
            cache.evict()

    def _share_out(self, buffers: Sequence[Buffer], room: int) -> None:
        """Evict pages evenly, until those buffers have no more than `room` resident."""
        shares = even_shares(room, [buffer.fast_bytes for buffer in buffers])
        self.pool.move_pages(dict(zip(buffers, shares, strict=True)))

    def _free_one(self) -> None:
        self._spare[0].free()
        self._buffers.remove(self._spare.popleft())
        self._count()

    def _count(self) -> None:
        self.pool.budget.counters.cache_bytes = sum(buffer.size for buffer in self._buffers)
