"""The planner: which blocks stay resident, and how large a ring stages the rest.

A model's call is a cyclic sweep, which defeats LRU. So a fixed subset stays resident: the blocks
that are read most per byte, and among equals a choice spread evenly over the call, so that there
is always arithmetic to hide a fetch behind and always a fetch to keep the link busy.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, groupby

from overspill._base.sizes import GRANULE, page_size, round_up
from overspill.policy.weights.cost import Access, Machine, Plan, Profile, Use, call_seconds, work_of
from overspill.policy.weights.layout import Priority

_OPERAND_SIZES_TRIED = 4
_RING_FACTORS = (1.25, 1.5, 2, 3, 4, 6)
_BISECTIONS = 12
_LEAST_GAIN = 0.03
_CALLS_TO_REPAY_A_MOVE = 200
_MOVE_COST = 3  # against a fetch of the same bytes


def total_size(profile: Profile) -> int:
    return sum(use.size for use in profile.values())


def spilled_bytes(profile: Profile, plan: Plan) -> int:
    return total_size(profile) - sum(plan.fast_bytes.values())


def kept_bytes(profile: Profile) -> int:
    return sum(use.size for use in profile.values() if use.priority is Priority.KEPT)


def least_budget(profile: Profile) -> int:
    """The kept blocks and, if there is anything else, one page to work with."""
    return min(total_size(profile), kept_bytes(profile) + GRANULE)


def plan_placement(
    profile: Profile, budget: int, machine: Callable[[], Machine], host_limit: float = math.inf
) -> Plan:
    """Return the fastest plan within both limits or, if there is none, the one that spills least.

    `machine` is asked only if something has to spill.
    """
    if total_size(profile) <= budget:
        return Plan({block: use.size for block, use in profile.items()})
    budget -= budget % GRANULE
    model = machine()
    rings = sorted(set(_ring_sizes(profile, budget - kept_bytes(profile), model)))
    plans = [_place(profile, budget, ring, model) for ring in rings]
    allowed = [plan for plan in plans if spilled_bytes(profile, plan) <= host_limit]
    if not allowed:
        return min(plans, key=lambda plan: spilled_bytes(profile, plan))
    return min(allowed, key=lambda plan: _score(profile, plan, budget, model))


def worth_moving(profile: Profile, now: Plan, then: Plan, budget: int, machine: Machine) -> bool:
    """Whether `then` is enough faster to pay for getting there. This keeps pages from bouncing."""
    before, after = (_score(profile, plan, budget, machine) for plan in (now, then))
    moved = sum(abs(now.fast_bytes[block] - then.fast_bytes[block]) for block in profile)
    return repays(before, after, _MOVE_COST * moved / machine.link_bytes_per_second)


def repays(before: float, after: float, cost: float) -> bool:
    """Given a call's seconds before and after a change, and the change's own."""
    return before - after > max(_LEAST_GAIN * before, cost / _CALLS_TO_REPAY_A_MOVE)


def _score(profile: Profile, plan: Plan, budget: int, machine: Machine) -> float:
    """One placement serves decode and prefill, so average the two calls that test it most.

    They are the one with no arithmetic, and the one whose arithmetic takes as long as its
    fetches, where any unevenness stalls one side.
    """
    balance = max(GRANULE, _least_crossing(profile, budget)) / machine.link_bytes_per_second
    return sum(call_seconds(profile, plan, machine, seconds) for seconds in (0, balance)) / 2


def _least_crossing(profile: Profile, budget: int) -> float:
    """The bytes that a call reads over the link if only the coldest spill."""
    excess, crossing = total_size(profile) - budget, 0.0
    for use in sorted(profile.values(), key=lambda use: use.heat):
        crossing += max(0, min(excess, use.size)) * use.heat
        excess -= use.size
    return crossing


def _ring_sizes(profile: Profile, room: int, machine: Machine) -> Iterator[int]:
    yield 0
    operands = {use.operand for use in profile.values() if use.access is Access.GEMM}
    fitting = [size for size in operands if size + machine.ring_margin <= room]
    for operand in sorted(fitting, reverse=True)[:_OPERAND_SIZES_TRIED]:
        for factor in _RING_FACTORS:
            yield min(room, round_up(int(operand * factor) + machine.ring_margin, GRANULE))


def _place(profile: Profile, budget: int, ring: int, machine: Machine) -> Plan:
    def rank(block: int) -> tuple[int, int, bool]:
        return _rank(profile[block], ring, machine)

    progress = _progress(profile)
    fast = dict.fromkeys(profile, 0)
    room = budget - ring
    for _, group in groupby(sorted(profile, key=rank), key=rank):
        sizes = {block: profile[block].size for block in group}
        spilled = _spread(sizes, progress, sum(sizes.values()) - room)
        for block in sizes.keys() - spilled:
            fast[block] = sizes[block]
            room -= sizes[block]
        # Whole blocks rarely fill the room. The start of the call needs the rest most.
        for block in spilled:
            page = page_size(sizes[block])
            fast[block] = sizes[block] if sizes[block] <= room else room // page * page
            room -= fast[block]
    return Plan(fast, ring)


def _progress(profile: Profile) -> dict[int, float]:
    """The work of a call that is done once each block has been used."""
    return dict(zip(profile, accumulate(map(work_of, profile.values())), strict=True))


def _rank(use: Use, ring: int, machine: Machine) -> tuple[int, int, bool]:
    """Lower claims fast memory first. Heats within a factor of two count as equal."""
    staged = machine.can_stage(use, ring)
    rereads = machine.passes(use.rows) if use.is_reread and not staged else 1
    return use.priority, -round(math.log2(use.heat * rereads)), staged


def _spread(sizes: dict[int, int], progress: dict[int, float], excess: int) -> list[int]:
    """Choose blocks of at least `excess` bytes, whose running total keeps pace with the work."""
    if excess <= 0:
        return []
    if excess >= sum(sizes.values()):
        return list(sizes)

    def choose(bytes_per_work: float) -> tuple[int, list[int]]:
        total, chosen = 0, []
        for block, size in sizes.items():
            if total + size / 2 <= bytes_per_work * progress[block]:
                total += size
                chosen.append(block)
        return total, chosen

    low, high = 0.0, excess / max(progress[block] for block in sizes)
    while choose(high)[0] < excess:
        low, high = high, 2 * high
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if choose(middle)[0] < excess else (low, middle)
    return choose(high)[1]


def shed(profile: Profile, now: Plan, excess: int, machine: Machine) -> Plan:
    """Give up at least `excess` resident bytes, evenly, and promote nothing. It is quick to plan
    and to carry out, which suits the middle of a call."""

    def rank(block: int) -> tuple[int, int, bool]:
        return _rank(profile[block], now.ring_bytes, machine)

    progress = _progress(profile)
    fast = dict(now.fast_bytes)
    resident = sorted((block for block in profile if fast[block]), key=rank, reverse=True)
    for _, group in groupby(resident, key=rank):
        for block in _spread({block: fast[block] for block in group}, progress, excess):
            excess -= fast[block]
            fast[block] = 0
    return replace(now, fast_bytes=fast)
