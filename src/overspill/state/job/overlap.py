"""Which items of a state share memory, so that writing one would change another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MOST_WORK: Any = 100_000  # NumPy's stubs know only 0 and -1


class Footprint(NamedTuple):
    """Where an item's elements lie. The strides are in bytes."""

    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def start(self) -> int:
        return self.address + sum(min(0, reach) for reach in self._reaches())

    @property
    def end(self) -> int:
        return self.address + sum(max(0, reach) for reach in self._reaches()) + self.itemsize

    def may_repeat(self) -> bool:
        """Whether two of its own elements may be in one place."""
        covered = self.itemsize
        for step, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and step < covered:
                return True
            covered += step * (length - 1)
        return False

    def is_dense(self) -> bool:
        """Whether its elements fill a range, in whatever order."""
        size = math.prod(self.shape) * self.itemsize
        return self.end - self.start == size and not self.may_repeat()

    def meets(self, other: Footprint) -> bool:
        """Two columns of a matrix do not. What is too hard to decide does."""
        if self.end <= other.start or other.end <= self.start:
            return False
        origin = min(self.start, other.start) - 1
        try:
            return np.shares_memory(self._phantom(origin), other._phantom(origin), _MOST_WORK)
        except np.exceptions.TooHardError:
            return True

    def within(self, memory: NDArray[np.uint8], origin: int) -> NDArray[Any]:
        """Its elements in a stand-in for the memory from the address `origin` on."""
        offset = self.address - origin
        return np.ndarray(self.shape, f"V{self.itemsize}", memory, offset, self.strides)

    def _phantom(self, origin: int) -> NDArray[Any]:
        """It has no memory, and must not be read."""
        layout = {"shape": self.shape, "strides": self.strides, "typestr": f"V{self.itemsize}"}
        interface = layout | {"data": (self.address - origin, True), "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def _reaches(self) -> Iterator[int]:
        return (step * (length - 1) for step, length in zip(self.strides, self.shape, strict=True))


class Claim(NamedTuple):
    name: str
    footprint: Footprint


def clusters(claims: Iterable[Claim]) -> list[list[Claim]]:
    """Groups of two or more whose bounds overlap, each in the order given."""
    groups: list[list[tuple[int, Claim]]] = []
    end = 0
    for index, claim in sorted(enumerate(claims), key=lambda each: each[1].footprint.start):
        if claim.footprint.start >= end:
            groups.append([])
        groups[-1].append((index, claim))
        end = max(end, claim.footprint.end)
    return [[claim for _, claim in sorted(group)] for group in groups if len(group) > 1]


def latecomers(claims: Iterable[Claim]) -> Iterator[str]:
    """The names of those that share memory with an earlier one."""
    for group in clusters(claims):
        for index, (name, footprint) in enumerate(group):
            if any(footprint.meets(earlier.footprint) for earlier in group[:index]):
                yield name
