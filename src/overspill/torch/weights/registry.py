"""The paged weights of this process, by storage. A weight lives exactly as long as its storage."""

from __future__ import annotations

import os
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import nn

from overspill.memory.space import Buffer
from overspill.memory.staging import Extent, Home
from overspill.torch.loading.storages import is_pageable, named_leaves
from overspill.torch.storage import storage_key

if TYPE_CHECKING:
    from overspill.torch.weights.pager import Pager
    from overspill.torch.weights.reader import Reader

WEIGHTS: dict[int, Weight] = {}
ADOPTED: dict[int, Watched] = {}
"""Under `overspill run`: weights that stay in the program's own memory."""

# A forked child has the mappings but not the core's threads, so it reads every weight in place.
os.register_at_fork(after_in_child=WEIGHTS.clear)
os.register_at_fork(after_in_child=ADOPTED.clear)


@dataclass(slots=True, eq=False)
class Watched:
    """A storage whose reads are followed."""

    pager: Reader
    block: int
    buffer: Home
    offset: int
    nbytes: int
    storage: weakref.ref[torch.UntypedStorage]
    name: str = field(kw_only=True)
    written_at: int = field(default=0, kw_only=True)
    """When an operator last wrote to it, by the clock of `offload`'s write tracker."""
    extent: Extent = field(init=False)

    def __post_init__(self) -> None:
        self.extent = Extent(self.buffer, self.offset, self.nbytes)

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset

    @property
    def is_at_home(self) -> bool:
        """Resizing a storage moves it to other memory."""
        storage = self.storage()
        return storage is not None and storage.data_ptr() == self.address


@dataclass(slots=True, eq=False)
class Weight(Watched):
    """One that `offload` has given a home."""

    pager: Pager
    buffer: Buffer
    origin: torch.device
    """Where `release` puts it."""
    owner: weakref.ref[nn.Module] | None
    """None once Overspill itself has taken the weight from its module."""

    @property
    def spilled_bytes(self) -> int:
        """Its share of what its buffer spills."""
        return self.nbytes * self.buffer.slow_bytes // self.buffer.size


def weights_of(model: nn.Module) -> list[Weight]:
    keys = {storage_key(leaf) for _, _, leaf in named_leaves(model) if is_pageable(leaf)}
    return [WEIGHTS[key] for key in keys if key in WEIGHTS]


def give_up_copies(model: nn.Module) -> None:
    for pager in {weight.pager for weight in weights_of(model)}:
        pager.give_up_copies()
