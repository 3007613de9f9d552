"""The counters of one model."""

from torch import nn

from overspill.memory.stats import Stats
from overspill.torch.disk_tier.tensor import shelved_in
from overspill.torch.weights.registry import weights_of


def stats_of(model: nn.Module) -> Stats:
    shelves = {weight.contents.shelf.space for weight in shelved_in(model)}
    return Stats.of({weight.pager.space for weight in weights_of(model)} | shelves)
