"""One paged cache in a forward pass: the next layer is prefetched, and the last is spilled."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from overspill.torch import pointers
from overspill.torch.kv_cache.layer import PagedLayer
from overspill.torch.kv_cache.paged_buffer import Fetched, Pair
from overspill.torch.kv_cache.pool import Tapes
from overspill.torch.kv_cache.prefetch import Prefetch


class Paging:
    def __init__(self, source: Tapes, layers: list[Any], *, is_read_directly: bool = False) -> None:
        """A layer that is read directly, and not through `update`, must keep its strides."""
        self.source, self.layers = source, layers
        self.is_read_directly = is_read_directly
        self.thread = threading.get_ident()
        """That of the model's latest call with the cache."""
        self._paged: dict[int, PagedLayer] = {}
        self._ahead: tuple[int, Prefetch | None] | None = None
        self._last_index = -1
        source.users.add(self)

    def __getitem__(self, index: int) -> PagedLayer:
        paged = self._paged.get(index)
        if paged is None or paged.layer is not self.layers[index]:
            is_direct = self.is_read_directly or index in self.source.layers_read_directly
            paged = PagedLayer(self.source, self.layers, index, is_read_directly=is_direct)
            self._paged[index] = paged
        return paged

    def take(self, index: int) -> None:
        """Place a layer that was just filled. The caller gives up the tensors that it put there."""
        self.drop_prefetch()
        self[index].place(is_ours=True)

    def give_way(self) -> None:
        """Leave ordinary memory, unless another thread may be using the cache."""
        if self.thread == threading.get_ident():
            self.drop_prefetch()
            for paged in list(self._paged.values()):
                paged.give_way()

    def update(self, index: int, new: Pair, ordinary: Callable[[], Pair]) -> Pair:
        index = index + len(self.layers) if index < 0 else index
        if index <= self._last_index:
            self.end_pass()
        self._settle(range(max(0, self._last_index), min(index, len(self.layers))))
        self._last_index = index
        if index < len(self.layers) and (paged := self[index]).tape:
            fetched = self._prefetched(index)
            if rows := paged.begin_update(new):
                assert paged.tape is not None
                fetched = fetched or paged.tape.fetch(rows)
                self._prefetch_after(index)
                return paged.extend(rows, fetched, new)
            del fetched
        whole = ordinary()
        (paged := self[index]).captures = pointers.captures
        if whole[0] is not None and whole[0].nbytes + whole[1].nbytes > paged.allowed:
            paged.place_pair()
        return whole

    def end_pass(self) -> None:
        """No copy outlives a pass."""
        self.drop_prefetch()
        self._last_index = -1
        self._settle(range(len(self.layers)))
        buffers = [each.buffer for paged in self._paged.values() for each in paged.regions()]
        if buffers and self.source.annex.is_usable():
            self.source.note_pass(self, buffers)

    def outside_bytes(self) -> int:
        return sum(self[index].outside_bytes() for index in range(len(self.layers)))

    def drop_prefetch(self) -> None:
        if self._ahead:
            self._prefetched(self._ahead[0])

    def _settle(self, indices: range) -> None:
        for index in indices:
            if (paged := self[index]).moves or paged.has_others:
                paged.settle()

    def _prefetched(self, index: int) -> Fetched | None:
        """The layer's spilled rows, if they were fetched and are still current."""
        if self._ahead is None or self._ahead[0] > index:
            return None
        (later, prefetch), self._ahead = self._ahead, None
        fetched = prefetch.end() if prefetch else None
        return fetched if later == index else None

    def _prefetch_after(self, index: int) -> None:
        for later in range(index + 1, 0 if self._ahead else len(self.layers)):
            if (paged := self[later]).tape and paged.tape.spills():
                self._ahead = later, paged.prefetch()
                return
