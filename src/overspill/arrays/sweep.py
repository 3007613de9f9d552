"""One pass over an array, piece by piece."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any

from overspill._errors import OverspillError
from overspill.arrays.access import declare
from overspill.arrays.couriers import CpuCourier, GpuCourier, Piece, Route
from overspill.arrays.devices import Card
from overspill.arrays.layout import Layout
from overspill.arrays.pager import Memory, Paged
from overspill.arrays.region import Claim, Hold, Window
from overspill.memory import tracing
from overspill.memory.tracing import Use
from overspill.policy.prefetch import spread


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

    def __init__(self, address: int, owner: Memory, courier: CpuCourier | GpuCourier) -> None:
        super().__init__(owner.device, address, owner)
        self.courier: CpuCourier | GpuCourier | None = courier

    @property
    def address(self) -> int:
        self._present()
        return self._address

    def admit(self, stream: int) -> None:
        self._present().admit(stream)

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
            with pager.entered():
                if not index:
                    state.begin()
                piece = state.advance(index)
            yield piece
    finally:
        pager.soon(state.end, waits=True)


class _Sweep:
    def __init__(self, route: Route, window: Window) -> None:
        self._route, self._window = route, window
        self._memory: Paged = route.memory
        self._pager, self._region = route.memory.pager, window.region
        self._courier: CpuCourier | GpuCourier | None = None
        self._claim: Claim | None = None
        self._hold: Claim | None = None
        self._passing: Passing | None = None
        self._digest: tuple[int, int, bytes] | None = None

    def begin(self) -> None:
        pager, region, window = self._pager, self._region, self._window
        self._claim = declare(pager, window, Hold.NONE)
        if region.was_swept:  # for a single pass, a move would cost more than it saves
            self._fill_free_room()
        region.was_swept = True
        route, card = self._route, pager.device
        self._courier = GpuCourier(route, card) if isinstance(card, Card) else CpuCourier(route)
        region.sweeps[self.end] = (window.layout, window.writes)

    def advance(self, index: int) -> Passing:
        if self._courier is None:
            raise OverspillError(
                f"The sweep of {self._region.label} was ended by another access to the same "
                "elements, and what it had written is kept. While it runs, use only its chunks."
            )
        self._take_back(self._courier)
        region, (offset, size) = self._region, self._route.pieces[index]
        address, owner = self._courier.serve(index)
        if is_home := owner is self._memory:
            pages = range(offset // region.page_size, -(-(offset + size) // region.page_size))
            self._hold = region.claim(pages, Hold.USE)
        if tracing.is_on():
            how = Use.WRITTEN * self._route.writes | Use.STAGED * (not is_home or self._is_on_cpu)
            tracing.use(region.buffer.address + offset, size, Use(how))
        if self._pager.audit.is_on and not self._route.writes:
            self._digest = (address, size, self._pager.audit.digest(address, size))
        self._passing = Passing(address, owner, self._courier)
        return self._passing

    def end(self) -> None:
        courier, self._courier = self._courier, None
        self._region.sweeps.pop(self.end, None)
        try:
            if courier is not None:
                try:
                    self._take_back(courier)
                finally:
                    courier.close()
        finally:
            claim, self._claim = self._claim, None
            if claim is not None:
                self._region.claims.discard(claim)
        if claim is not None:
            self._pager.audit.check(self._region.pages[page] for page in claim.pages)

    @property
    def _is_on_cpu(self) -> bool:
        return isinstance(self._courier, CpuCourier)

    def _take_back(self, courier: CpuCourier | GpuCourier) -> None:
        passing, digest, self._passing, self._digest = self._passing, self._digest, None, None
        if passing is None:
            return
        passing.courier = self._hold = None
        was_written = digest and self._pager.audit.digest(*digest[:2]) != digest[2]
        courier.take_back()
        if was_written:
            self._pager.audit.excuse(self._region, self._window.pages)
            raise OverspillError(
                f"An undeclared write changed a chunk of {self._region.label}, and may be lost. "
                "Drop writes=False from chunks()."
            )

    def _fill_free_room(self) -> None:
        region, residency = self._region, self._pager.residency
        pages = [page for page in self._window.pages if not region.stays_on_host(page)]
        if not (away := [region.pages[page] for page in pages if not region.is_resident(page)]):
            return
        room = residency.room()
        fits = sum(page.size for page in away) <= room
        residency.bring(away if fits else spread(away, room // region.page_size))
