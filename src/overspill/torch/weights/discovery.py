"""Under `overspill run`: finding the modules of a program that spills, and planning for them."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

import torch
from torch import nn

from overspill.memory.interposed import GuestSpace
from overspill.torch import compat
from overspill.torch.live_objects import live_objects
from overspill.torch.loading.storages import Source, find_sources
from overspill.torch.packing.guest_pager import PackingGuest
from overspill.torch.targets import Gpu, Target
from overspill.torch.weights import calls, operators
from overspill.torch.weights.interposed_pager import GuestPager
from overspill.torch.weights.registry import ADOPTED, WEIGHTS

_LEAST_REST = 4  # between two searches, in the time that one takes


def start(on_stop: Callable[[], None]) -> None:
    """Plan and stage until nothing spills any more. If this raises, nothing was changed."""
    Gpu(torch.device("cuda", torch.cuda.current_device())).check_staging()
    Finder("cuda", Gpu, on_stop)


class Finder:
    """It looks through the whole heap, since a call need not begin at a model's top module."""

    def __init__(
        self,
        device_type: str,
        target_for: Callable[[torch.device], Target],
        on_stop: Callable[[], None],
    ) -> None:
        self._device_type = device_type
        self._target_for = target_for
        self._on_stop = on_stop
        self._pagers: dict[torch.device, GuestPager] = {}
        self._lock = threading.Lock()
        self._not_before = 0.0
        self._rest = _LEAST_REST
        self._has_searched = False
        operators.meet_stranger = self._meet
        operators.watch(device_type)

    def _meet(self, operand: torch.Tensor) -> None:
        device = operand.device
        if device.type != self._device_type or self._lock.locked():
            return
        is_weight = isinstance(compat.base_of(operand), nn.Parameter)
        if (is_weight or not self._has_searched) and time.monotonic() >= self._not_before:
            if not self._target_for(device).is_capturing():
                with self._lock:
                    self._search(device)
        elif pager := self._pagers.get(device):
            pager.adopt(())

    def _stop(self) -> None:
        """Replacing kernels is not safe while another thread runs them."""
        if not calls.others_are_idle():
            return
        operators.meet_stranger = None
        for pager in self._pagers.values():
            pager.disown()
        operators.unwatch(self._device_type)
        self._on_stop()

    def _search(self, device: torch.device) -> None:
        self._has_searched = True
        start = time.monotonic()
        sources = list(_unknown_weights(device))
        searching = time.monotonic() - start
        if device not in self._pagers and (space := GuestSpace.on(device.index or 0)):
            self._pagers[device] = self._new_pager(space, self._target_for(device))
        if device in self._pagers:
            self._pagers[device].adopt(sources)
        # A program that replaces its weights all the time must not keep us searching.
        if start > self._not_before + self._rest * searching:
            self._rest = _LEAST_REST
        self._not_before = time.monotonic() + self._rest * searching
        self._rest *= 2

    def _new_pager(self, space: GuestSpace, target: Target) -> GuestPager:
        host_limit = os.environ.get("_OVERSPILL_HOST_LIMIT")
        may_pack = target.can_pack and "_OVERSPILL_PACK" in os.environ and not space.is_coherent()
        if may_pack and host_limit:
            return PackingGuest(space, target, self._stop, int(host_limit))
        return GuestPager(space, target, self._stop)


def _unknown_weights(device: torch.device) -> Iterator[Source]:
    """A module may be half built, or be changing in another thread, and its class may do anything.
    None of that may raise into the program."""
    with live_objects() as objects:
        modules = [thing for thing in objects if issubclass(type(thing), nn.Module)]
    children = set()
    for module in modules:
        with contextlib.suppress(Exception):
            children |= {id(child) for child in module.children()}
    for root in (module for module in modules if id(module) not in children):
        sources = []
        with contextlib.suppress(Exception):
            sources = [source for source in find_sources(root, device) if source.device == device]
        yield from (
            s for s in sources if not (id(s.storage) in WEIGHTS or id(s.storage) in ADOPTED)
        )
