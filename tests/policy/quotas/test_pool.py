"""These tests run pools with simulated tenants, whose messages arrive late."""

import itertools
from collections import Counter, deque

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from overspill.policy.quotas.division import POLICIES, QuotaPool
from overspill.policy.quotas.grants import GroupMember, ProcessGroup, fair_shares
from overspill.policy.quotas.lease import UNLIMITED, Grant, QuotaUsage
from overspill.policy.quotas.tenant import Tenant
from overspill.policy.quotas.time_slices import Bandwidths

SIZE = 100
SPEEDS = Bandwidths(fast=40_000, link=1000)


def no_cap(_):
    return UNLIMITED


class Process:
    """A Process behaves as the interposer does. Its bytes are numbered, so a lost one shows."""

    def __init__(self, has_gate=True):
        self.fast, self.slow, self.spare_host = set(), set(), 0
        self.grant, self.inbox, self.outbox = Grant(), deque(), deque()
        self.has_gate, self.is_active, self.working = has_gate, False, None
        self.host_limit = 10**6
        self._numbers = itertools.count()

    @property
    def demand(self):
        return len(self.fast) + len(self.slow)

    def allocate(self, count):
        born = {next(self._numbers) for _ in range(count)}
        own = self.grant.guaranteed + self.grant.yielded
        for byte in born:
            fits = len(self.fast) < min(self.grant.budget, own)
            (self.fast if fits else self.slow).add(byte)
        return born

    def move(self, count):
        floor = max(self.grant.budget, self.grant.guaranteed)
        for _ in range(count):
            if len(self.fast) > floor and len(self.slow) < self.host_limit:
                self.slow.add(self.fast.pop())
                self.spare_host = max(0, self.spare_host - 1)
            elif self.slow and len(self.fast) < self.grant.budget:
                self.fast.add(self.slow.pop())
                self.spare_host += 1

    def usage(self):
        return QuotaUsage(
            serial=self.grant.serial,
            active=int(self.is_active),
            holding=max(self.grant.budget, len(self.fast)),
            resident=len(self.fast),
            demand=self.demand,
            working=min(self.demand, self.working or self.demand),
            repayable=len(self.slow) + self.spare_host,
            spilled=len(self.slow),
            spillable=self.host_limit,
        )


class Job:
    """A Job is a tenant's agent and its processes."""

    def __init__(self, tenant, count):
        self.tenant, self.group = tenant, ProcessGroup()
        self.processes = {GroupMember(): Process(tenant.has_gate) for _ in range(count)}
        self.group.members += self.processes
        self.first = next(iter(self.processes.values()))
        self.inbox, self.outbox = deque(), deque()

    def forward(self, now, most=1):
        for _ in range(min(most, len(self.inbox))):
            self.group.grant = self.inbox.popleft()
        for member, process in self.processes.items():
            for _ in range(min(most, len(process.outbox))):
                self.group.record(member, process.outbox.popleft(), now)
        for member, grant in self.group.split(now).items():
            self.processes[member].inbox.append(grant)
        self.outbox.append(self.group.usage())

    @property
    def resident(self):
        return sum(len(process.fast) for process in self.processes.values())


class World:
    def __init__(self, policy="lend"):
        self.pool, self.jobs, self.now = QuotaPool(SIZE, policy, SPEEDS), [], 0.0

    def join(self, quota, demand=0, *, has_gate=True, processes=1, active=False):
        tenant = Tenant(str(len(self.jobs)), 0, quota, has_gate, self.now)
        self.pool.tenants.append(tenant)
        self.jobs.append(job := Job(tenant, processes))
        job.first.allocate(demand)
        job.first.is_active = active
        return job

    def decide(self):
        grants = self.pool.decide(self.now, no_cap)
        for job in self.jobs:
            job.inbox.append(grants[job.tenant])

    def run(self, seconds, stopped=()):
        """Run with hardly any delays, and return the share of the time that each ran resident."""
        ran, steps = Counter(), round(seconds / 0.01)
        for _ in range(steps):
            self.now += 0.01
            self.decide()
            for job in (job for job in self.jobs if job not in stopped):
                job.forward(self.now, most=10**6)
                for process in job.processes.values():
                    process.grant = process.inbox[-1]
                    process.inbox.clear()
                    process.move(8)
                    process.outbox.append(process.usage())
                while job.outbox:
                    job.tenant.record(job.outbox.popleft(), SPEEDS, self.now)
                ran[job] += not (job.first.grant.held or job.first.slow)
        return {job: ran[job] / steps for job in self.jobs}


