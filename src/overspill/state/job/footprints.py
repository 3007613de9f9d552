"""This module finds the items that share memory, so that writing one would change another."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

NamedFootprint = tuple[str, "Footprint"]
_MAX_WORK: Any = 100_000  # NumPy's type stubs allow only 0 and -1.


class Footprint(NamedTuple):
    """A Footprint says where an item's elements lie in memory. Its strides are in bytes."""

    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def start(self) -> int:
        return self.address + sum(min(0, extent) for extent in self._extents())

    @property
    def end(self) -> int:
        return self.address + sum(max(0, extent) for extent in self._extents()) + self.itemsize

    def may_overlap_itself(self) -> bool:
        covered = self.itemsize
        for step, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and step < covered:
                return True
            covered += step * (length - 1)
        return False

    def is_dense(self) -> bool:
        """Return whether the elements fill a range of memory, in whatever order."""
        size = math.prod(self.shape) * self.itemsize
        return self.end - self.start == size and not self.may_overlap_itself()

    def overlaps(self, other: Self) -> bool:
        """Return whether they share an element. If that is too hard to decide, say that they do."""
        if self.end <= other.start or other.end <= self.start:
            return False
        origin, end = min(self.start, other.start), max(self.end, other.end)
        memory = as_strided(np.empty(1, np.uint8), [end - origin], [1])  # It is never read.
        ours, theirs = self.view_in(memory, origin), other.view_in(memory, origin)
        try:
            return np.shares_memory(ours, theirs, _MAX_WORK)
        except np.exceptions.TooHardError:
            return True

    def view_in(self, memory: NDArray[np.uint8], origin: int) -> NDArray[Any]:
        """Return the elements within a buffer that stands for the memory from `origin` on."""
        offset = self.address - origin
        return np.ndarray(self.shape, f"V{self.itemsize}", memory, offset, self.strides)

    def _extents(self) -> list[int]:
        return [step * (length - 1) for step, length in zip(self.strides, self.shape, strict=True)]


def overlapping_groups(footprints: Iterable[NamedFootprint]) -> list[list[NamedFootprint]]:
    """Return the groups of two or more whose address ranges overlap, each in the order given."""
    groups: list[list[tuple[int, NamedFootprint]]] = []
    end = 0
    for index, (name, footprint) in sorted(enumerate(footprints), key=lambda e: e[1][1].start):
        if footprint.start >= end:
            groups.append([])
        groups[-1].append((index, (name, footprint)))
        end = max(end, footprint.end)
    return [[named for _, named in sorted(group)] for group in groups if len(group) > 1]
