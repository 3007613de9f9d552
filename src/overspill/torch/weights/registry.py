"""The registry finds a paged weight, and the prefetcher that serves it, by its storage."""

import os
from collections.abc import Callable

import torch
from torch import nn

from overspill.torch.storage import storage_key
from overspill.torch.weights.prefetcher import Prefetcher
from overspill.torch.weights.storages import is_pageable, named_leaves
from overspill.torch.weights.weight import Weight

WEIGHTS: dict[int, tuple[Weight, Prefetcher]] = {}

# A forked child has the mappings but not the core's threads, so all of its reads are zero-copy.
os.register_at_fork(after_in_child=WEIGHTS.clear)

discover: Callable[[torch.Tensor], None] | None = None
"""Under `overspill run`, this is shown each unknown operand, and may register it."""


def discovered(tensor: torch.Tensor) -> tuple[Weight, Prefetcher] | None:
    """Return the entry of a tensor that was not in the registry, if it has one by now."""
    if discover is None:
        return None
    discover(tensor)
    return WEIGHTS.get(id(tensor.untyped_storage()))


def offloaded(holder: torch.Tensor | torch.UntypedStorage) -> Weight | None:
    """Return the weight of a tensor or storage, if `offload` gave it its address."""
    entry = WEIGHTS.get(storage_key(holder) if isinstance(holder, torch.Tensor) else id(holder))
    return entry[0] if entry and entry[0].origin else None


def weights_of(model: nn.Module) -> set[Weight]:
    found = (offloaded(leaf) for _, _, leaf in named_leaves(model) if is_pageable(leaf))
    return {weight for weight in found if weight}
