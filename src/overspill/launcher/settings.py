"""This module turns the user's options into the variables that the interposer reads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from overspill._base import ram
from overspill._base.errors import BudgetError
from overspill._base.sizes import GIB, GRANULE, MIB, Size, format_size, is_percentage, parse_size

PREFIX = "_OVERSPILL_"
POD_ROOT = PREFIX + "POD_ROOT"
_MILLION = 10**6


def ram_reserve(total: int) -> int:
    """Return how much RAM is never pinned, so that this and other programs can still allocate."""
    return min(max(total // 16, 128 * MIB), 4 * GIB)


@dataclass(frozen=True, slots=True)
class LaunchSettings:
    budget: int | None = None
    budget_ppm: int | None = None  # This is a share of each card, in millionths.
    host_limit: int | None = None
    staging: bool = True
    pack: bool = True

    @classmethod
    def of(cls, budget: Size | None, host_limit: Size | None, staging: bool, pack: bool) -> Self:
        if host_limit is not None:
            host_limit = parse_size(host_limit, name="host limit", whole=ram.read_ram().total)
        if budget is None:
            return cls(None, None, host_limit, staging, pack)
        amount = parse_size(budget, name="budget", whole=_MILLION)
        if amount and is_percentage(budget):
            return cls(None, amount, host_limit, staging, pack)
        if 0 < amount < GRANULE:
            raise BudgetError(
                f"A budget of {format_size(amount)} holds no page. Give at least 2MiB, with its "
                "unit, or 0 to keep everything in host RAM."
            )
        return cls(amount, None, host_limit, staging, pack)

    def environment(self, root: Path = Path("/")) -> dict[str, str]:
        memory = ram.read_ram(root)
        default_limit = int(memory.available * ram.DEFAULT_PINNED_SHARE)
        values: dict[str, object] = {
            "BUDGET": self.budget,
            "BUDGET_PPM": self.budget_ppm,
            "HOST_LIMIT": default_limit if self.host_limit is None else self.host_limit,
            "RAM_RESERVE": ram_reserve(memory.total),
            "PACK": 1 if self.pack else None,
            "MEMINFO": root / ram.MEMINFO,
        }
        if group := min(ram.limiting_groups(root), key=lambda group: group.left, default=None):
            values["GROUP_LIMIT"] = group.limit
            values["GROUP_USAGE"], values["GROUP_STAT"] = group.usage_file, group.stat_file
        return {PREFIX + name: str(value) for name, value in values.items() if value is not None}
