"""Taking a model's weights into the tiers: plan first, then one storage at a time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from overspill._base import interrupts
from overspill._base.errors import NoRoomError
from overspill._base.ram import read_ram
from overspill._base.sizes import MIB, format_size
from overspill.memory.address_space import Extent
from overspill.memory.native import FastTierFullError
from overspill.memory.space import Buffer
from overspill.policy.weights import experts, layout, placement
from overspill.policy.weights.cost import Access, Profile
from overspill.policy.weights.usage import guess_use
from overspill.torch import module_wrappers
from overspill.torch.backends import CudaBackend, backend_for, return_freed_memory, return_freed_ram
from overspill.torch.loading import groups
from overspill.torch.loading.limits import Limits
from overspill.torch.loading.settings import Settings
from overspill.torch.storage import storage_key
from overspill.torch.weights import buffers, outside_budget, probes
from overspill.torch.weights.experts import StackedExperts
from overspill.torch.weights.pager import WeightPager
from overspill.torch.weights.registry import WEIGHTS, offloaded, weights_of
from overspill.torch.weights.storages import (
    CPU_ALIGNMENT,
    WeightStorage,
    find_storages,
    move_the_rest,
)
from overspill.torch.weights.weight import Weight
from overspill.torch.weights.write_tracking import FlagTracker

_PROGRESS_STEP = 8 * MIB
_INTAKE = -1  # a hold on no block, which keeps the pager open until it has weights


class _Place(NamedTuple):
    block: int
    offset: int
    room: int


class Intake:
    """Constructing one checks everything that can be checked, and changes nothing in the model.

    The sources need no data yet, only sizes. Use it as a context manager.
    """

    def __init__(
        self, sources: Sequence[WeightStorage], settings: Settings, on_progress: Callable[[], None]
    ) -> None:
        """`on_progress` is called every few megabytes, to let go of what has been copied."""
        self._on_progress = on_progress
        self._only_weights, self._lease = settings.only_weights, settings.lease
        self._since_progress = 0
        buffers.free_deferred()
        self._backend = backend = backend_for(settings.device, settings.spill_dir)
        self._limits = Limits.of(settings, backend, sources)
        rooms = [source.nbytes + self._skew_room(source) for source in sources]
        self._blocks = layout.pack(rooms, settings.kept(sources))
        self._places = {
            name: _Place(number, offset, rooms[index])
            for number, block in enumerate(self._blocks)
            for index, offset in block.offsets.items()
            for name in sources[index].names
        }
        self._pages = {
            block: experts.page_for(source.nbytes // source.expert_count, self._blocks[block].size)
            for block, source in self._banks_in(sources).items()
        }
        self._profile = self._guess_profile(sources)
        granted, least = self._limits.budget, placement.least_budget(self._profile)
        self._starts_spilled = bool(
            self._lease and granted < least and self._lease.may_plan_for(least)
        )
        if self._starts_spilled:
            self._limits = replace(self._limits, budget=least)
        self._limits.check_budget(self._profile)
        if isinstance(backend, CudaBackend):
            probes.check_offloading(backend)
        self._taken: set[tuple[int, int]] = set()
        self._from_ordinary_memory: set[Weight] = set()
        self._held = [_INTAKE]
        space = backend.open(self._limits.budget, self._limits.host_limit)
        self._pager = WeightPager(space, backend, pack=settings.pack)
        self._pager.space.set_budget(granted)
        self._pager.buffers.hold(_INTAKE)
        try:
            self._prepare()
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Intake:
        return self

    def __exit__(self, *_: object) -> None:
        self._pager.space.clear_pool()
        while self._held:
            self._pager.buffers.let_go(self._held.pop())

    def holds(self, tensor: torch.Tensor) -> bool:
        return offloaded(tensor) in self._pager.weights

    def newly_paged(self, tensor: torch.Tensor) -> bool:
        return offloaded(tensor) in self._from_ordinary_memory

    def take(self, source: WeightStorage) -> None:
        """Copy a source to its home, and point its tensors there."""
        interrupts.deliver()
        skew = source.skew_on(self._backend.device)
        place = self._place_for(source, source.nbytes + skew)
        buffer, offset = self._buffer(place.block), place.offset + skew
        previous = offloaded(source.tensors[0])
        with torch.inference_mode(False):
            home = self._backend.bytes_over(buffer.address + offset, source.nbytes)
            storage = home.untyped_storage()
            extent = Extent(buffer, offset, source.nbytes)
            origin = previous.origin if previous else source.device
            weight = Weight(source.names[0], extent, weakref.ref(storage), place.block, origin)
            self._pager.add(weight, home)
            for nbytes in source.copy_to(home, self._backend.copy_piece):
                if nbytes >= layout.SMALL_WEIGHT:
                    buffer.trim()
                self._copied(nbytes)
            if self._backend.stages_copies:
                FlagTracker.note_write(weight, home, kept_no_pointer=True)
        if previous:
            previous.owner = None
        else:
            self._from_ordinary_memory.add(weight)
        source.point_at(storage)
        weight.owner = weakref.ref(source.owner)
        self._taken.add((place.block, place.offset))

    def finish(self, model: nn.Module, sources: list[WeightStorage] | None = None) -> None:
        """Take the sources, by default all that are not taken yet, and start paging."""
        device = self._backend.device
        if device.type == "cuda":  # a write may be queued on any stream
            torch.cuda.synchronize(device)
        if sources is None:
            sources = [s for s in find_storages(model, device) if not self.holds(s.tensors[0])]
        for source in sorted(sources, key=self._needs_more_memory):
            self.take(source)
        move_the_rest(model, device)
        outside_budget.warn_of_unpaged(model, self.holds)
        interrupts.deliver()

        sources = [s for s in find_storages(model, device) if self.holds(s.tensors[0])]
        weights = [WEIGHTS[storage_key(source.tensors[0])][0] for source in sources]
        for source, weight in zip(sources, weights, strict=True):
            self._places[source.names[0]] = _Place(
                weight.block, weight.extent.offset, weight.nbytes
            )
        profile = dict(self._guess_profile(sources))
        for number, each in enumerate(groups.members(model)):
            for block in {weight.block for weight in weights_of(each)} & profile.keys():
                profile[block] = replace(profile[block], model=number)
        plan = self._plan if profile == self._profile else self._pager.plan(profile)
        products = [w for s, w in zip(sources, weights, strict=True) if s.access is Access.GEMM]
        return_freed_memory(device)
        for block, source in self._banks_in(sources).items():
            count, buffer = source.expert_count, self._pager.buffers.by_block[block]
            stack = StackedExperts(buffer, count, source.nbytes // count, device)
            self._pager.prefetcher.experts[block] = stack
        self._pager.start(profile, plan, products)
        module_wrappers.remove(model)
        if not self._only_weights and self._backend.can_stage:
            module_wrappers.install(model, self._pager, self._lease)
        if self._lease:
            self._lease.attach(self._pager.space, self._pager.close_ring)

    def _copied(self, nbytes: int) -> None:
        self._since_progress += nbytes
        if self._since_progress >= _PROGRESS_STEP:
            self._since_progress = 0
            return_freed_ram()
            self._on_progress()
            interrupts.deliver()

    def _prepare(self) -> None:
        self._plan = self._pager.plan(self._profile)
        self._limits.check_room(self._profile, self._plan)
        self._pager.space.set_stray_limit(max((block.size for block in self._blocks), default=0))
        # Where RAM is tight, the remaining pages are made as the model gives up its own memory.
        ahead = read_ram().available // 2
        for number, block in enumerate(self._blocks):
            interrupts.deliver()
            ahead -= block.size - self._plan.fast_bytes[number]
            if ahead >= 0:
                self._pager.space.create_ahead(
                    block.size, self._plan.fast_bytes[number], self._pages.get(number)
                )

    def _skew_room(self, source: WeightStorage) -> int:
        if source.device.type == "meta":  # its alignment is not known yet
            return CPU_ALIGNMENT if self._backend.device.type == "cpu" else 0
        return source.skew_on(self._backend.device)

    def _banks_in(self, sources: Sequence[WeightStorage]) -> dict[int, WeightStorage]:
        """By block: the tensors of experts that have one to themselves."""
        blocks = ((self._places[source.names[0]].block, source) for source in sources)
        return {
            block: source
            for block, source in blocks
            if source.expert_count > 1 and len(self._blocks[block].offsets) == 1
        }

    def _guess_profile(self, sources: Sequence[WeightStorage]) -> Profile:
        members: dict[int, list[tuple[int, Access]]] = {}
        for source in sources:
            block = self._places[source.names[0]].block
            members.setdefault(block, []).append((source.nbytes, source.access))
        return {block: guess_use(self._blocks[block], held) for block, held in members.items()}

    def _place_for(self, source: WeightStorage, room: int) -> _Place:
        place = self._places.get(source.names[0])
        if place is not None and room <= place.room and place[:2] not in self._taken:
            return place
        # The loader made something other than it announced, so this gets a block to itself.
        (block,) = layout.pack([room], [False])
        if place is not None:
            block.priority = self._blocks[place.block].priority
        self._blocks.append(block)
        return _Place(len(self._blocks) - 1, 0, room)

    def _needs_more_memory(self, source: WeightStorage) -> bool:
        """Sources that leave the tier they are in go first, and make room for the others."""
        place = self._places.get(source.names[0])
        resident = place is not None and self._plan.fast_bytes.get(place.block, 0) > 0
        return resident == (source.device == self._backend.device)

    def _buffer(self, block: int) -> Buffer:
        by_block, space = self._pager.buffers.by_block, self._pager.space
        if block not in by_block:
            size, fast_bytes = self._blocks[block].size, self._plan.fast_bytes.get(block, 0)
            fast_bytes *= not self._starts_spilled
            try:
                try:
                    by_block[block] = space.allocate(size, fast_bytes, self._pages.get(block))
                except FastTierFullError:
                    return_freed_memory(self._backend.device)
                    by_block[block] = space.allocate(size, fast_bytes, self._pages.get(block))
            except NoRoomError as error:
                raise NoRoomError(
                    f"Could not place {format_size(size)} of weights: {error}. Memory or disk that "
                    "was free at the start has been taken since. Free it, or change the budget."
                ) from None
            self._pager.buffers.hold(block)
            self._held.append(block)
        return by_block[block]
