"""Turning a space's arguments into an open pager."""

from __future__ import annotations

import os

from overspill._base.errors import ArgumentError, BudgetError, warn
from overspill._base.ram import DEFAULT_PINNED_SHARE, read_ram
from overspill._base.sizes import GRANULE, Size, format_size, page_size, parse_size
from overspill.arrays.devices import Card, device_named, driver
from overspill.arrays.pager import Pager
from overspill.memory import spill
from overspill.memory.space import OwnedSpace
from overspill.quota.protocol import CPU
from overspill.quota.tenancy import Application

_DEFAULT_SHARE_OF_FREE = 0.75
_STRAY_PAGES = 2


def open_pager(
    budget: Size | None,
    device_name: object,
    host_limit: Size | None,
    spill_dir: str | os.PathLike[str] | None,
    application: Application,
    debug: bool,
) -> Pager:
    if not isinstance(debug, bool):
        raise ArgumentError(f"debug= takes True or False, not {debug!r:.80}.")
    ram = read_ram()
    pinned = int(ram.available * DEFAULT_PINNED_SHARE)
    if host_limit is not None:
        pinned = parse_size(host_limit, name="host limit", whole=ram.total)
    if budget is not None:
        parse_size(budget, name="budget")
    device = device_named(device_name)
    free, total = device.free_and_total()
    most = int(free * _DEFAULT_SHARE_OF_FREE)
    if budget is not None and (most := parse_size(budget, name="budget", whole=total)) < GRANULE:
        raise BudgetError(
            f"A budget of {format_size(most)} is less than one page. Raise it to at least 2MiB."
        )
    if device.is_integrated:
        most = 0
        warn(f"{device.name} shares the host's memory, so there is nothing to page, and no budget.")
    card = device if isinstance(device, Card) else None
    folder = None if card else spill.choose_folder(spill_dir)
    lease = application.lease_or_share(driver().uuids()[card.ordinal] if card else CPU)
    try:
        first = lease.begin(most, 0) if lease else most
        if folder is not None:
            space = OwnedSpace.on_cpu(folder, first)
            space.set_stray_limit(_STRAY_PAGES * page_size(most))
        elif card is not None:
            pinned = min(pinned, lease.host_limit) if lease else pinned
            space = OwnedSpace.on_gpu(card.ordinal, first, pinned, driver().path)
            space.keep_windows()
        return Pager(space, device, most, lease, folder, debug)
    finally:
        if lease:
            lease.close_unless_attached()
