"""Going from one placement to another without passing either limit on the way."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping

from overspill._base.sizes import GRANULE, MIB
from overspill.memory.native import BOTH, FAST, ThreadBusyError
from overspill.memory.space import UNLIMITED, Buffer, Change, Resident, Space

_LARGEST_BATCH = 512 * MIB  # other threads stand still for one batch at a time


def rearrange(
    space: Space, resident: Mapping[Buffer, Resident], ring_bytes: int, may_move: Callable[[], bool]
) -> bool:
    """`move_pages`, and give the ring its size. It must hold no slots."""
    space.resize_ring(0)
    try:
        return move_pages(space, resident, may_move)
    finally:
        room = max(0, space.budget - space.counters().fast_bytes)
        space.resize_ring(min(ring_bytes, room - room % GRANULE))


def move_pages(
    space: Space, resident: Mapping[Buffer, Resident], may_move: Callable[[], bool]
) -> bool:
    """Make that much of each buffer resident. Return False if another thread put that off.

    This also stops early if both tiers are too full to exchange a page. Any state on the way is a
    valid placement, in which a resident start is still a start.
    """
    changes = [change for buffer, fast in resident.items() for change in buffer.changes_to(fast)]
    up = [change for change in changes if change.tier == FAST]
    down = [change for change in reversed(changes) if change.tier != FAST]
    try:
        exchange(space, up, down, may_move)
    except ThreadBusyError:
        return False
    finally:
        space.clear_pool()
    return may_move()


def exchange(
    space: Space,
    up: Iterable[Change],
    down: Iterable[Change],
    may_move: Callable[[], bool] = lambda: True,
    spare_on_card: Callable[[], int] = lambda: UNLIMITED,
    most_up: int = _LARGEST_BATCH,
    waits: bool = True,
    is_required: bool = False,
) -> None:
    """Those that go `up` need room in the budget, and those that go `down` on the host."""
    up, down = deque(up), deque(down)
    while up or down:
        # Promoting first fills the pool with the host pages that demoting needs.
        counters = space.counters()
        room_up = min(space.budget - counters.fast_bytes, spare_on_card(), most_up)
        room_down = space.host_limit - counters.slow_bytes + counters.pool_bytes
        batch = _take(up, room_up) or _take(down, min(room_down, _LARGEST_BATCH))
        space.drain()  # the long wait, while other threads can still run
        if not batch or not may_move():
            break
        space.move(batch, waits=waits, is_required=is_required)


def _take(changes: deque[Change], room: int) -> list[Change]:
    batch = []
    while changes and (needed := _needs(changes[0])) <= max(room, 0):
        room -= needed
        batch.append(changes.popleft())
    return batch


def _needs(change: Change) -> int:
    return 0 if change.buffer.tiers[change.page] == BOTH else change.size
