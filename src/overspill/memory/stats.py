"""This module defines what `overspill.stats` returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from overspill.memory.space import OwnedSpace


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """These say where the bytes are now, and what has moved since the model or space was made."""

    budget_bytes: int
    fast_bytes: int
    """All that counts against the budget: GPU memory, or RAM on the CPU back end."""
    peak_fast_bytes: int
    """The most that `fast_bytes` has been. For several models, the sum of their peaks."""
    slot_bytes: int
    """The part of `fast_bytes` that staging and unpacking use."""
    slow_bytes: int
    """Spilled pages: pinned RAM, or the spill file on the CPU back end."""
    promoted_bytes: int
    """Moved to the fast tier by a change of plan."""
    demoted_bytes: int
    """Moved to the slow tier by a change of plan."""
    staged_bytes: int
    """Fetched over the link into slots."""
    link_bytes_per_second: float | None
    """As measured before planning. None if nothing had to spill."""
    link_use: float | None
    """The share of that speed reached from each pass's start to its last fetch, from 0 to 1."""
    stall_seconds: float
    """How long computation has waited for slots. On a GPU, estimated from one wait in eight."""
    packed_bytes: int = 0
    """The raw size of the weights that are served from packed copies."""
    disk_bytes: int = 0
    """Weights that stay in their files, since the model outgrew the budget and the host limit."""
    disk_read_bytes: int = 0
    """Read from those files."""
    expert_hit_rate: float | None = None
    """The share of the chosen experts' bytes that was resident, in small batches up to the last
    replan. None without a mixture of experts."""
    cache_bytes: int = 0
    """The pages of KV caches, in both tiers, with those that wait for the next cache."""
    optimizer_bytes: int = 0
    """Optimizer state, in both tiers."""
    sent_bytes: int = 0
    """Activations, gradients, optimizer state and chunks that were copied out to their pages."""
    returned_bytes: int = 0
    """The first three, and caches, copied in ahead of their use."""
    exposed_bytes: int = 0
    """Weights and arrays that are not prefetched or packed, since the program has a pointer through
    which it could write to them unseen."""
    exposed_reason: str | None = None
    """A sentence that names the largest of those, and the remedy."""
    zero_copy_bytes: int = 0
    """Spilled weights that operators were seen to read in place, with each call counted once."""
    zero_copy_operators: dict[str, int] = field(default_factory=dict, hash=False)
    """Those bytes by operator or kernel, with the most first."""

    @classmethod
    def of(cls, spaces: Collection[OwnedSpace]) -> Stats:
        """Sum the counters of the core and of the budgets."""
        core = [(space.counters(), space.budget, space.link_bytes_per_second) for space in spaces]

        def total(name: str) -> int:
            return sum(getattr(c if hasattr(c, name) else b.counters, name) for c, b, _ in core)

        possible = sum(c.staging_ns / 1e9 * link for c, _, link in core if link)
        exposed = [item for space in spaces for item in space.budget.exposed().items()]
        reads = total("expert_reads")
        zero_copy = sum((budget.counters.zero_copy.copy() for _, budget, _ in core), Counter[str]())
        values: dict[str, Any] = {
            "budget_bytes": sum(budget.limit for _, budget, _ in core),
            "fast_bytes": total("fast_bytes") + sum(budget.unpaged.total for _, budget, _ in core),
            "peak_fast_bytes": sum(max(c.peak_fast_bytes, budget.peak) for c, budget, _ in core),
            "slot_bytes": total("ring_bytes") + total("scratch_bytes"),
            "staged_bytes": total("staged_bytes") + total("chunk_bytes") + total("replayed_bytes"),
            "link_bytes_per_second": max((link for *_, link in core if link), default=None),
            "link_use": min(1.0, total("staged_bytes") / possible) if possible else None,
            "stall_seconds": total("stall_ns") / 1e9,
            "expert_hit_rate": total("expert_hits") / reads if reads else None,
            "exposed_bytes": sum(size for _, size in exposed),
            "exposed_reason": _explain(exposed) if exposed else None,
            "zero_copy_bytes": zero_copy.total(),
            "zero_copy_operators": dict(zero_copy.most_common()),
        }
        values |= {each.name: total(each.name) for each in fields(cls) if each.name not in values}
        return cls(**values)


def _explain(exposed: Sequence[tuple[str, int]]) -> str:
    largest, _ = max(exposed, key=lambda item: item[1])
    others = f" and {len(exposed) - 1} more" if exposed[1:] else ""
    return (
        f"Nothing is staged ahead for {largest}{others}, whose address was taken: by data_ptr() or "
        ".address, a view in another library, a custom kernel, or a graph that writes. Once "
        "nothing uses those addresses, call overspill.offload again to give weights new ones."
    )
