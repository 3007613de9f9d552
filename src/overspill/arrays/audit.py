"""This is the debug mode, which finds undeclared writes by comparing the digests of pages."""

import functools
import hashlib
from collections.abc import Iterable

from overspill._base.errors import OverspillError
from overspill._base.sizes import MIB
from overspill.arrays.devices import ArrayDevice
from overspill.arrays.region import ArrayPage, ArrayRegion
from overspill.memory.space import OwnedSpace

_READ_BYTES = 16 * MIB


class WriteAudit:
    def __init__(self, space: OwnedSpace, device: ArrayDevice, *, is_on: bool) -> None:
        self._space, self._device, self.is_on = space, device, is_on
        self.digests: dict[ArrayRegion, dict[int, bytes]] = {}

    def watch(self, region: ArrayRegion) -> None:
        if self.is_on:
            self.digests[region] = {}
            self.check(region.pages)

    def expect_write(self, region: ArrayRegion, pages: Iterable[int]) -> None:
        """Forget those digests. The first check after the write takes the pages as they are."""
        for page in pages:
            self.digests[region].pop(page, None)

    def check(self, pages: Iterable[ArrayPage]) -> None:
        """Raise if one of the pages has changed, unless a declared write to it is open."""
        if not self.is_on or self._device.is_capturing():
            return
        written, changed = functools.cache(ArrayRegion.written), []
        for page in list(pages):
            region, number, size = page.region, page.number, page.size
            if region in self.digests and number not in written(region):
                now = self.digest(region.buffer.address + (at := number * region.page_size), size)
                if self.digests[region].get(number, now) != now:
                    changed.append(f"{region.label}, between bytes {at:,} and {at + size:,}")
                self.digests[region][number] = now
        if changed:
            raise OverspillError(
                f"An undeclared write changed {changed[0]}. Make it inside space.use(writes=...), "
                "or through numpy() or chunks()."
            )

    def digest(self, address: int, size: int) -> bytes:
        self._space.drain()
        digest = hashlib.sha256()
        for offset in range(0, size, _READ_BYTES):
            digest.update(self._device.read(address + offset, min(_READ_BYTES, size - offset)))
        return digest.digest()
