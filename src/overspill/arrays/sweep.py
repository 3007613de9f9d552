"""One pass over an array, piece by piece."""

from __future__ import annotations

import threading
from collections.abc import Generator, Sequence
from typing import Any

from overspill._base.errors import OverspillError
from overspill.arrays.access import declare, finish_for_views, warn_of_views
from overspill.arrays.devices import Card
from overspill.arrays.layout import Layout
from overspill.arrays.pager import Memory, Pager
from overspill.arrays.prefetcher import CpuCourier, GpuCourier, Piece, Route
from overspill.arrays.region import Claim, Hold, Window
from overspill.memory import tracing
from overspill.memory.tracing import Use
from overspill.policy.paging.prefetch import spread

_on_last_piece: dict[_Sweep, tuple[int, int]] = {}
"""In the order in which they got there, each with its thread and its number of pieces."""


class Pieces(Sequence[Piece]):
    """How the first axis is divided. There can be too many pieces to list."""

    def __init__(self, layout: Layout, rows: int, halo: int) -> None:
        self._layout, self._rows, self._halo = layout, rows, halo
        self._starts = range(0, layout.shape[0], rows)
        self._row_bytes = layout.nbytes // max(1, layout.shape[0])
        self.largest = min(layout.shape[0], rows + 2 * halo) * self._row_bytes

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        rows = self.rows(index)
        return Piece(
            self._layout.offset + rows.start * self._row_bytes, len(rows) * self._row_bytes
        )

    def rows(self, index: int) -> range:
        start, length = self._starts[index], self._layout.shape[0]
        return range(max(0, start - self._halo), min(length, start + self._rows + self._halo))


class Passing(Memory):
    """A piece's bytes, until the sweep goes on."""

    def __init__(self, pager: Pager, courier: CpuCourier | GpuCourier) -> None:
        super().__init__(pager.device, courier.address)
        self._space = pager.space
        self.courier: CpuCourier | GpuCourier | None = courier

    @property
    def address(self) -> int:
        return self._present().address

    def admit(self, stream: int | None) -> None:
        with self._space.lock:
            self._present().admit(stream)

    def export(self, layout: Layout | None) -> object:
        with self._space.lock:
            return self._present().export()

    def expire(self) -> None:
        """A loop's variable outlives the sweep, and must not keep its slots."""
        self.courier = None

    def _present(self) -> CpuCourier | GpuCourier:
        if self.courier is None:
            raise OverspillError(
                "This chunk is over: its sweep has gone on, and another may be in its place. Use "
                "a chunk only until the next one is asked for, and copy what you need to keep."
            )
        return self.courier


def sweep(route: Route, layout: Layout) -> Generator[Passing, None, None]:
    pager = route.memory.pager
    state = _Sweep(route, route.memory.window(layout, writes=route.writes))
    try:
        for index in range(len(route.pieces)):
            with pager:
                if not index:
                    state.begin()
                piece = state.advance(index)
            yield piece
        for other in state.followers():
            other.pager.soon(other.end, waits=True)
    finally:
        pager.soon(state.end, waits=True)


