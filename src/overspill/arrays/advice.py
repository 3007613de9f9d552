"""This module takes advice on pages. Advice changes where they go, and never what they hold."""

from collections.abc import Iterable, Sequence

from overspill._base.errors import ArgumentError, UnsupportedError
from overspill.arrays.devices import ArrayDevice, ordinal_of
from overspill.arrays.pager import ArrayPager
from overspill.arrays.region import AccessWindow
from overspill.memory.gpu import Gpu
from overspill.memory.native import FAST

DEVICE, HOST = "device", "host"


def is_device(where: object, device: ArrayDevice) -> bool:
    """Return whether the user named the array's device, and not the host."""
    if isinstance(place := _place_of(where, device), int):
        raise ArgumentError(
            f"The array's pages live on {device.name} or on the host, never on cuda:{place}. Use "
            '"device" or "host", or overspill.copy() to reach another GPU.'
        )
    return place == DEVICE


def advise(
    pager: ArrayPager, window: AccessWindow, read_mostly: object, preferred: object, users: object
) -> None:
    """Check all of the advice, and then take it. `users` is `accessed_by`."""
    region, pages, device = window.region, window.pages, pager.device
    if read_mostly is not None and not isinstance(read_mostly, bool):
        raise ArgumentError(f"read_mostly= takes True or False, not {read_mostly!r:.80}.")
    on_device = None if preferred is None or preferred == "any" else is_device(preferred, device)
    listed = users if isinstance(users, Iterable) and not isinstance(users, str) else [users]
    places = set() if users is None else {_place_of(user, device) for user in listed}
    peers = [_peer(device, place) for place in places if isinstance(place, int)]
    with pager:
        for peer in peers:
            pager.space.enable_peer_access(peer.ordinal)
            device.peers[peer.ordinal] = peer
        if HOST in places and device.gpu:
            _pin_ahead(pager, window)
        if users is not None:
            _mark(region.zero_copy, pages, DEVICE in places)
        if read_mostly is False:
            pager.wait_for_other_threads(region, pages)
            pager.audit.check(region.pages_at(pages))
            pager.residency.drop_copies(region, pages)
        if read_mostly is not None:
            _mark(region.read_mostly, pages, read_mostly)
        if preferred is not None:
            _mark(region.prefers_device, pages, on_device is True)
            _mark(region.prefers_host, pages, on_device is False)


def _place_of(where: object, device: ArrayDevice) -> str | int:
    """Return `DEVICE`, `HOST`, or the ordinal of another GPU."""
    if (word := str(where).strip().lower()) in (DEVICE, HOST):
        return word
    if device.gpu and word in ("cuda", "gpu"):
        return DEVICE
    try:
        ordinal = ordinal_of(word if where is None else where)
    except (ArgumentError, UnsupportedError):
        raise ArgumentError(f'{where!r:.80} is no place here. Use "device" or "host".') from None
    return DEVICE if ordinal == device.ordinal else HOST if ordinal is None else ordinal


def _peer(device: ArrayDevice, ordinal: int) -> Gpu:
    if gpu := device.gpu:
        peer = device.peers.get(ordinal) or Gpu(gpu.driver, ordinal)
        if gpu.driver.ask("cuDeviceCanAccessPeer", peer.handle, gpu.handle):
            return peer
        peer.close()
    raise UnsupportedError(
        f"cuda:{ordinal} has no access to the memory of {device.name}. Give it an array of its "
        "own, and use overspill.copy()."
    )


def _pin_ahead(pager: ArrayPager, window: AccessWindow) -> None:
    """Create host pages for the resident ones, which is most of what the first `numpy()` costs."""
    region = window.region
    alone = [page for page in window.pages if region.buffer.tiers[page] == FAST]
    pooled = pager.space.counters().pool_bytes // region.page_size
    most = max(0, pager.residency.host_room() // region.page_size)
    for page in region.pages_at(alone[pooled:most]):
        pager.space.create_ahead(page.size, 0, page.size)


def _mark(marked: set[int], pages: Sequence[int], is_marked: bool) -> None:
    (marked.update if is_marked else marked.difference_update)(pages)