class Sharing(RuleBasedStateMachine):
    has_jobs = precondition(lambda self: self.world.jobs)
    picks = st.integers(0, 100)

    @initialize(policy=st.sampled_from(sorted(POLICIES)))
    def start(self, policy):
        self.world, self.policy, self.alive = World(policy), policy, {}
        for quota, demand in ((40, 10), (20, 90), (0, 70)):
            job = self.world.join(quota, demand, active=True)
            self.alive[job.first] = set(range(demand))
        self.world.run(0.3)

    def _job(self, pick):
        return self.world.jobs[pick % len(self.world.jobs)]

    def _process(self, pick):
        processes = [each for job in self.world.jobs for each in job.processes.values()]
        return processes[pick % len(processes)]

    @rule(quota=st.integers(0, 60), has_gate=st.booleans(), processes=st.integers(1, 2))
    def join(self, quota, has_gate, processes):
        if quota <= self.world.pool.room():
            self.world.join(quota, has_gate=has_gate, processes=processes)

    @has_jobs
    @rule(pick=picks)
    def kill(self, pick):
        self.world.jobs.remove(job := self._job(pick))
        self.world.pool.tenants.remove(job.tenant)

    @has_jobs
    @rule(pick=picks, count=st.integers(1, 80))
    def allocate(self, pick, count):
        process = self._process(pick)
        self.alive.setdefault(process, set()).update(process.allocate(count))

    @has_jobs
    @rule(pick=picks, step=st.integers(1, 3))
    def free(self, pick, step):
        process = self._process(pick)
        freed = set(sorted(self.alive.get(process, ()))[::step])
        for each in (process.fast, process.slow, self.alive.get(process, set())):
            each -= freed

    @has_jobs
    @rule(pick=picks, quota=st.integers(0, 100), suspends=st.booleans())
    def change(self, pick, quota, suspends):
        tenant = self._job(pick).tenant
        if suspends or quota <= self.world.pool.room() + tenant.reserved:
            tenant.quota, tenant.is_suspended = quota, suspends

    @has_jobs
    @rule(pick=picks, count=st.integers(0, 100), is_active=st.booleans(), reads=st.integers(0, 3))
    def step_a_process(self, pick, count, is_active, reads):
        process = self._process(pick)
        for _ in range(min(reads, len(process.inbox))):
            process.grant = process.inbox.popleft()
        before, process.is_active = len(process.fast), is_active
        process.move(count)
        assert len(process.fast) >= min(before, process.grant.guaranteed)
        process.outbox.append(process.usage())

    @has_jobs
    @rule(pick=picks, most=st.integers(0, 3))
    def step_an_agent(self, pick, most):
        self._job(pick).forward(self.world.now, most)

    @rule(seconds=st.sampled_from([0.001, 0.3, 2]), reads=st.lists(picks, max_size=6))
    def step_the_daemon(self, seconds, reads):
        self.world.now += seconds
        for job in map(self._job, reads if self.world.jobs else ()):
            if job.outbox:
                job.tenant.record(job.outbox.popleft(), SPEEDS, self.world.now)
        self.world.decide()
        for job in self.world.jobs:
            tenant, grant = job.tenant, job.inbox[-1]
            assert grant.promised <= max(
                tenant.reserved + tenant.usage.repayable, tenant.ledger.charge
            )
            if not tenant.has_gate or self.policy == "strict":
                assert grant.budget <= tenant.reserved
            if self.policy != "lru" and tenant.usage.demand <= tenant.reserved:
                assert grant.guaranteed == tenant.reserved
            if self.policy != "lru":
                assert grant.guaranteed + grant.yielded == tenant.reserved

    @rule()
    def catch_up(self):
        self.world.run(0.05)

    @invariant()
    def grants_never_exceed_the_card(self):
        processes = [each for job in self.world.jobs for each in job.processes.values()]
        could_have = (
            max(len(p.fast), p.grant.budget, *(grant.budget for grant in p.inbox))
            for p in processes
        )
        assert sum(could_have) <= SIZE
        assert sum(job.tenant.ledger.charge for job in self.world.jobs) <= SIZE

    @invariant()
    def no_byte_is_lost(self):
        for process, alive in self.alive.items():
            assert process.fast | process.slow == alive
            assert not process.fast & process.slow

    def teardown(self):
        """Once messages flow, whoever is within its quota has it all resident."""
        if getattr(self, "policy", "lru") == "lru":
            return
        self.world.run(1)
        for job in self.world.jobs:
            demand = sum(process.demand for process in job.processes.values())
            if demand <= job.tenant.reserved:
                assert job.resident == demand


