"""Several workloads in one pool of frames: as the daemon divides it, and under one LRU."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

from overspill.diagnostics.simulate import timing
from overspill.diagnostics.simulate.frames import Frames, Tally
from overspill.diagnostics.simulate.scenario import Policy, Scenario
from overspill.diagnostics.simulate.workload import Workload
from overspill.policy.quotas.division import POLICIES
from overspill.policy.quotas.grants import fair_shares
from overspill.policy.quotas.lease import Usage
from overspill.policy.quotas.tenant import Tenant
from overspill.policy.quotas.time_slices import Speeds

_ROUNDS = 100
"""About so often is the pool divided anew."""


def quotas(frames: int, tenants: int) -> list[int]:
    return fair_shares(frames, [frames] * tenants)


class _Job:
    """A tenant that is busy until its trace ends, and has host room for all of its pages."""

    def __init__(self, workload: Workload, quota: int, scenario: Scenario) -> None:
        self.workload = workload
        self.frames = Frames(0, scenario.policy, workload.requests)
        self.tenant = Tenant(workload.name, user=0, quota=quota, has_gate=True, heard_at=0.0)
        size = len(workload.pages)
        self.tenant.usage = Usage(
            active=1, demand=size, working=size, repayable=size, spillable=size
        )
        self._position = 0

    @property
    def is_done(self) -> bool:
        return self._position >= len(self.workload.steps)

    def advance(self, steps: int) -> None:
        self.frames.serve(self.workload.steps[self._position : self._position + steps])
        self._position += steps
        self.tenant.usage = self.tenant.usage._replace(resident=self.frames.filled)


def divided(workloads: Sequence[Workload], scenario: Scenario) -> list[Tally]:
    """Each evicts its own pages, within what the daemon's policy gives it. Sizes are in frames."""
    speeds = scenario.platform.fast_bytes_per_second, scenario.platform.link_bytes_per_second
    policy = POLICIES[scenario.sharing](Speeds(*(speed / scenario.page_bytes for speed in speeds)))
    shares = zip(workloads, quotas(scenario.frames, len(workloads)), strict=True)
    jobs = [_Job(workload, quota, scenario) for workload, quota in shares]
    steps_in_a_round = sum(len(workload.steps) for workload in workloads) // _ROUNDS
    while live := [job for job in jobs if not job.is_done]:
        now = sum(timing.seconds(j.frames.tally, j.workload.request_bytes, scenario) for j in jobs)
        targets = policy.divide([job.tenant for job in live], scenario.frames, now)
        for job in live:
            job.frames.resize(targets[job.tenant])
        running = [job for job in live if job.frames.count and not job.tenant.place.is_waiting]
        for job in running:
            job.advance(max(1, steps_in_a_round // len(running)))
    return [job.frames.tally for job in jobs]


def under_one_lru(workloads: Sequence[Workload], scenario: Scenario) -> tuple[Tally, list[int]]:
    """They make one request each in turn. Return the tally of all, and the misses of each."""
    count = len(workloads)
    steps = [
        [step * count + index if step >= 0 else ~(~step * count + index) for step in each.steps]
        for index, each in enumerate(workloads)
    ]
    frames, misses, start = Frames(scenario.frames, Policy.LRU), Counter[int](), 0
    for end in sorted(set(map(len, steps))):
        for leaver in (index for index in range(count) if len(steps[index]) == start):
            frames.serve(~(page * count + leaver) for page in workloads[leaver].pages)
        turns = zip(*(each[start:end] for each in steps if len(each) >= end), strict=True)
        misses.update(page % count for page in frames.serve(chain.from_iterable(turns)))
        start = end
    return frames.tally, [misses[index] for index in range(count)]
