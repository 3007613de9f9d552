"""Under `overspill run`, this module finds the modules of a program that spills."""

import contextlib
import os
import threading
import time
from collections.abc import Callable

import torch
from torch import nn

from overspill.memory.interposed import InterposedSpace
from overspill.torch import compat
from overspill.torch.backends import Backend, CudaBackend
from overspill.torch.live_objects import live_objects
from overspill.torch.weights import graphs, passes, probes, registry
from overspill.torch.weights.interception import interception
from overspill.torch.weights.interposed_pager import InterposedPager
from overspill.torch.weights.registry import WEIGHTS
from overspill.torch.weights.storages import WeightStorage, find_storages

_LEAST_REST = 4  # between two searches, in the time that one takes


def start(on_stop: Callable[[], None]) -> None:
    """Plan and stage until nothing spills any more. If this raises, nothing was changed."""
    probes.check_staging(CudaBackend(torch.device("cuda", torch.cuda.current_device())))
    ModuleFinder("cuda", CudaBackend, on_stop)


class ModuleFinder:
    """A finder searches the whole heap, since a pass need not begin at a model's top module."""

    def __init__(
        self, device_type: str, backend_for: Callable[..., Backend], on_stop: Callable[[], None]
    ) -> None:
        self._device_type, self._backend_for, self._on_stop = device_type, backend_for, on_stop
        self._pagers: dict[torch.device, InterposedPager] = {}
        self._lock = threading.Lock()
        self._not_before = 0.0
        self._rest = _LEAST_REST
        self._has_searched = False
        registry.discover = self._discover
        graphs.WRAPPERS.acquire()
        interception(device_type).acquire()

    def _discover(self, operand: torch.Tensor) -> None:
        device = operand.device
        if device.type != self._device_type or self._lock.locked():
            return
        is_weight = isinstance(compat.base_of(operand), nn.Parameter)
        if (is_weight or not self._has_searched) and time.monotonic() >= self._not_before:
            if not self._backend_for(device).is_capturing():
                with self._lock:
                    self._search(device)
        elif pager := self._pagers.get(device):
            pager.register(())

    def _stop(self) -> None:
        """Hand the weights back, unless another thread may be running one of the overrides."""
        if not passes.others_are_idle():
            return
        registry.discover = None
        for pager in self._pagers.values():
            pager.close()
        interception(self._device_type).release()
        graphs.WRAPPERS.release()
        self._on_stop()

    def _search(self, device: torch.device) -> None:
        self._has_searched = True
        start = time.monotonic()
        storages = _unknown_weights(device)
        searching = time.monotonic() - start
        if device not in self._pagers and (space := InterposedSpace.on(device.index or 0)):
            backend, host_limit = self._backend_for(device), os.environ.get("_OVERSPILL_HOST_LIMIT")
            packs = backend.can_pack and "_OVERSPILL_PACK" in os.environ and not space.is_coherent()
            limit = int(host_limit) if packs and host_limit else 0
            self._pagers[device] = InterposedPager(space, backend, limit, self._stop)
        if device in self._pagers:
            self._pagers[device].register(storages)
        # A program that replaces its weights all the time must not keep us searching.
        if start > self._not_before + self._rest * searching:
            self._rest = _LEAST_REST
        self._not_before = time.monotonic() + self._rest * searching
        self._rest *= 2


def _unknown_weights(device: torch.device) -> list[WeightStorage]:
    """Return the storages of the program's modules that no pager has yet.

    A module may be half built or changing in another thread, and must not raise into the program.
    """
    with live_objects() as objects:
        modules = [thing for thing in objects if issubclass(type(thing), nn.Module)]
    children, unknown = set(), list[WeightStorage]()
    for module in modules:
        with contextlib.suppress(Exception):
            children |= {id(child) for child in module.children()}
    for root in (module for module in modules if id(module) not in children):
        with contextlib.suppress(Exception):
            found = [each for each in find_storages(root, device) if each.device == device]
            unknown += (each for each in found if id(each.storage) not in WEIGHTS)
    return unknown
