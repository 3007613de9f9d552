"""What counted requests and moves cost. docs/simulate.md has the source of each constant."""

import math

from overspill._base.sizes import MIB
from overspill.diagnostics.simulate.frames import Tally
from overspill.diagnostics.simulate.scenario import Pager, Scenario

# To map a page, give access to it and unmap it, as measured on an H100.
_GPU_REMAP_SECONDS = 52e-6
_HOST_REMAP_SECONDS = ((2 * MIB, 107e-6), (32 * MIB, 587e-6), (128 * MIB, 1677e-6))

_BATCH_SECONDS = 45e-6  # for a batch of faults, as in UVMSmart; assumed for notifications too
_NOTIFICATIONS_IN_A_BATCH = 256  # `uvm_perf_access_counter_batch_count`


def resident_seconds(requests: int, request_bytes: float, scenario: Scenario) -> float:
    return requests * request_bytes / scenario.platform.fast_bytes_per_second


def seconds(tally: Tally, request_bytes: float, scenario: Scenario) -> float:
    """For memory traffic alone: a trace says nothing of arithmetic."""
    link = scenario.platform.link_bytes_per_second
    in_place = tally.misses if scenario.pager.is_ats else 0
    reading = resident_seconds(tally.requests - in_place, request_bytes, scenario)
    reading += in_place * request_bytes / link
    moves, copy = tally.migrations + tally.evictions, scenario.page_bytes / link
    if scenario.pager is Pager.OVERSPILL:
        return reading + moves * max(copy, _remap_seconds(scenario.page_bytes))
    batch = _NOTIFICATIONS_IN_A_BATCH if scenario.pager.is_ats else scenario.faults_in_flight
    batches = math.ceil(tally.migrations / min(batch, scenario.frames))
    return reading + moves * copy + batches * _BATCH_SECONDS


def _remap_seconds(page_bytes: int) -> float:
    """For one move. A trip in and out maps and unmaps one page of each tier."""
    first, middle, last = _HOST_REMAP_SECONDS
    (small, quick), (large, slow) = (first, middle) if page_bytes <= middle[0] else (middle, last)
    host = quick + (slow - quick) * (page_bytes - small) / (large - small)
    return (_GPU_REMAP_SECONDS + host) / 2
