"""The kubelet counts devices, so each GiB that a GPU can guarantee is offered as one: a unit."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from overspill._base.sizes import GIB
from overspill.policy.quotas.division import QuotaPool

DOMAIN = "overspill.dev"
RESOURCE = f"{DOMAIN}/gpu-memory"
UNIT = GIB

_CARD_PER_CONTEXT = 8 * GIB


def units_of(gpu: str, pool: QuotaPool) -> list[str]:
    """Return a GPU's units. They leave room for pods' contexts, and ignore what is in use."""
    size = min(pool.size, pool.usable - (1 + pool.card // _CARD_PER_CONTEXT) * pool.context)
    return [f"{gpu}_{number:04}" for number in range(size // UNIT)]


def gpu_of(unit: str) -> str:
    return unit.rpartition("_")[0]


def by_gpu(units: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for unit in sorted(units):
        groups.setdefault(gpu_of(unit), []).append(unit)
    return groups


def prefer(available: Iterable[str], required: Collection[str], size: int) -> list[str]:
    """Return units of the fullest GPU that has enough, to keep the others for large requests."""
    groups = by_gpu({*available, *required}).values()
    fitting = [group for group in groups if len(group) >= size and set(required) <= set(group)]
    best = min(fitting, key=len, default=[])
    return sorted(best, key=lambda unit: unit not in required)[:size]


def emptiest(free: Mapping[str, Sequence[str]], arriving: Iterable[str]) -> str:
    """Return the emptiest GPU. An `arriving` pod's units count as free, to keep it on one GPU."""
    taken = by_gpu(arriving)
    return max(free, key=lambda gpu: len(free[gpu]) + len(taken.get(gpu, ())))
