"""This module chooses the weights that get no backing buffer, if a model outgrows both limits.

Dense matrices are packed first. What still does not fit stays on disk: whatever a forward pass
reads least of, and then dense matrices from all along the pass, so that the disk is never idle.
"""

from collections.abc import Sequence
from typing import NamedTuple

from overspill._base.sizes import GRANULE, MIB, round_up
from overspill.policy.weights import layout

LEAST_BUFFER = GRANULE
SMALLEST_ON_DISK = MIB
"""A smaller weight always has a backing buffer."""
TABLE_HEAT, EXPERT_HEAT = 2.0**-10, 2.0**-3
_MOST_BUFFER = 256 * MIB
_SCRATCH_SIZES_TRIED = 4


class DiskCandidate(NamedTuple):
    size: int
    packed_size: int
    """This equals `size` if the weight is not to be packed."""
    heat: float = 1.0
    """A token reads this share of it."""
    scratch: int = 0
    """Reading it from the disk tier needs this much scratch."""
    needs_buffer: bool = False
    is_kept: bool = False


class DiskTierPlan(NamedTuple):
    """This names weights by index. Scratch takes budget, and the read-ahead buffer host RAM."""

    packed: frozenset[int]
    on_disk: frozenset[int]
    scratch_bytes: int
    buffer_bytes: int


def choose(items: Sequence[DiskCandidate], budget: int, host_limit: int) -> DiskTierPlan | None:
    """Return the plan that makes a token read least from disk, or None if nothing fits."""

    def cost(plan: DiskTierPlan) -> tuple[float, int]:
        return sum(items[i].size * items[i].heat for i in plan.on_disk), plan.scratch_bytes

    if host_limit < LEAST_BUFFER:
        return None
    kept = _in_blocks([item.size for item in items if item.is_kept])
    needs = {round_up(item.scratch, GRANULE) for item in items if not item.needs_buffer}
    sizes = sorted({max(GRANULE, n) for n in needs if n + kept + GRANULE <= budget}, reverse=True)
    # One outsized matrix, such as an output layer, may take more scratch than it saves.
    found = (_with_scratch(items, s, budget, host_limit) for s in sizes[:_SCRATCH_SIZES_TRIED])
    return min(filter(None, found), key=cost, default=None)


def _with_scratch(
    items: Sequence[DiskCandidate], scratch: int, budget: int, host: int
) -> DiskTierPlan | None:
    buffer = max(LEAST_BUFFER, min(_MOST_BUFFER, host // 8) // GRANULE * GRANULE)
    ring = max(GRANULE, min(2 * scratch, (budget - scratch) // 4))
    room = (budget - scratch - ring + host - buffer) // GRANULE * GRANULE
    free = [i for i, item in enumerate(items) if not item.needs_buffer and item.scratch <= scratch]
    excess = _in_blocks([item.size for item in items]) - room
    while True:
        packed, on_disk = _save(items, free, excess)
        held = (i for i in range(len(items)) if i not in on_disk)
        sizes = [items[i].packed_size if i in packed else items[i].size for i in held]
        if (over := _in_blocks(sizes) - room) <= 0:
            return DiskTierPlan(frozenset(packed), frozenset(on_disk), scratch, buffer)
        if len(on_disk) == len(free):
            return None
        excess += over  # blocks are rounded up to whole pages


def _save(
    items: Sequence[DiskCandidate], free: list[int], excess: int
) -> tuple[set[int], set[int]]:
    """Return the weights to pack, and those to leave on disk, to save `excess` bytes."""
    packed, on_disk = set(), set[int]()
    for index in sorted(free, key=lambda index: -items[index].size):
        if excess > 0 and (saved := items[index].size - items[index].packed_size) > 0:
            packed.add(index)
            excess -= saved
    for heat in sorted({items[index].heat for index in free}):
        group = [index for index in free if items[index].heat == heat]
        # One that does not shrink frees more memory for each byte that is read.
        for part in ([i for i in group if i not in packed], [i for i in group if i in packed]):
            chosen = _spread({index: items[index].packed_size for index in part}, excess)
            excess -= sum(items[index].packed_size for index in chosen)
            on_disk.update(chosen)
    return packed - on_disk, on_disk


def _spread(sizes: dict[int, int], excess: int) -> list[int]:
    """Choose at least `excess` bytes of the weights, or all of them, evenly spaced."""
    total, passed, taken, chosen = sum(sizes.values()), 0, 0, []
    for index, size in sizes.items():
        passed += size
        if taken * total < excess * passed:
            taken += size
            chosen.append(index)
    return chosen


def _in_blocks(sizes: Sequence[int]) -> int:
    return sum(block.size for block in layout.lay_out(sizes, [False] * len(sizes)))
