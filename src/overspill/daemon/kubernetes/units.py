"""The kubelet counts devices, so each GiB that a GPU can guarantee is one. There is no I/O here."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from overspill._base.sizes import GIB
from overspill.policy.quotas.pool import Pool

DOMAIN = "overspill.dev"
RESOURCE = f"{DOMAIN}/gpu-memory"
UNIT = GIB

_CARD_PER_CONTEXT = 8 * GIB


def units_of(gpu: str, pool: Pool) -> list[str]:
    """They leave room for the pods' contexts, and do not depend on what is in use."""
    size = pool.size
    if card := pool.card:
        size = min(size, card.usable - (1 + card.total // _CARD_PER_CONTEXT) * card.context)
    return [f"{gpu}_{number:04}" for number in range(size // UNIT)]


def gpu_of(unit: str) -> str:
    return unit.rpartition("_")[0]


def by_gpu(units: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for unit in sorted(units):
        groups.setdefault(gpu_of(unit), []).append(unit)
    return groups


def prefer(available: Iterable[str], required: Collection[str], size: int) -> list[str]:
    """On the fullest GPU where it fits, which keeps the others for large requests; else nothing."""
    groups = by_gpu({*available, *required}).values()
    fitting = [group for group in groups if len(group) >= size and set(required) <= set(group)]
    best = min(fitting, key=len, default=[])
    return sorted(best, key=lambda unit: unit not in required)[:size]


def emptiest(free: Mapping[str, Sequence[str]], arriving: Iterable[str]) -> str:
    """Units of a pod that is `arriving` count as free, so that its containers get one GPU."""
    taken = by_gpu(arriving)
    return max(free, key=lambda gpu: len(free[gpu]) + len(taken.get(gpu, ())))