TestSharing = Sharing.TestCase
TestSharing.settings = settings(TestSharing.settings, max_examples=60, stateful_step_count=60)


@pytest.mark.parametrize(("count", "quota"), [(2, 0), (2, 50), (3, 0), (4, 25)])
def test_time_slices_are_fair_and_long_against_a_switch(count, quota):
    world = World()
    jobs = [world.join(quota, 70, active=True) for _ in range(count)]
    shares = world.run(30)
    assert all(shares[job] > 0.8 / count for job in jobs)
    assert sum(shares.values()) > 0.87


def test_there_are_no_time_slices_where_they_would_hardly_help():
    world = World()
    jobs = [world.join(0, 1000, active=True) for _ in range(2)]
    world.run(1)
    assert [(job.resident, job.first.grant.held) for job in jobs] == [(50, 0), (50, 0)]


def test_a_quota_that_holds_nearly_all_is_not_yielded():
    world = World()
    holder = world.join(80, 81, active=True)
    world.join(0, 100, active=True)
    world.run(0.5)
    for _ in range(50):
        world.run(0.1)
        assert holder.resident >= 80


def test_a_process_is_told_how_much_of_its_quota_is_yielded():
    world = World()
    jobs = [world.join(50, 70, active=True) for _ in range(2)]
    world.run(1)
    assert [(job.first.grant.guaranteed, job.first.grant.yielded) for job in jobs] == [(30, 20)] * 2


@pytest.mark.parametrize(("spilled", "pinned"), [(0, 0), (0, 12), (5, 12), (12, 12)])
def test_the_host_pages_that_its_processes_pin_leave_a_tenant_as_much_to_spill(spilled, pinned):
    group, room = ProcessGroup(), 28 - 2 * pinned
    usage = QuotaUsage(spilled=spilled, pinned=pinned, spillable=pinned + room)
    group.members += [GroupMember(usage=usage), GroupMember(usage=usage)]
    assert group.usage().spillable == 28


def test_nothing_is_yielded_that_the_host_limit_could_not_take():
    world = World()
    jobs = [world.join(50, 70, active=True) for _ in range(2)]
    for job in jobs:
        job.first.host_limit = 30
    for _ in range(20):
        world.run(0.2)
        assert [(job.resident, job.first.grant.held) for job in jobs] == [(50, 0), (50, 0)]


def test_an_idle_tenant_goes_on_yielding_until_it_wakes_or_fits():
    world = World()
    done, busy = (world.join(50, 70, active=True) for _ in range(2))
    world.run(3)
    done.first.is_active = False
    world.run(3)
    assert (done.resident, busy.resident) == (30, 70)
    done.first.is_active = True
    world.run(0.3)
    assert done.resident == 70
    done.first.is_active = False
    world.run(3)
    done.first.slow = set(list(done.first.slow)[:20])  # It frees some, and now fits its quota.
    world.run(1)
    assert (done.resident, busy.resident) == (50, 50)


