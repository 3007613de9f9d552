"""These tests play the agent of a process on the fake driver, which must follow its grant."""

import os
import socket
import sys
import time

import pytest

from overspill.policy.quotas.lease import Grant, QuotaUsage
from overspill.quota.lease import GRANT, USAGE
from overspill.quota.tenancy import gpu_environment
from tests.support.daemons import HERE, Tenant
from tests.support.driver_api import MIB
from tests.support.running import OVERSPILL

SIZE, PAGE = 16 * MIB, 2 * MIB


class Agent:
    def __init__(self, job, connection):
        self.job, self._connection = job, connection

    def grant(self, serial, budget, **others):
        self._connection.send(GRANT.pack(*Grant(serial, 1 << 20, budget, budget, **others)))

    def reports(self):
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            yield QuotaUsage._make(USAGE.unpack(self._connection.recv(USAGE.size)))
        pytest.fail("The awaited report did not come.")

    def report_with(self, **figures):
        return next(usage for usage in self.reports() if usage == usage._replace(**figures))


@pytest.fixture
def agent(on_fake):
    """Return an agent whose job waits for its first grant, and then allocates `SIZE`."""
    name = f"overspill-test-{os.getpid()}"
    leased = gpu_environment("GPU-" + "bb" * 16, name, pool=SIZE, quota=0)
    worker = ["env", *map("=".join, leased.items()), sys.executable, HERE / "worker.py"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind("\0" + name)
        listener.listen()
        listener.settimeout(30)
        job = Tenant(on_fake.spawn([*OVERSPILL, "run", "--no-daemon", "--", *worker]))
        job.tell(f"w.hold({SIZE // MIB})")
        connection, _ = listener.accept()
    with connection:
        connection.settimeout(30)
        yield Agent(job, connection)


def test_a_grants_fields_keep_the_order_that_a_running_pod_reads_them_in():
    order = "serial answered budget promised guaranteed host_limit held contested pinned_by_others"
    assert " ".join(Grant._fields).startswith(f"{order} yielded")


def test_a_process_tells_its_agent_of_each_page_that_it_repays(agent):
    """A neighbour's pages can then come while the rest go."""
    agent.grant(1, SIZE)
    agent.job.answer()
    agent.grant(2, 0)
    seen, was_filling = set(), False
    for usage in agent.reports():
        if usage.serial == 2:
            seen.add((usage.holding, usage.resident, usage.spilled))
            was_filling |= usage.filling
        if usage.traffic >= SIZE:
            break
    assert seen == {(left, left, SIZE - left) for left in range(0, SIZE + 1, PAGE)}
    assert not was_filling  # The daemon would let it read zero-copy beside that neighbour.
    agent.job.end()


def test_a_yielded_guarantee_has_its_host_pages_from_before_it_is_due_until_it_ends(agent):
    agent.grant(1, SIZE, guaranteed=12 * MIB)
    agent.job.answer()
    agent.report_with(resident=SIZE, pinned=4 * MIB)
    agent.grant(2, SIZE, guaranteed=4 * MIB, yielded=8 * MIB)
    agent.report_with(resident=SIZE, pinned=12 * MIB)
    until = time.monotonic() + 1.5  # Unused host pages are freed after a second.
    for usage in agent.reports():
        assert usage.pinned == 12 * MIB
        if time.monotonic() > until:
            break
    agent.grant(3, 4 * MIB, guaranteed=4 * MIB, yielded=8 * MIB)
    assert agent.report_with(spilled=12 * MIB).pinned == 12 * MIB
    agent.grant(4, SIZE, guaranteed=12 * MIB)
    agent.report_with(resident=SIZE, pinned=4 * MIB)
    agent.job.end()


def test_an_allocation_needs_the_host_pages_of_its_loan_and_not_of_what_it_yields(agent):
    agent.grant(1, SIZE, guaranteed=4 * MIB, yielded=8 * MIB, host_limit=4 * MIB)
    agent.job.answer()
    assert agent.report_with(resident=SIZE).pinned == 4 * MIB
    agent.job.end()
