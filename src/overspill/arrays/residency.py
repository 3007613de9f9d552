"""Moving arrays' pages between the tiers, and choosing which ones make way."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from overspill._base.errors import NoRoomError, OverspillError
from overspill._base.sizes import format_enough, format_size
from overspill.arrays.audit import Audit
from overspill.arrays.devices import Card, Device
from overspill.arrays.region import Hold, Page, Region
from overspill.memory.hashing import Hasher, Kernel
from overspill.memory.native import BOTH, FAST, SLOW, ThreadBusyError
from overspill.memory.space import OwnedSpace, PageMove
from overspill.policy.paging.eviction import Reuse

_MOST_UP = 8 << 30  # in a batch. The link idles for most of a millisecond between two.
_FREE_MEMORY = "Free memory, or raise host_limit."


class Residency:
    """Its caller holds the space's lock."""

    def __init__(
        self, space: OwnedSpace, device: Device, audit: Audit, drop_idle_slots: Callable[[], None]
    ) -> None:
        self.regions: dict[Region, None] = {}
        self.moving_seconds = 0.0
        """So far, without the waits for work in flight."""
        self._space, self._device, self._audit = space, device, audit
        self._drop_idle_slots = drop_idle_slots
        self._eviction: Reuse[Page] = Reuse()
        self._hasher: Hasher | None = None
        space.budget.exposed = self._exposed_arrays

    def _exposed_arrays(self) -> dict[str, int]:
        """Return the spilled bytes that a sweep of each array could not pass through slots."""
        sizes = {
            region.label: sum(region.pages[n].size for n in pages if not region.is_resident(n))
            for region in list(self.regions)
            if region.was_swept and (pages := region.exported())
        }
        return {label: size for label, size in sizes.items() if size}

    def close(self) -> None:
        if self._hasher:
            self._hasher.close()

    def hash_kernel(self) -> Kernel | None:
        """Load it at the first call. If the card refuses, nothing can be proved to be unwritten."""
        with contextlib.suppress(OverspillError):
            if isinstance(self._device, Card):
                self._hasher = self._hasher or Hasher()
                self._space.set_hasher((kernel := self._hasher.kernel(self._device.gpu)).parts)
                return kernel
        return None

    def reveal(self, region: Region) -> None:
        """The program is about to get a pointer, which it may use in any thread and any context."""
        region.buffer.is_private = False
        if region.is_arriving and isinstance(self._device, Card):
            with self._device.beside_captures():
                self._space.await_moves()
        region.is_arriving = False

    def add(self, region: Region) -> None:
        self.regions[region] = None
        for page in region.pages:
            if page.is_resident:
                self._eviction.admit(page, displaced=False)

    def remove(self, region: Region) -> None:
        del self.regions[region]
        for page in region.pages:
            self._eviction.forget(page)

    def note_use(self, region: Region, numbers: Iterable[int]) -> None:
        pages, tiers = region.pages, region.buffer.tiers
        self._eviction.use_all([pages[number] for number in numbers if tiers[number] != SLOW])

    def room(self) -> int:
        return min(self._space.budget.room(), self._device.spare_bytes())

    def host_room(self) -> int:
        counters = self._space.counters()
        return int(self._space.budget.host_limit - counters.slow_bytes + counters.pool_bytes)

    def make_room(self, nbytes: int) -> bool:
        """It evicts nothing unless that is enough."""
        if self.room() < nbytes:
            self._drop_idle_slots()
            _, victims = self._choose([nbytes])
            with contextlib.suppress(ThreadBusyError):
                self._move([], victims)
        return self.room() >= nbytes

    def bring(self, wanted: Iterable[Page], *, is_prefetch: bool = False) -> list[Page]:
        """Make pages resident, in that order, as far as room can be made. Return those that came.

        One that displaces another must be used again soon to keep its place, unless this is a
        prefetch. That also returns as soon as its last copies are queued, if the program has no
        pointer that another context could read through.
        """
        fixed, shared = functools.cache(_fixed), functools.cache(_shared)
        missing = [page for page in dict.fromkeys(wanted) if not page.is_resident]
        missing = [page for page in missing if page.number not in fixed(page.region)]
        if not missing or self._device.is_capturing():
            return []
        if self.room() < sum(page.size for page in missing):
            self._drop_idle_slots()
        displaces, victims = self._choose([page.size for page in missing])
        coming = [missing[index] for index in displaces]
        regions = {page.region for page in coming}
        queues = is_prefetch and not any(
            region.exported() or region.piece_exports or region.sweeps for region in regions
        )
        for region in regions:
            region.is_arriving |= queues
        try:
            up = [page.to(BOTH if page.number in shared(page.region) else FAST) for page in coming]
            self._move(up, victims, waits=not queues)
            cause = f"the host limit leaves no room to evict to. {_FREE_MEMORY}"
        except NoRoomError as error:
            cause = f"{error}. {_FREE_MEMORY}"
        except ThreadBusyError:
            cause = "another thread is running in a native call. They move once it has returned."
        finally:
            for page, displaced in zip(coming, displaces.values(), strict=True):
                if page.is_resident:
                    self._eviction.admit(page, displaced and not is_prefetch)
        for region in {page.region for page in coming if not page.is_resident}:
            region.warn_once(
                "room", f"Some pages of {region.label} are read in place, which is slower: {cause}"
            )
        return [page for page in coming if page.is_resident]

    def send(self, region: Region, pages: Iterable[int], *, stays: bool = False) -> list[int]:
        """Give each page a place on the host, or raise. Return those that left the fast tier.

        With `stays`, read-mostly pages keep their resident copy too, and the host's is brought up
        to date with it.
        """
        resident = [region.pages[page] for page in pages if region.is_resident(page)]
        shared = _shared(region) if stays and resident else set()
        alone = [page for page in resident if region.buffer.tiers[page.number] == FAST]
        if alone:
            self._require_host_room(sum(page.size for page in alone), region)
        leaving = [page for page in resident if page.number not in shared]
        copies = [page.to(BOTH) for page in resident if page.number in shared]
        self._move([], leaving, copies, is_required=True)
        return [page.number for page in leaving]

    def update_views(self, region: Region) -> None:
        """Let the CPU's views of the host's copies see what kernels have written."""
        viewed = [region.pages[page] for page in region.held(Hold.MIRROR)]
        self._move([], [], [page.to(BOTH) for page in viewed if page.is_resident], is_required=True)

    def drop_copies(self, region: Region, pages: Iterable[int]) -> None:
        """Leave one copy of each page: the host's if the CPU is looking at it."""
        if twins := [page for page in pages if region.buffer.tiers[page] == BOTH]:
            viewed = region.held(Hold.MIRROR)
            self._space.move([region.pages[page].to(FAST) for page in twins if page not in viewed])
            self.send(region, viewed.intersection(twins))

    def _require_host_room(self, nbytes: int, region: Region) -> None:
        for other in self.regions:
            if other is not region and self.host_room() < nbytes:
                self.drop_copies(other, other.read_mostly - other.held(Hold.MIRROR))
        if (short := nbytes - self.host_room()) > 0:
            limit = self._space.budget.host_limit
            raise NoRoomError(
                f"Bringing {format_size(nbytes)} of {region.label} to the host would pass the host "
                f"limit of {format_size(limit)}. Raise host_limit to "
                f"{format_enough(limit + short)}, or take a smaller slice."
            )

    def _choose(self, sizes: Sequence[int]) -> tuple[dict[int, bool], list[Page]]:
        """Which of the sizes get room, each with whether that takes victims; and the victims."""
        chosen, victims = self._choose_among_pages(sizes)
        leftovers = [leftover for region in self.regions for leftover in region.leftovers]
        if len(chosen) == len(sizes) or not leftovers:
            return chosen, victims
        with contextlib.suppress(ThreadBusyError):
            for leftover in leftovers:
                leftover.leave_slots(is_required=False)
        self._drop_idle_slots()
        return self._choose_among_pages(sizes)

    def _choose_among_pages(self, sizes: Sequence[int]) -> tuple[dict[int, bool], list[Page]]:
        room, candidates = self.room(), self._candidates()
        chosen: dict[int, bool] = {}
        victims: list[Page] = []
        offered: list[Page] = []
        for index, size in enumerate(sizes):
            while room < size and (victim := next(candidates, None)):
                offered.append(victim)
                room += victim.size
            if room >= size:
                room -= size
                victims += offered
                offered.clear()
                chosen[index] = bool(victims)
        return chosen, victims

    def _candidates(self) -> Iterator[Page]:
        in_use = functools.cache(lambda region: region.held(Hold.USE))
        seen, spared = set(), []
        # The second round is for pages that a lease brought back behind the policy's back.
        for pages in (self._eviction.victims(), *(region.pages for region in self.regions)):
            for page in pages:
                region, number = page.region, page.number
                if page in seen or not page.is_resident or number in in_use(region):
                    continue
                seen.add(page)
                if number in region.ahead or number in region.prefers_device:
                    spared.append(page)
                else:
                    yield page
        yield from sorted(spared, key=lambda page: page.number in page.region.prefers_device)

    def _move(
        self,
        up: list[PageMove],
        leaving: list[Page],
        copies: Sequence[PageMove] = (),
        *,
        waits: bool = True,
        is_required: bool = False,
    ) -> None:
        if not (up or leaving or copies):
            return
        if any(change.tier == BOTH for change in (*up, *copies)):
            self.hash_kernel()
        self._space.drain()
        self._audit.check(leaving)
        began = time.monotonic()
        try:
            down = [*(page.to(SLOW) for page in leaving), *copies]
            self._space.exchange(
                up,
                down,
                spare_on_card=self._device.spare_bytes,
                most_up=_MOST_UP,
                waits=waits,
                is_required=is_required,
            )
        finally:
            self.moving_seconds += time.monotonic() - began
            for page in leaving:
                if not page.is_resident:
                    self._eviction.remove(page)
                    page.region.ahead.discard(page.number)


def _shared(region: Region) -> set[int]:
    """The pages that may have a copy on each side now."""
    return region.read_mostly - region.written()


def _fixed(region: Region) -> set[int]:
    """The host pages that must stay as they are."""
    mirrored = region.held(Hold.MIRROR) - _shared(region)
    return region.held(Hold.VIEW) | mirrored | region.used_elsewhere()
