"""The planner under `overspill run`: one for each GPU, for weights that stay where they lie."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from overspill._base.errors import OverspillError
from overspill.memory import tracing
from overspill.memory.interposed import GuestSpace, Page, Span, anything_spills
from overspill.memory.staging import Extent
from overspill.policy.weights import ownership, packing, placement
from overspill.policy.weights.cost import Access, Machine, Plan, Profile, Use
from overspill.policy.weights.layout import SMALL_WEIGHT, Block, Priority
from overspill.policy.weights.order import Order
from overspill.policy.weights.usage import guess_use
from overspill.torch.loading.storages import Source
from overspill.torch.targets import Target
from overspill.torch.weights import calls
from overspill.torch.weights.reader import Reader
from overspill.torch.weights.registry import ADOPTED, Watched
from overspill.torch.weights.write_tracking import LaunchTracker

# Measuring would take memory that the program has. Only the proportions matter to the plan.
MACHINE = Machine.gpu(50e9)
_NO_BLOCK = -1
_TOLERANCE = 1 / 64  # of the capacity
_FIRST_TOLERATED_WASTE = 1 / 16


@dataclass(slots=True, eq=False)
class Adopted(Watched):
    buffer: Span


class GuestPager(Reader):
    def __init__(self, space: GuestSpace, target: Target, on_calm: Callable[[], None]) -> None:
        """`on_calm` is called between operators, once a review has found that nothing spills."""
        self._launches = LaunchTracker()
        super().__init__(target, space, self._launches)
        self._on_calm = on_calm
        self._is_calm = False
        self._tolerated_waste = _FIRST_TOLERATED_WASTE
        self.space = space
        self.spills = True
        self._weights: set[Adopted] = set()
        self._dead: list[Adopted] = []
        self._pages: dict[int, list[Page]] = {}
        self._guess: dict[int, Use] = {}
        self._products: list[Span] = []
        self._block_numbers = itertools.count()
        self._reviewed_share = 0
        self._reviewed_budget = space.account.budget_bytes
        self._seen = (0, 0)

    def adopt(self, sources: Sequence[Source]) -> None:
        """Plan for these weights too. With none, this only lets go of those that have died."""
        if (sources or self._dead) and self._can_watch():
            self._in_turn(self._adopt, sources)

    def disown(self) -> None:
        """Hand every weight back, for good."""
        with self._lock:
            self.spills = False
            for weight in list(self._weights):
                self._note_death(id(weight.storage()), weight)
            self._adopt(())

    def multiply(
        self, weight: Watched, tensor: torch.Tensor, rows: int, kernel: Callable[..., Any]
    ) -> Any:
        result = super().multiply(weight, tensor, rows, kernel)
        if self._is_calm and self._can_watch():
            self._is_calm = False
            self._on_calm()
        return result

    def _adopt(self, sources: Sequence[Source]) -> None:
        self._call = None
        self._slots.stager.cancel()
        self._bury()
        self.space.refresh()
        taken = [(source, weight) for source in sources if (weight := self._take(source))]
        self._make_blocks(taken)
        self._products += (w.buffer for source, w in taken if source.access is Access.PRODUCT)
        if taken:
            self._free_dead_cache()
            self._order = Order([Extent(span, 0, span.size) for span in self._products])
            self._carry_out(placement.plan_placement(self._guess, self._share(), lambda: MACHINE))
        elif not self._weights:
            self._carry_out(Plan({}))

    def _take(self, source: Source) -> Adopted | None:
        storage = source.storage
        if id(storage) in ADOPTED or not storage.nbytes():
            return None
        if (span := self.space.span(storage.data_ptr(), storage.nbytes())) is None:
            return None
        name = source.names[0]
        weight = Adopted(self, _NO_BLOCK, span, 0, span.size, weakref.ref(storage), name=name)
        tracing.name(span.address, span.size, name, tracing.Kind.ADOPTED)
        ADOPTED[id(storage)] = weight
        self._weights.add(weight)
        self._launches.watch(weight)
        weakref.finalize(storage, self._note_death, id(storage), weight).atexit = False
        return weight

    def _make_blocks(self, taken: Sequence[tuple[Source, Adopted]]) -> None:
        shares = [
            {page: page.overlap(weight.address, weight.nbytes) for page in weight.buffer.pages}
            for _, weight in taken
        ]
        held = {page for pages in self._pages.values() for page in pages}
        sizes = {page: page.size for share in shares for page in share if page not in held}
        for holding in ownership.divide(shares, sizes):
            block = next(self._block_numbers)
            members = [taken[index] for index in holding.weights]
            for _, weight in members:
                weight.block = block
            self._pages[block] = sorted(holding.pages, key=lambda page: page.address)
            self.space.claim(holding.pages, True)
            use = guess_use(
                Block(holding.priority, used=sum(page.size for page in holding.pages)),
                [(weight.nbytes, source.access) for source, weight in members],
            )
            if all(weight.nbytes < SMALL_WEIGHT for _, weight in members):
                use = replace(use, priority=Priority.SMALL)
            self._guess[block] = use

    def _note_death(self, key: int, weight: Adopted) -> None:
        """The garbage collector calls this, in any thread and at any moment."""
        if ADOPTED.get(key) is weight:
            del ADOPTED[key]
            self._launches.unwatch(weight)
            tracing.name(weight.address, weight.nbytes, "")
        self._weights.discard(weight)
        weight.buffer.slow_bytes = 0
        self._dead.append(weight)

    def _bury(self) -> None:
        dead = [self._dead.pop() for _ in range(len(self._dead))]
        if not dead:
            return
        gone = {weight.buffer for weight in dead}
        self._slots.not_prefetched -= {e for e in self._slots.not_prefetched if e.buffer in gone}
        self.space.forget(weight.buffer for weight in dead)
        self._products = [span for span in self._products if span.pages]
        for block in self._pages.keys() - {weight.block for weight in list(self._weights)}:
            self.space.claim(self._pages.pop(block), False)
            del self._guess[block]

    def _multiply(
        self,
        weight: Watched,
        tensor: torch.Tensor,
        extent: Extent,
        rows: int,
        kernel: Callable[..., Any],
    ) -> Any:
        self.space.refresh()
        if self._seen != (self.space.account.allocated_bytes, self.space.account.budget_bytes):
            self._keep_room()
        return super()._multiply(weight, tensor, extent, rows, kernel)

    def _keep_room(self) -> None:
        """Activations have grown or a tenant's budget has changed, perhaps in mid-call."""
        self._free_dead_cache()
        self._seen = (self.space.account.allocated_bytes, self.space.account.budget_bytes)
        if not (self._guess and (excess := self._excess())):
            return
        now = self._placement()
        profile = self._usage.profile(self._guess) if self._reviewed_share else self._guess
        profile = {block: profile[block] for block in self._guess}
        if now.ring_bytes:
            served = packing.as_served(profile, now.packed)
            self._carry_out(placement.shed(served, now, excess, MACHINE))
        else:
            share = self._share()
            self._carry_out(packing.place(profile, now.packed, now.scratch_bytes, share, MACHINE))
        self._slots.begin(map(self._source_of, self._forecast[len(self._order.trace) :]))

    def _excess(self) -> int:
        now = self._placement()
        excess = sum(now.fast_bytes.values()) + now.ring_bytes + now.scratch_bytes - self._share()
        return excess if excess > self.space.capacity() * _TOLERANCE else 0

    def _free_dead_cache(self) -> None:
        """PyTorch empties its cache when an allocation fails, and here none does."""
        device = self.target.device
        weights_fit = placement.total_size(self._guess) <= self._share()
        if weights_fit or device.type != "cuda" or not calls.others_are_idle():
            return
        waste = torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)
        if waste > self.space.capacity() * self._tolerated_waste:
            self._tolerated_waste *= 2  # in case the program needs it after all
            torch.cuda.empty_cache()

    def _review(self) -> None:
        self._bury()
        self._is_calm = not anything_spills()
        profile, share = self._usage.profile(self._guess), self._share()
        is_as_before = abs(share - self._reviewed_share) <= self.space.capacity() * _TOLERANCE
        if self._is_calm or not profile or (is_as_before and profile == self._reviewed):
            return
        self._reviewed, self._reviewed_share = profile, share
        then = placement.plan_placement(profile, share, lambda: MACHINE)
        self._improve(profile, self._placement(), then, share)

    def _improve(self, profile: Profile, now: Plan, raw: Plan, share: int) -> None:
        if placement.worth_moving(profile, now, raw, share, MACHINE):
            self._carry_out(raw)

    def _wants_review(self) -> bool:
        budget, self._reviewed_budget = self._reviewed_budget, self.space.account.budget_bytes
        return budget != self._reviewed_budget or super()._wants_review()

    def _share(self) -> int:
        account = self.space.account
        others = account.allocated_bytes - account.claimed_bytes
        return ownership.weights_share(self.space.capacity(), others)

    def _placement(self) -> Plan:
        fast_bytes = {
            block: sum(page.size for page in pages if not page.spilled)
            for block, pages in self._pages.items()
        }
        return Plan(fast_bytes, self.space.ring_bytes)

    def _pages_for(self, plan: Plan) -> Mapping[Page, bool]:
        """Whether each is to be spilled."""
        spill: dict[Page, bool] = {}
        for block, fast_bytes in plan.fast_bytes.items():
            pages = self._pages[block]
            if fast_bytes != sum(page.size for page in pages if not page.spilled):
                spill |= Page.beyond(pages, fast_bytes)
        return spill

    def _carry_out(self, plan: Plan) -> None:
        self._slots.stager.cancel()
        try:
            self.space.rearrange(self._pages_for(plan), plan.ring_bytes)
        except OverspillError:  # the ledger has it, and the next review tries again
            self._reviewed = {}