class _Sweep:
    def __init__(self, route: Route, window: Window) -> None:
        self._route, self.window = route, window
        self.pager, self._region = route.memory.pager, window.region
        self._courier: CpuCourier | GpuCourier | None = None
        self._claim: Claim | None = None
        self._hold: Claim | None = None
        self._passing: Passing | None = None
        self._digest: tuple[int, int, bytes] | None = None
        self._interrupted: object = None
        """What keeps pointers to the present piece valid, after another access has ended this."""

    def begin(self) -> None:
        pager, region, window = self.pager, self._region, self.window
        self._claim = declare(pager, window, Hold.NONE)
        if region.was_swept:  # for a single pass, a move would cost more than it saves
            self._fill_free_room()
        region.was_swept = True
        pager.residency.reveal(region)
        route, card = self._route, pager.device
        if isinstance(card, Card):
            others = [each for each in region.sweeps if each.window.layout.overlaps(window.layout)]
            for other in others:  # either sweep could write to a piece, so neither may have a copy
                other.note_export(window.pages)
            in_place = {page for other in others for page in other.window.pages}
            self._courier = GpuCourier(route, card, in_place)
        else:
            self._courier = CpuCourier(route)
        region.sweeps[self] = None
        if isinstance(card, Card) and not card.is_integrated:
            shared = region.open_to_writes()
            warn_of_views(window._replace(pages=[page for page in window.pages if page in shared]))

    def advance(self, index: int) -> Passing:
        if self._courier is None:
            raise OverspillError(
                f"The sweep of {self._region.label} was ended by another access to the same "
                "elements, and what it had written is kept. While it runs, use only its chunks."
            )
        self._take_back(self._courier)
        region, (offset, size) = self._region, self._route.pieces[index]
        self._courier.serve(index)
        if is_home := (address := self._courier.address) == region.buffer.address + offset:
            self._hold = region.claim(region.pages_in(offset, size), Hold.USE)
        if tracing.is_on():
            how = Use.WRITTEN * self._route.writes | Use.STAGED * (not is_home or self._is_on_cpu)
            tracing.use(region.buffer.address + offset, size, Use(how))
        if self.pager.audit.is_on and not self._route.writes:
            self._digest = (address, size, self.pager.audit.digest(address, size))
        self._passing = Passing(self.pager, self._courier)
        if index == len(self._route.pieces) - 1:
            _on_last_piece[self] = (threading.get_ident(), index + 1)
        return self._passing

    def followers(self) -> list[_Sweep]:
        """Those that kept step with it to the end. Once it is exhausted, `zip` never asks them
        again. An outer loop's sweep is not among them, since it reached its last piece earlier."""
        waiting = _on_last_piece.copy()
        order = list(waiting)
        later = order[order.index(self) + 1 :] if self in waiting else []
        return [other for other in later if waiting[other] == waiting[self]]

    def write_back(self) -> None:
        if isinstance(self._courier, GpuCourier):
            self._courier.write_back()

    def note_export(self, pages: Sequence[int]) -> None:
        if isinstance(self._courier, GpuCourier):
            self._courier.note_export(pages)

    def interrupt(self) -> None:
        if isinstance(courier := self._courier, GpuCourier):
            self._interrupted = courier.export()
            courier.leave_slots()
        self.end()

    def end(self) -> None:
        courier, self._courier = self._courier, None
        self._region.sweeps.pop(self, None)
        _on_last_piece.pop(self, None)
        try:
            if courier is not None:
                try:
                    self._take_back(courier)
                finally:
                    courier.close()
                    finish_for_views(self.pager, [self.window])
        finally:
            claim, self._claim = self._claim, None
            if claim is not None:
                self._region.claims.discard(claim)
        if claim is not None:
            self.pager.audit.check(self._region.pages[page] for page in claim.pages)

    @property
    def _is_on_cpu(self) -> bool:
        return isinstance(self._courier, CpuCourier)

    def _take_back(self, courier: CpuCourier | GpuCourier) -> None:
        passing, digest, self._passing, self._digest = self._passing, self._digest, None, None
        if passing is None:
            return
        passing.expire()
        self._hold = None
        was_written = digest and self.pager.audit.digest(*digest[:2]) != digest[2]
        courier.take_back()
        if was_written:
            self.pager.audit.excuse(self._region, self.window.pages)
            raise OverspillError(
                f"An undeclared write changed a chunk of {self._region.label}. "
                "Drop writes=False from chunks()."
            )

    def _fill_free_room(self) -> None:
        region, residency = self._region, self.pager.residency
        pages = [page for page in self.window.pages if not region.stays_on_host(page)]
        if not (away := [region.pages[page] for page in pages if not region.is_resident(page)]):
            return
        room = residency.room()
        fits = sum(page.size for page in away) <= room
        residency.bring(away if fits else spread(away, room // region.page_size))
