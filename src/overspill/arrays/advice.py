"""Advice on pages. It changes where they go from then on, and never what they hold."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from overspill._base.errors import ArgumentError, UnsupportedError
from overspill.arrays.devices import Card, Device, ordinal_of
from overspill.arrays.pager import Pager
from overspill.arrays.region import Window
from overspill.memory.native import FAST

DEVICE, HOST, ANY = "device", "host", "any"


def place_of(where: object, device: Device) -> str | int:
    """`DEVICE`, `HOST`, or the ordinal of another GPU."""
    word = str(where).strip().lower()
    if word in (DEVICE, HOST):
        return word
    if word in ("cuda", "gpu") and isinstance(device, Card):
        return DEVICE
    try:
        ordinal = ordinal_of(word if where is None else where)
    except (ArgumentError, UnsupportedError):
        raise ArgumentError(f'{where!r:.80} is no place here. Use "device" or "host".') from None
    if ordinal == (device.ordinal if isinstance(device, Card) else None):
        return DEVICE
    return HOST if ordinal is None else ordinal


def is_device(where: object, device: Device) -> bool:
    if isinstance(place := place_of(where, device), int):
        raise ArgumentError(
            f"The array's pages live on {device.name} or on the host, never on cuda:{place}. Use "
            '"device" or "host", or overspill.copy() to reach another GPU.'
        )
    return place == DEVICE


def advise(
    pager: Pager, window: Window, read_mostly: bool | None, preferred: object, accessed_by: object
) -> None:
    """All of the advice is checked before any is taken."""
    region, pages, device = window.region, window.pages, pager.device
    if read_mostly is not None and not isinstance(read_mostly, bool):
        raise ArgumentError(f"read_mostly= takes True or False, not {read_mostly!r:.80}.")
    stays = None if preferred is None or preferred == ANY else is_device(preferred, device)
    is_list = isinstance(accessed_by, Iterable) and not isinstance(accessed_by, str)
    users = [accessed_by] if accessed_by is not None and not is_list else accessed_by
    places = {place_of(user, device) for user in users} if isinstance(users, Iterable) else None
    peers = [_peer(device, place) for place in places or () if isinstance(place, int)]
    with pager:
        if places is not None:
            _admit(pager, window, peers, places)
        if read_mostly is False:
            pager.wait_for_others(region, lambda: filter(region.is_resident, pages))
            pager.audit.check(region.pages[page] for page in pages)
            pager.residency.drop_copies(region, pages)
        if read_mostly is not None:
            _mark(region.read_mostly, pages, read_mostly)
        if preferred is not None:
            _mark(region.prefers_device, pages, stays is True)
            _mark(region.prefers_host, pages, stays is False)


def _peer(device: Device, ordinal: int) -> Card:
    if isinstance(device, Card):
        peer = device.peers.get(ordinal) or Card(ordinal)
        if device.gpu.driver.ask("cuDeviceCanAccessPeer", peer.gpu.handle, device.gpu.handle):
            return peer
        peer.gpu.close()
    raise UnsupportedError(
        f"cuda:{ordinal} has no access to the memory of {device.name}. Give it an array of its "
        "own, and use overspill.copy()."
    )


def _admit(pager: Pager, window: Window, peers: list[Card], places: Collection[object]) -> None:
    region, space = window.region, pager.space
    if isinstance(pager.device, Card):
        for peer in peers:
            space.admit_peer(peer.ordinal)
            pager.device.peers[peer.ordinal] = peer
        if HOST in places:  # creating host pages is most of what the first numpy() costs
            alone = [page for page in window.pages if region.buffer.tiers[page] == FAST]
            pooled = space.counters().pool_bytes // region.page_size
            room = max(0, pager.residency.host_room() // region.page_size - pooled)
            for page in alone[pooled:][:room]:
                size = region.buffer.page_sizes[page]
                space.create_ahead(size, 0, size)
    _mark(region.read_in_place, window.pages, DEVICE in places)


def _mark(marked: set[int], pages: Sequence[int], is_marked: bool) -> None:
    (marked.update if is_marked else marked.difference_update)(pages)
