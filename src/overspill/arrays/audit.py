"""The debug mode, which finds writes that nobody declared by comparing digests of pages."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable

from overspill._base.errors import OverspillError
from overspill._base.sizes import MIB
from overspill.arrays.devices import Device
from overspill.arrays.region import Page, Region
from overspill.memory.space import OwnedSpace

_PIECE = 16 * MIB


class Audit:
    """While it is off, it leaves what it is given unread."""

    def __init__(self, space: OwnedSpace, device: Device, *, is_on: bool) -> None:
        self.is_on = is_on
        self._space, self._device = space, device
        self._digests: dict[Region, dict[int, bytes]] = {}

    def follow(self, region: Region) -> None:
        if self.is_on:
            self._digests[region] = {}
            self.check(region.pages)

    def forget(self, region: Region) -> None:
        self._digests.pop(region, None)

    def excuse(self, region: Region, pages: Iterable[int]) -> None:
        """A write was declared. The next check after it has ended takes the pages as they are."""
        for page in pages if self.is_on else ():
            self._digests[region].pop(page, None)

    def check_all(self) -> None:
        self.check(region.pages[page] for region, known in self._digests.items() for page in known)

    def check(self, pages: Iterable[Page]) -> None:
        if not self.is_on or self._device.is_capturing():
            return
        written, changed = functools.cache(Region.written), []
        for page in list(pages):
            region, number = page.region, page.number
            if region not in self._digests or number in written(region):
                continue
            now = self.digest(region.buffer.address + number * region.page_size, page.size)
            if self._digests[region].get(number, now) != now:
                changed.append(page)
            self._digests[region][number] = now
        if changed:
            region, number = changed[0].region, changed[0].number
            start = number * region.page_size
            raise OverspillError(
                f"An undeclared write changed {region.label}, between bytes {start:,} and "
                f"{start + changed[0].size:,}. Make it inside space.use(writes=...), or through "
                "numpy() or chunks()."
            )

    def digest(self, address: int, size: int) -> bytes:
        self._space.drain()
        digest = hashlib.sha256()
        for offset in range(0, size, _PIECE):
            digest.update(self._device.read(address + offset, min(_PIECE, size - offset)))
        return digest.digest()
