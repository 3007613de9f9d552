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
from overspill.memory.native import FastTierFullError
from overspill.memory.space import Buffer
from overspill.policy.weights import experts, layout, placement
from overspill.policy.weights.cost import Access, Profile
from overspill.policy.weights.usage import guess_use
from overspill.torch import module_wrappers
from overspill.torch.loading import groups, outside_budget
from overspill.torch.loading.limits import Limits
from overspill.torch.loading.settings import Settings
from overspill.torch.loading.storages import CPU_ALIGNMENT, Source, find_sources, move_the_rest
from overspill.torch.packing.pager import PackingPager
from overspill.torch.storage import storage_key
from overspill.torch.targets import Gpu, return_freed_memory, return_freed_ram, target_for
from overspill.torch.weights import buffers as homes
from overspill.torch.weights.pager import Pager
from overspill.torch.weights.registry import WEIGHTS, Weight, weights_of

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
        self, sources: Sequence[Source], settings: Settings, on_progress: Callable[[], None]
    ) -> None:
        """`on_progress` is called every few megabytes, to let go of what has been copied."""
        self._on_progress = on_progress
        self._only_weights, self._lease = settings.only_weights, settings.lease
        self._since_progress = 0
        homes.collect_all()
        self._target = target = target_for(settings)
        self._limits = Limits.of(settings, target, sources)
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
        if isinstance(target, Gpu):
            target.check_pytorch()
        self._taken: set[tuple[int, int]] = set()
        self._from_ordinary_memory: set[Weight] = set()
        self._held = [_INTAKE]
        kind = PackingPager if settings.pack and target.can_pack else Pager
        self._pager = kind(target.open(self._limits.budget, self._limits.host_limit), target)
        self._pager.space.set_budget(granted)
        self._pager.homes.hold(_INTAKE)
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
            self._pager.homes.let_go(self._held.pop())

    def holds(self, tensor: torch.Tensor) -> bool:
        weight = WEIGHTS.get(storage_key(tensor))
        return weight is not None and weight.pager is self._pager

    def newly_paged(self, tensor: torch.Tensor) -> bool:
        return WEIGHTS.get(storage_key(tensor)) in self._from_ordinary_memory

    def take(self, source: Source) -> None:
        """Copy a source to its home, and point its tensors there."""
        interrupts.deliver()
        skew = source.skew_on(self._target.device)
        place = self._place_for(source, source.nbytes + skew)
        buffer, offset = self._buffer(place.block), place.offset + skew
        previous = WEIGHTS.get(storage_key(source.tensors[0]))
        with torch.inference_mode(False):
            home = self._target.home(buffer.address + offset, source.nbytes)
            storage = home.untyped_storage()
            weight = Weight(
                name=source.names[0],
                pager=self._pager,
                block=place.block,
                buffer=buffer,
                offset=offset,
                nbytes=source.nbytes,
                origin=previous.origin if previous else source.device,
                owner=None,
                storage=weakref.ref(storage),
            )
            self._pager.add(weight, home)
            for nbytes in source.copy_to(home, self._target.copy_piece):
                if nbytes >= layout.SMALL_WEIGHT:
                    buffer.trim()
                self._copied(nbytes)
            self._pager.track_writes(weight, home)
        if previous:
            previous.owner = None
        else:
            self._from_ordinary_memory.add(weight)
        source.point_at(storage)
        weight.owner = weakref.ref(source.owner)
        self._taken.add((place.block, place.offset))

    def finish(self, model: nn.Module, sources: list[Source] | None = None) -> None:
        """Take the sources, by default all that are not taken yet, and start paging."""
        device = self._target.device
        if device.type == "cuda":  # a write may be queued on any stream
            torch.cuda.synchronize(device)
        if sources is None:
            sources = [s for s in find_sources(model, device) if not self.holds(s.tensors[0])]
        for source in sorted(sources, key=self._needs_more_memory):
            self.take(source)
        move_the_rest(model, device)
        outside_budget.warn_of_unpaged(model, self.holds)
        interrupts.deliver()

        sources = [s for s in find_sources(model, device) if self.holds(s.tensors[0])]
        weights = [WEIGHTS[storage_key(source.tensors[0])] for source in sources]
        for source, weight in zip(sources, weights, strict=True):
            self._places[source.names[0]] = _Place(weight.block, weight.offset, weight.nbytes)
        profile = dict(self._guess_profile(sources))
        for number, each in enumerate(groups.members(model)):
            for block in {weight.block for weight in weights_of(each)} & profile.keys():
                profile[block] = replace(profile[block], model=number)
        plan = self._plan if profile == self._profile else self._pager.plan(profile)
        products = [w for s, w in zip(sources, weights, strict=True) if s.access is Access.PRODUCT]
        return_freed_memory(device)
        for block, source in self._banks_in(sources).items():
            self._pager.add_bank(block, source.expert_count, source.nbytes // source.expert_count)
        self._pager.start(profile, plan, products)
        module_wrappers.remove(model)
        if not self._only_weights and self._target.can_stage:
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

    def _skew_room(self, source: Source) -> int:
        if source.device.type == "meta":  # its alignment is not known yet
            return CPU_ALIGNMENT if self._target.device.type == "cpu" else 0
        return source.skew_on(self._target.device)

    def _banks_in(self, sources: Sequence[Source]) -> dict[int, Source]:
        """By block: the tensors of experts that have one to themselves."""
        blocks = ((self._places[source.names[0]].block, source) for source in sources)
        return {
            block: source
            for block, source in blocks
            if source.expert_count > 1 and len(self._blocks[block].offsets) == 1
        }

    def _guess_profile(self, sources: Sequence[Source]) -> Profile:
        members: dict[int, list[tuple[int, Access]]] = {}
        for source in sources:
            block = self._places[source.names[0]].block
            members.setdefault(block, []).append((source.nbytes, source.access))
        return {block: guess_use(self._blocks[block], held) for block, held in members.items()}

    def _place_for(self, source: Source, room: int) -> _Place:
        place = self._places.get(source.names[0])
        if place is not None and room <= place.room and place[:2] not in self._taken:
            return place
        # The loader made something other than it announced, so this gets a block to itself.
        (block,) = layout.pack([room], [False])
        if place is not None:
            block.priority = self._blocks[place.block].priority
        self._blocks.append(block)
        return _Place(len(self._blocks) - 1, 0, room)

    def _needs_more_memory(self, source: Source) -> bool:
        """Sources that leave the tier they are in go first, and make room for the others."""
        place = self._places.get(source.names[0])
        resident = place is not None and self._plan.fast_bytes.get(place.block, 0) > 0
        return resident == (source.device == self._target.device)

    def _buffer(self, block: int) -> Buffer:
        buffers, space = self._pager.homes.buffers, self._pager.space
        if block not in buffers:
            size, fast_bytes = self._blocks[block].size, self._plan.fast_bytes.get(block, 0)
            fast_bytes *= not self._starts_spilled
            try:
                try:
                    buffers[block] = space.allocate(size, fast_bytes, self._pages.get(block))
                except FastTierFullError:
                    return_freed_memory(self._target.device)
                    buffers[block] = space.allocate(size, fast_bytes, self._pages.get(block))
            except NoRoomError as error:
                raise NoRoomError(
                    f"Could not place {format_size(size)} of weights: {error}. Memory or disk that "
                    "was free at the start has been taken since. Free it, or change the budget."
                ) from None
            self._pager.homes.hold(block)
            self._held.append(block)
        return buffers[block]
