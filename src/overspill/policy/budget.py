"""These functions divide one budget among the weights, the state of training and the KV caches."""

from collections.abc import Sequence
from typing import NamedTuple

from overspill._base.sizes import GRANULE

_TOLERANCE = 1 / 16  # of the budget


class Demand(NamedTuple):
    """These are the bytes that each client would take if everything fitted."""

    weights: int = 0
    least_weights: int = 0
    """These weights must stay resident."""
    trained: int = 0
    """These weights are written by an optimizer."""
    gradients: int = 0
    passing: int = 0
    """This is the peak of saved activations plus gradients, which come as the activations go."""
    state: int = 0
    reserve: int = 0
    """This much must stay unused, since working memory needs it on the card."""


class Shares(NamedTuple):
    weights: int
    state: int
    passing: int
    spare: int


def in_flight_bytes(budget: int) -> int:
    """Return the room for tensors that are being copied, which lets copies overlap compute."""
    return budget // 8


def divide(budget: int, demand: Demand) -> Shares:
    """Give memory first to what would cross the link most often in a training step.

    A gradient crosses five times with clipping, and a trained weight four times. The rest cross
    twice, but optimizer state has no compute to overlap with.
    """
    budget = max(demand.least_weights, budget - demand.reserve)
    in_flight = in_flight_bytes(budget)
    claims = (
        ("weights", demand.least_weights),
        ("passing", min(demand.passing, in_flight)),
        ("weights", min(demand.weights, 2 * in_flight)),  # for their staging slots
        ("passing", min(demand.passing, demand.gradients + in_flight)),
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


def is_worth_moving(now: Shares, then: Shares, demand: Demand, budget: int) -> bool:
    """Return whether the shares change by much, or so that nothing spills any more."""
    change = abs(now.weights - then.weights) + abs(now.state - then.state)
    ends_spilling = now.weights < demand.weights <= then.weights and then.spare > 0
    return ends_spilling or change > budget * _TOLERANCE


def even_shares(room: int, sizes: Sequence[int]) -> list[int]:
    """Split the room evenly in whole pages. What a small user cannot use goes to the others."""
    shares, left = [0] * len(sizes), max(0, room) // GRANULE
    for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        pages = min(sizes[index] // GRANULE, left // (len(sizes) - done))
        shares[index] = pages * GRANULE
        left -= pages
    return shares
