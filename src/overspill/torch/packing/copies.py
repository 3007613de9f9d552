"""Packed copies of weights, and the scratch memory into which one is unpacked for its product."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple, Protocol

import torch

from overspill._base.sizes import ALIGNMENT, GRANULE, round_up
from overspill.memory import tracing
from overspill.memory.staging import Extent, Home
from overspill.torch.packing.form import FORMS, load_codec
from overspill.torch.storage import bytes_at
from overspill.torch.targets import Relay, Target
from overspill.torch.weights.registry import Watched
from overspill.torch.weights.write_tracking import WriteTracker


class Allocation(Home, Protocol):
    size: int

    def free(self) -> None: ...


class Memory(Protocol):
    scratch_bytes: int
    packed_bytes: int

    def allocate(self, size: int, fast_bytes: int) -> Allocation: ...

    def drain(self) -> None: ...


class Member(NamedTuple):
    weight: Watched
    dtype: torch.dtype


class Copy(NamedTuple):
    member: Member
    extent: Extent
    contents: torch.Tensor
    made_at: int
    """It holds every write up to this time on the write tracker's clock."""


class Copies:
    """A block's copies share one buffer. Its raw home stays valid, and is what all else reads."""

    def __init__(self, space: Memory, target: Target, writes: WriteTracker) -> None:
        self.buffers: dict[int, Allocation] = {}
        """By block."""
        self.by_home: dict[Extent, Copy] = {}
        self.stale: set[int] = set()
        """Blocks that have lost a copy, or never got them all."""
        self._space = space
        self._target = target
        self._writes = writes
        self._scratch: Allocation | None = None
        self._views: dict[torch.dtype, torch.Tensor] = {}
        self._operands: dict[object, torch.Tensor] = {}  # views of the scratch, by layout
        self._relay = Relay(target)

    def packed_size(self, members: Sequence[Member]) -> int:
        return _size_of([self._survey(member) for member in members])

    def make(self, block: int, members: Sequence[Member], fast_bytes: int, at: int) -> None:
        """Every write that was queued by the time `at` must have finished."""
        surveys = [self._survey(member) for member in members]
        size = _size_of(surveys)
        buffer = self.buffers[block] = self._space.allocate(size, min(size, fast_bytes))
        self.stale.add(block)
        offset = 0
        for member, survey in zip(members, surveys, strict=True):
            weight = member.weight
            contents = self._bytes(buffer.address + offset, survey.packed_bytes)
            load_codec().pack(self._bytes(weight.address, weight.nbytes), survey, contents)
            extent = Extent(buffer, offset, survey.packed_bytes)
            self.by_home[weight.extent] = Copy(member, extent, contents, at)
            name = weight.name + tracing.PACKED_SUFFIX
            tracing.name(buffer.address + offset, extent.size, name, tracing.Kind.PACKED)
            self._space.packed_bytes += weight.nbytes
            offset += round_up(survey.packed_bytes, ALIGNMENT)
        self.stale.remove(block)

    def retire(self, home: Extent) -> None:
        self.stale.add(self.by_home.pop(home).member.weight.block)
        self._space.packed_bytes -= home.size

    def drop(self, blocks: Set[int]) -> None:
        """The ring must hold none of them."""
        for home, copy in list(self.by_home.items()) if blocks else ():
            if copy.member.weight.block in blocks:
                self.retire(home)
        for block in blocks:
            _free(self.buffers[block])
            del self.buffers[block]
            self.stale.discard(block)

    def resize_scratch(self, nbytes: int) -> None:
        """Without scratch, no copy is used."""
        if nbytes == self._space.scratch_bytes:
            return
        self._views, self._operands = {}, {}
        if self._scratch is not None:
            _free(self._scratch)
            self._scratch, self._space.scratch_bytes = None, 0
        if nbytes:
            self._scratch = self._space.allocate(nbytes, nbytes)
            tracing.name(self._scratch.address, nbytes, "scratch", tracing.Kind.SCRATCH)
            raw = self._bytes(self._scratch.address, nbytes)
            self._views = {dtype: raw.view(dtype) for dtype in (torch.uint8, *FORMS)}
            self._space.scratch_bytes = nbytes

    def is_current(self, copy: Copy, view: torch.Tensor | None = None) -> bool:
        return self._writes.last_write(copy.member.weight, view) <= copy.made_at

    def can_serve(self, copy: Copy, tensor: torch.Tensor) -> bool:
        fits = bool(self._views) and copy.member.weight.nbytes <= self._space.scratch_bytes
        is_plain = tensor.dtype is copy.member.dtype and not tensor.is_neg()
        return fits and is_plain and self.is_current(copy, tensor)

    def unpack(self, copy: Copy, packed: torch.Tensor) -> None:
        self._relay.take()
        scratch, member = self._views[torch.uint8], copy.member
        with self._target.current():
            load_codec().unpack(packed, FORMS[member.dtype], scratch, member.weight.nbytes)

    def multiply(self, tensor: torch.Tensor, kernel: Callable[..., Any]) -> Any:
        """With what was unpacked last in the place of `tensor`."""
        layout = (tensor.dtype, tensor.shape, tensor.stride())
        if (view := self._operands.get(layout)) is None:
            with torch.inference_mode(False):
                view = self._operands[layout] = self._views[layout[0]].as_strided(*layout[1:])
        return kernel(view)

    def _survey(self, member: Member) -> Any:
        weight = member.weight
        return load_codec().survey(self._bytes(weight.address, weight.nbytes), FORMS[member.dtype])

    def _bytes(self, address: int, nbytes: int) -> torch.Tensor:
        """Not a view of the weight's own storage, whose address must stay inside PyTorch."""
        with torch.inference_mode(False):
            tensor = bytes_at(address, nbytes, self._target.device)
        if tensor.data_ptr() != address:
            raise RuntimeError("PyTorch copied memory that it was to point at")
        return tensor


def _free(allocation: Allocation) -> None:
    """Under `overspill run` its pages may go on to the program."""
    tracing.name(allocation.address, allocation.size, "")
    allocation.free()


def _size_of(surveys: Sequence[Any]) -> int:
    return round_up(sum(round_up(survey.packed_bytes, ALIGNMENT) for survey in surveys), GRANULE)