def test_an_interactive_tenant_goes_first_and_starves_nobody():
    world = World()
    batch, other = (world.join(0, 70, active=True) for _ in range(2))
    askers = [world.join(0, 70) for _ in range(3)]
    world.run(5)  # Each has now had a time slice, and is interactive no more.
    askers[0].first.is_active = True
    world.run(0.25)
    assert askers[0].resident == 70
    ran = Counter()
    for asker in askers * 25:
        for each in askers:
            each.first.is_active = each is asker
        ran.update(world.run(0.3))
    assert min(ran[batch], ran[other]) / 75 > 0.08


def servers_asked_in_sequence():
    """Return three servers: the second works, the first is nearly idle, and the third is next."""
    world = World()
    servers = [world.join(0, 70) for _ in range(3)]
    for asked in servers[:2]:
        for server in servers:
            server.first.is_active = server is asked
        world.run(0.14)
    return world, servers


def test_a_switch_never_offers_room_back_to_a_tenant_that_is_being_evicted():
    """In mid-move it could not use that room, and the newcomer would have to wait for it."""
    world, (older, newer, asked) = servers_asked_in_sequence()
    newer.first.is_active, asked.first.is_active = False, True
    budgets = []
    for _ in range(50):
        world.run(0.01)
        budgets.append([job.tenant.ledger.budget for job in (older, newer)])
    for each in zip(*budgets, strict=True):
        assert list(each) == sorted(each, reverse=True)
    assert [job.resident for job in (older, newer, asked)] == [0, 30, 70]


def test_a_tenant_that_waits_for_a_time_slice_takes_an_idle_ones_room():
    world, (resting, running, asked) = servers_asked_in_sequence()
    asked.first.is_active = True
    world.run(0.15)
    assert asked.tenant.place.is_waiting
    assert [job.resident for job in (resting, running, asked)] == [0, 70, 30]


def test_a_lender_takes_from_a_live_borrower_what_a_stopped_one_keeps():
    world = World()
    lender, stopped, live = world.join(40), world.join(0, 50), world.join(0, 50, active=True)
    world.run(1)
    lender.first.allocate(40)
    world.run(2, stopped=[stopped])
    assert stopped.tenant.ledger.is_stuck
    assert [job.resident for job in (lender, stopped, live)] == [40, 50, 10]


def test_zero_copy_readers_pause_for_a_refill_but_not_for_long():
    pool = QuotaPool(SIZE, "strict", SPEEDS)
    pool.tenants += [Tenant(name, 0, 30, True, 0) for name in ("fits", "spills", "fills")]
    usages = QuotaUsage(demand=30), QuotaUsage(demand=90), QuotaUsage(demand=30, filling=1)
    for tenant, usage in zip(pool.tenants, usages, strict=True):
        tenant.record(usage, SPEEDS, 10)
    assert [grant.held for grant in pool.decide(10.1, no_cap).values()] == [0, 1, 0]
    assert [grant.held for grant in pool.decide(10.6, no_cap).values()] == [0, 0, 0]


def test_contexts_and_other_programs_are_counted_but_not_a_report_that_is_late():
    pool = QuotaPool(1280, "lend", SPEEDS, card=1280, context=50)
    pool.tenants.append(tenant := Tenant("a", 0, 500, True, 0))
    assert pool.room(newcomers=1) == 1270 - 2 * 50 - 500
    tenant.has_started = True
    for used, resident, others in [
        *[(350, 300, 0)] * 2,
        (350, 300, 50),
        (550, 300, 50),  # It has allocated, and not said so yet.
        (550, 500, 50),
        (950, 500, 50),
        (950, 500, 450),
        (550, 500, 50),
    ]:
        tenant.record(QuotaUsage(holding=500, resident=resident), SPEEDS, 0)
        pool.record_used(used)
        assert pool.others == others


def test_fair_shares_give_a_small_demand_all_of_it():
    assert fair_shares(100, [90, 10, 60]) == [45, 10, 45]
