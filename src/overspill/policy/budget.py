"""Dividing one budget among weights, what training adds to them, and caches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from overspill._base.sizes import GRANULE


@dataclass(frozen=True, slots=True)
class Demand:
    """The bytes that each would take if all fitted."""

    weights: int
    least_weights: int
    """Those that must stay resident."""
    trained: int = 0
    """The weights that an optimizer writes."""
    gradients: int = 0
    passing: int = 0
    """Saved activations and gradients at their peak. As the first go, the others come."""
    state: int = 0


class Shares(NamedTuple):
    weights: int
    state: int
    passing: int
    spare: int


def flow_bytes(budget: int) -> int:
    """The room that lets copies run beside arithmetic."""
    return budget // 8


def divide(budget: int, demand: Demand) -> Shares:
    """Memory goes first to what would cross the link most often in a step.

    That is a gradient, five times with clipping; then a trained weight, four times. The rest cross
    twice, but optimizer state does so with no arithmetic to hide behind.
    """
    flow = flow_bytes(budget)
    claims = (
        ("weights", demand.least_weights),
        ("passing", min(demand.passing, flow)),
        ("weights", min(demand.weights, 2 * flow)),  # for their ring
        ("passing", min(demand.passing, demand.gradients + flow)),
        ("weights", min(demand.weights, demand.trained)),
        ("state", demand.state),
        ("weights", demand.weights),
        ("passing", demand.passing),
    )
    pages = dict.fromkeys(Shares._fields, 0)
    left = budget // GRANULE
    for name, nbytes in claims:
        more = min(left, max(0, -(-nbytes // GRANULE) - pages[name]))
        pages[name] += more
        left -= more
    pages["spare"] = left
    return Shares(*(count * GRANULE for count in pages.values()))


def even_shares(room: int, sizes: Sequence[int]) -> list[int]:
    """In whole pages. What a small one cannot use goes to the others."""
    shares, left = [0] * len(sizes), max(0, room) // GRANULE
    for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        pages = min(sizes[index] // GRANULE, left // (len(sizes) - done))
        shares[index] = pages * GRANULE
        left -= pages
    return shares
