"""The arguments of `offload` and `load`, checked."""

from __future__ import annotations

import difflib
import fnmatch
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from overspill._base.errors import ArgumentError
from overspill._base.sizes import Size, parse_size
from overspill.machine.selection.default import default_gpu_selection
from overspill.quota.lease import QuotaLease
from overspill.torch.weights.storages import WeightStorage


@dataclass(frozen=True, slots=True)
class Settings:
    budget: Size | None
    device: torch.device
    host_limit: Size | None
    keep: tuple[str, ...]
    spill_dir: str | os.PathLike[str] | None
    pack: bool
    only_weights: bool
    lease: QuotaLease | None = None

    @classmethod
    def of(
        cls,
        model: nn.Module | None,
        budget: Size | None,
        device: torch.device | str | int | None,
        host_limit: Size | None,
        keep: str | Iterable[str] | None,
        spill_dir: str | os.PathLike[str] | None,
        pack: bool = True,
        only_weights: bool = False,
    ) -> Settings:
        for name, size in (("budget", budget), ("host limit", host_limit)):
            if size is not None:
                parse_size(size, name=name)
        names = tuple(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else (keep,)
        patterns = tuple(name for name in names if isinstance(name, str))
        if keep is not None and len(patterns) < len(names):
            raise ArgumentError('keep= takes names, such as keep=["lm_head"], and nothing else.')
        for name, switch in (("pack", pack), ("only_weights", only_weights)):
            if not isinstance(switch, bool):
                raise ArgumentError(f"{name}= takes True or False, not {switch!r}.")
        chosen = _choose_device(model, device)
        return cls(budget, chosen, host_limit, patterns, spill_dir, pack, only_weights)

    def kept(self, sources: Sequence[WeightStorage]) -> list[bool]:
        """Which of the sources `keep` names."""
        kept = [False] * len(sources)
        for pattern in self.keep:
            hits = [any(_matches(name, pattern) for name in source.names) for source in sources]
            if not any(hits):
                names = [name for source in sources for name in source.names]
                nearest = difflib.get_close_matches(pattern, names, n=1, cutoff=0)
                raise ArgumentError(
                    f"keep= names {pattern!r}, but the model has no such weight or module. Use a "
                    "name from model.named_parameters()"
                    + (f", such as {nearest[0]!r}." if nearest else ".")
                )
            kept = [before or hit for before, hit in zip(kept, hits, strict=True)]
        return kept


def _matches(name: str, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(name, form) for form in (pattern, f"{pattern}.*"))


def _default_gpu() -> int:
    """The current one, unless nobody has chosen between two kinds. Ordinals are found by UUID."""
    current, count = torch.cuda.current_device(), torch.cuda.device_count()
    if current or count < 2 or not (choice := default_gpu_selection(os.environ, sys.executable)):
        return current
    uuids = (f"GPU-{torch.cuda.get_device_properties(n).uuid}" for n in range(count))
    return next((n for n, uuid in enumerate(uuids) if choice.gpus[0].matching_uuid(uuid)), current)


def _choose_device(model: nn.Module | None, given: torch.device | str | int | None) -> torch.device:
    if given is None:
        if not torch.cuda.is_available():
            return torch.device("cpu")
        weights = model.parameters() if isinstance(model, nn.Module) else ()
        given = next((weight.device for weight in weights if weight.is_cuda), None)
        given = _default_gpu() if given is None else given
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError):
        device = torch.device("meta")
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ArgumentError(f'Cannot page on the device {given!r}. Use "cuda", "cuda:N" or "cpu".')
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        remedy = f'"cuda:0" to "cuda:{count - 1}"' if count else '"cpu", or a CUDA build of PyTorch'
        raise ArgumentError(f"There is no {device}: PyTorch sees {count} GPUs. Use {remedy}.")
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )
