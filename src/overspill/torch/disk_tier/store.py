"""Where a model's shelved weights are kept, and bringing one to the device for an operator."""

from __future__ import annotations

import mmap
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from overspill._base.errors import UnsupportedError
from overspill.memory.disk import ReadAhead, Region
from overspill.memory.space import OwnedSpace
from overspill.policy.weights.disk_tier import Shelving
from overspill.torch.backends import Backend, StreamFence
from overspill.torch.packing.form import FORMS, load_codec
from overspill.torch.storage import bytes_at, storage_key
from overspill.torch.weights import operators
from overspill.torch.weights.buffers import BackingBuffers
from overspill.torch.weights.registry import WEIGHTS

_REGIONS_AHEAD = 16


@dataclass(eq=False)
class Contents:
    """One weight's bytes, which never change."""

    shelf: Shelf
    name: str
    dtype: torch.dtype
    region: Region
    packed: torch.Tensor | None = None
    """Paged like any other weight. With it, the file is not read again."""


class Shelf:
    """It has a space of its own for the scratch, which is closed once its last weight dies."""

    __slots__ = (  # with no __dict__, its tensors are not taken for the model's
        "__weakref__",
        "_buffer",
        "_fence",
        "_following",
        "_last",
        "_lock",
        "_reader",
        "backend",
        "scratch",
        "space",
    )

    def __init__(self, backend: Backend, shelving: Shelving) -> None:
        self.backend = backend
        self.space = space = backend.open(shelving.scratch_bytes, 0)
        undo = ExitStack()
        homes = BackingBuffers(backend, threading.Lock(), lambda: _close(space, undo))
        homes.hold(0)
        weakref.finalize(self, homes.let_go, 0).atexit = False
        space.budget.counters.scratch_bytes = shelving.scratch_bytes
        address = space.allocate(
            space.budget.counters.scratch_bytes, space.budget.counters.scratch_bytes
        ).address
        memory = mmap.mmap(-1, shelving.buffer_bytes, mmap.MAP_PRIVATE)
        with torch.inference_mode(False):
            self.scratch = bytes_at(address, space.budget.counters.scratch_bytes, backend.device)
            self._buffer = torch.frombuffer(memory, dtype=torch.uint8)
        undo.callback(backend.pin(self._buffer))
        undo.enter_context(operators.gemm_overrides(backend.device.type))  # for autocast's cache
        self._reader = ReadAhead(memoryview(memory))
        self._following: dict[Region, Region] = {}
        self._last: Region | None = None
        self._lock = threading.RLock()
        self._fence = StreamFence(backend)

    def expect(self, regions: Sequence[Region]) -> None:
        """A guess at the order of whole reads, round and round. The reads correct it."""
        self._following = dict(zip(regions, [*regions[1:], *regions[:1]], strict=True))
        self._last = None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """The scratch is the caller's until its work is queued."""
        with self._lock, self.backend.current():
            if self.backend.is_capturing():
                raise UnsupportedError(
                    "A CUDA graph cannot capture a model that outgrows both the budget and the "
                    "host limit. Run it without graphs, or load it with higher limits."
                )
            self._fence.enter()
            yield

    def unpack(self, contents: Contents, packed: torch.Tensor) -> None:
        """Into the scratch."""

        def unpack(at: torch.Tensor) -> None:
            load_codec().unpack_tensor(
                at, FORMS[contents.dtype], self.scratch, contents.region.size
            )

        entry = WEIGHTS.get(storage_key(packed))
        entry[1].gemm(entry[0], 1, unpack, [packed], 0) if entry else unpack(packed)

    def read_whole(self, region: Region, into: torch.Tensor) -> None:
        if self._last is not None:
            self._following[self._last] = region
        self._last = region
        self.read([region], into)

    def read(
        self, regions: Sequence[Region], into: torch.Tensor, in_place_of: Region | None = None
    ) -> None:
        """Into a tensor of bytes: one after another, or as they lie in the region given."""
        done = 0

        def copy(piece: Region, start: int) -> Callable[[], None]:
            nonlocal done
            at = done if in_place_of is None else piece.offset - in_place_of.offset
            arrived = self._buffer[start : start + piece.size]
            into[at : at + piece.size].copy_(arrived, non_blocking=True)
            done += piece.size
            return self.backend.waiter()

        self._reader.read(regions, self._expected(), copy)
        self.space.budget.counters.disk_read_bytes += done

    def _expected(self) -> Iterator[Region]:
        region = self._last
        for _ in range(_REGIONS_AHEAD):
            if region is None or (region := self._following.get(region)) is None:
                return
            yield region


def _close(space: OwnedSpace, undo: ExitStack) -> None:
    space.close()  # first, since it waits for the copies in flight
    undo.close()
