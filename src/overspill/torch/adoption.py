"""Under `overspill run`: finding the modules of a program that spills, and planning for them."""

from __future__ import annotations

import gc
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from overspill.memory.guest import GuestSpace
from overspill.torch import internals, operators
from overspill.torch.guest_pager import GuestPager
from overspill.torch.sources import Source, find_sources
from overspill.torch.targets import Gpu
from overspill.torch.weights import ADOPTED, WEIGHTS

_LEAST_REST = 4  # between two searches, in the time that one takes
_libraries: list[torch.library.Library] = []


def start() -> None:
    if operators.meet_stranger is None:
        _libraries.append(operators.install({"record_stream": _record_stream}, "CUDA"))
        operators.meet_stranger = _Finder().meet
        operators.watch("cuda")


class _Finder:
    """It looks through the whole heap, since a call need not begin at a model's top module."""

    def __init__(self) -> None:
        self._pagers: dict[int, GuestPager] = {}
        self._lock = threading.Lock()
        self._not_before = 0.0
        self._rest = _LEAST_REST
        self._has_searched = False

    def meet(self, operand: torch.Tensor) -> None:
        if not operand.is_cuda or self._lock.locked():
            return
        is_weight = isinstance(internals.base_of(operand), nn.Parameter)
        if (is_weight or not self._has_searched) and time.monotonic() >= self._not_before:
            if not torch.cuda.is_current_stream_capturing():
                with self._lock:
                    self._search()
        elif pager := self._pagers.get(operand.device.index):
            pager.adopt(())

    def _search(self) -> None:
        self._has_searched = True
        start = time.monotonic()
        found: defaultdict[int, list[Source]] = defaultdict(list)
        for source in _unknown_weights():
            found[source.device.index].append(source)
        searching = time.monotonic() - start
        for ordinal, sources in found.items():
            if ordinal not in self._pagers and (space := GuestSpace.on(ordinal)):
                self._pagers[ordinal] = GuestPager(space, Gpu(torch.device("cuda", ordinal)))
            if ordinal in self._pagers:
                with torch.cuda.device(ordinal):
                    self._pagers[ordinal].adopt(sources)
        # A program that replaces its weights all the time must not keep us searching.
        if start > self._not_before + self._rest * searching:
            self._rest = _LEAST_REST
        self._not_before = time.monotonic() + self._rest * searching
        self._rest *= 2


def _unknown_weights() -> Iterator[Source]:
    modules = [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module)]
    modules = [module for module in modules if "_modules" in vars(module)]  # else not yet built
    children = {id(child) for module in modules for child in module._modules.values()}
    for root in (module for module in modules if id(module) not in children):
        try:
            sources = _sources_on_gpus(root)
        except Exception:  # it is the program's own class, or another thread is changing it
            continue
        yield from (
            s for s in sources if not (id(s.storage) in WEIGHTS or id(s.storage) in ADOPTED)
        )


def _sources_on_gpus(root: nn.Module) -> list[Source]:
    devices = {tensor.device for tensor in root.parameters() if tensor.is_cuda}
    return [s for device in devices for s in find_sources(root, device) if s.device == device]


def _record_stream(run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """The allocator ignores this call for a storage marked as unwritten, so lower the mark."""
    args[0].untyped_storage().data_ptr()
    return run(*args)
