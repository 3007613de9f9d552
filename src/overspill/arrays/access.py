"""Declared accesses. With no page faults, they are all that the pager sees of a program."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Iterator, Sequence

from overspill._base.sizes import format_size
from overspill.arrays.devices import Card
from overspill.arrays.pager import Pager
from overspill.arrays.region import Claim, Hold, Page, Region, Trail, Window
from overspill.memory import tracing
from overspill.memory.native import BOTH, SLOW
from overspill.memory.tracing import Use
from overspill.policy.paging.prefetch import lookahead_bytes


class use:  # noqa: N801 - it is called as a function is
    """For work on the device. Without `brings`, pages are used where they are.

    It may come before every launch, so what is resident must cost little.
    """

    def __init__(self, pager: Pager, windows: Sequence[Window], *, brings: bool = True) -> None:
        self._pager, self._windows, self._brings = pager, windows, brings
        self._blocks: list[tuple[list[Claim], contextlib.ExitStack | None]] = []

    def __enter__(self) -> None:
        pager, windows = self._pager, self._windows
        claims: list[Claim] = []
        ranges = contextlib.ExitStack() if tracing.is_on() else None
        self._blocks.append((claims, ranges))
        try:
            with pager:
                for window in windows:
                    claims.append(declare(pager, window, Hold.USE))
                if self._brings:
                    _page_in(pager, windows)
            if ranges is not None:
                for window in windows:
                    ranges.enter_context(_traced(window, Use.READ))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        pager, windows = self._pager, self._windows
        claims, ranges = self._blocks.pop()
        try:
            for window, claim in zip(windows, claims, strict=False):
                window.region.claims.discard(claim)
            with pager:
                finish_for_views(pager, windows)
                if pager.audit.is_on:
                    pager.audit.check(page for window in windows for page in _pages(window))
        finally:
            if ranges is not None:
                ranges.close()


def view(pager: Pager, window: Window) -> tuple[int, Claim]:
    """For the CPU. Return where the region starts for it, and the claim that keeps that so."""
    region, pages = window.region, window.pages
    has_card = isinstance(pager.device, Card)
    with _traced(window, Use.BY_CPU if has_card else Use.READ), pager:
        if has_card:
            start, claim = _view_on_host(pager, window)
        else:
            start, claim = region.buffer.address, declare(pager, window, Hold.NONE)
    if pager.audit.is_on and window.writes:
        check = lambda: pager.audit.check(region.pages[page] for page in pages)  # noqa: E731
        weakref.finalize(claim, pager.soon, check).atexit = False
    return start, claim


def prefetch(pager: Pager, window: Window, *, to_device: bool) -> None:
    region = window.region
    with pager:
        if not to_device:
            _wait_to_send(pager, window)
            pager.residency.send(region, window.pages)
            return
        claim = region.claim(window.pages, Hold.USE)
        pager.residency.bring(_pages(window), is_prefetch=True)
        region.claims.discard(claim)
        left = sum(page.size for page in _pages(window) if not page.is_resident)
        if left and not warn_of_views(window) and not pager.device.is_integrated:
            region.warn_once(
                "prefetch",
                f"{format_size(left)} of {region.label} could not be prefetched within the budget "
                f"of {format_size(pager.space.budget.limit)}, and is read zero-copy. Prefetch "
                "a smaller slice, or sweep it with chunks().",
            )


def declare(pager: Pager, window: Window, hold: Hold) -> Claim:
    """Make ready for an access, which lasts as long as the claim. It needs the lock."""
    region, layout, pages, writes, _ = window
    if writes and region.read_mostly and (viewed := region.held(Hold.MIRROR).intersection(pages)):
        pager.wait_for_others(region, lambda: filter(region.is_resident, viewed))
    for sweep in list(region.sweeps):
        if layout.overlaps(sweep.window.layout):
            sweep.interrupt() if writes or sweep.window.writes else sweep.write_back()
    if region.leftovers and hold is not Hold.NONE:  # a sweep does this as it gets to each piece
        region.clear_leftovers(pages)
    if pager.audit.is_on:
        pager.audit.check(_pages(window))
        pager.audit.excuse(region, pages if writes else ())
    if writes and region.read_mostly:
        pager.residency.drop_copies(region, pages)
    return region.claim(pages, hold, writes=writes)


def finish_for_views(pager: Pager, windows: Sequence[Window]) -> None:
    """At the end of an access, wait for its work if the CPU is looking. It needs the lock."""
    if any(map(_is_viewed, windows)) and not pager.device.is_capturing():
        pager.space.drain()


def _page_in(pager: Pager, windows: Sequence[Window]) -> None:
    """Small arrays come first: they tend to be read most per byte."""
    began, used, wanted, trailed = time.monotonic(), [], [], []
    named: dict[Region, int] = {}
    for window in windows:
        region = window.region
        named[region] = place = named.get(region, -1) + 1
        if not place:
            region.guard.gpu_uses(began)
        trailed.append((window, region.trails[place]))
    for window, trail in sorted(trailed, key=lambda each: each[0].region.buffer.size):
        used.append((window.region, _follow(window, trail)))
        if window.region.buffer.slow_bytes:
            wanted += _worth_bringing(window, window.pages)
    if wanted:
        _bring(pager, wanted, list(_forecast(trailed, lookahead_bytes(pager.space.budget.limit))))
        for window in windows:
            warn_of_views(window)
    for region, pages in used:
        pager.residency.note_use(region, pages)


def _bring(pager: Pager, wanted: list[Page], ahead: list[Page]) -> None:
    before = pager.residency.moving_seconds
    came = pager.residency.bring([*wanted, *ahead])
    seconds = pager.residency.moving_seconds - before
    for region in {page.region for page in came}:
        numbers = [page.number for page in came if page.region is region]
        region.guard.came(numbers, seconds * len(numbers) / len(came))
    for page in set(came).intersection(ahead).difference(wanted):
        page.region.ahead.add(page.number)


def _follow(window: Window, trail: Trail) -> Sequence[int]:
    """Return the pages that are used anew. A window that slides on within a page is one use."""
    before, trail.pages = trail.pages, (pages := window.pages)
    trail.stride.see(window.layout.offset)
    if window.region.ahead:
        window.region.ahead.difference_update(pages)
    return [page for page in pages if page not in before] if trail.stride.step else pages


def _worth_bringing(window: Window, pages: Sequence[int]) -> list[Page]:
    region, tiers = window.region, window.region.buffer.tiers
    return [
        region.pages[page]
        for page in pages
        if tiers[page] == SLOW and (page in region.prefers_device or not region.stays_on_host(page))
    ]


def _forecast(trailed: Sequence[tuple[Window, Trail]], most_bytes: int) -> Iterator[Page]:
    for window, trail in trailed:
        region, layout = window.region, window.layout
        room, seen = most_bytes // len(trailed), set(window.pages)
        for shift in trail.stride.shifts(region.page_size):
            pages = layout._replace(offset=layout.offset + shift).pages(region.page_size)
            inside = [page for page in pages if 0 <= page < len(region.pages)]
            coming = _worth_bringing(window, [page for page in inside if page not in seen])
            seen.update(inside)
            if (room := room - sum(page.size for page in coming)) < 0:
                break
            yield from coming


def _view_on_host(pager: Pager, window: Window) -> tuple[int, Claim]:
    region, _, pages, writes, _ = window
    in_mirror = not writes and not region.read_mostly.isdisjoint(pages)
    _wait_to_send(pager, window)
    pager.space.drain()
    began = time.monotonic()
    # A write would drop the host's copies, which are just the ones to keep.
    copies = [page for page in pages if writes and region.buffer.tiers[page] == BOTH]
    left = pager.residency.send(region, copies)
    claim = declare(pager, window, Hold.MIRROR if in_mirror else Hold.VIEW)
    try:
        left += pager.residency.send(region, pages, stays=in_mirror)
        start = region.buffer.expose(pages, in_mirror=in_mirror)
    except BaseException:
        region.claims.discard(claim)
        raise
    if not pager.device.is_integrated:
        bounced = [page for page in left if page not in region.prefers_device]
        region.guard.cpu_uses(began, bounced, time.monotonic() - began)
    if region.guard.staying:
        region.warn_once(
            "bouncing",
            f"The CPU and the GPU take turns on {region.label}, so those pages now stay on the "
            'host, where both reach them. Say advise(preferred="host") if that is right, or '
            'advise(preferred="device") to have them moved each time.',
        )
    return start, claim


def _wait_to_send(pager: Pager, window: Window) -> None:
    pager.wait_for_others(window.region, lambda: filter(window.region.is_resident, window.pages))


def warn_of_views(window: Window) -> bool:
    region = window.region
    viewed = region.held(Hold.VIEW).intersection(window.pages)
    if is_held := not all(map(region.stays_on_host, viewed)):
        region.warn_once(
            "view",
            f"A NumPy view holds pages of {region.label} on the host, so the GPU reads them over "
            'the link. Delete the view first, or say advise(preferred="host").',
        )
    return is_held


def _is_viewed(window: Window) -> bool:
    """Whether the CPU could see, or spoil, work that is still in flight."""
    return bool(window.region.claims) and any(
        claim.hold in (Hold.VIEW, Hold.MIRROR)
        and (claim.writes or window.writes)
        and not set(claim.pages).isdisjoint(window.pages)
        for claim in list(window.region.claims)
    )


def _pages(window: Window) -> Iterator[Page]:
    return (window.region.pages[page] for page in window.pages)


def _traced(window: Window, how: Use) -> contextlib.AbstractContextManager[None]:
    if not tracing.is_on():
        return contextlib.nullcontext()
    region, layout = window.region, window.layout
    address, how = region.buffer.address, how | Use.WRITTEN * window.writes
    if isinstance(window.pages, range) or not window.pages:
        return tracing.using(address + layout.offset, layout.span, Use(how), region.label)
    first, *rest = ((address + p.number * region.page_size, p.size) for p in _pages(window))
    for start, size in rest:
        tracing.use(start, size, Use(how))
    return tracing.using(*first, Use(how), region.label)
