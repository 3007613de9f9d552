"""These tests run real processes under each policy, in a pool of 64 MiB."""

import sys
import time

import pytest

from overspill import NoRoomError
from overspill.quota.messages import ResizeRequest, ResumeRequest, SuspendRequest
from tests.diagnostics.commands import overspill
from tests.support.daemons import HERE, Tenant
from tests.support.driver_api import MIB, OUT_OF_MEMORY, eventually
from tests.support.running import OVERSPILL


def command(machine, *words):
    return overspill(*words, "--socket", machine.socket)


def test_idle_quota_is_lent_and_comes_back(machine):
    machine.start()
    lender, borrower = machine.tenant("lender", 40), machine.tenant("borrower", 16, holds=56)
    borrower("w.start()")
    machine.shows("borrower", resident=56, borrowed=40, spilled=0)
    lender("w.hold(40)")
    assert lender("w.spilled()") == 0
    machine.shows("borrower", resident=24, borrowed=8, spilled=32)
    borrower.goes_on()
    assert lender("w.demoted()") == 0
    lender.end()
    machine.shows("borrower", resident=56, spilled=0)
    borrower.end()
    assert machine.tenants() == {}


def test_a_borrower_holds_the_host_pages_to_repay_and_its_limit_bounds_the_loan(gated):
    gated.start()
    borrower = gated.tenant("borrower", 16, "--host-limit", "24MiB", holds=40)
    time.sleep(1.3)  # Unused host pages are freed after a second.
    gated.shows("borrower", resident=40, borrowed=24, pinned=24, host_limit=24)
    assert borrower("w.try_more()") == OUT_OF_MEMORY
    gated.change(ResizeRequest("borrower", "40MiB"))
    gated.shows("borrower", resident=40, borrowed=0, pinned=0)
    assert "host limit" in borrower.end()


@pytest.mark.parametrize("policy", [pytest.param("strict", marks=pytest.mark.slow), "lend", "lru"])
def test_only_lru_lets_a_sweeping_neighbour_take_a_small_tenants_pages(gated, policy):
    gated.start("--policy", policy)
    small = gated.tenant("small", 16, holds=12, works=True)
    large = gated.tenant("large", 32, holds=128, works=True)
    if policy == "lru":
        eventually(lambda: small("w.demoted()") >= 24)
    else:
        gated.shows("large", resident={"strict": 32, "lend": 52}[policy])
        small.goes_on()
        assert small("w.demoted()") == small("w.spilled()") == 0
    small.end()
    large.end()


@pytest.mark.parametrize("quota", [pytest.param(0, marks=pytest.mark.slow), 32])
def test_two_that_do_not_fit_together_are_time_sliced_fully_resident(gated, quota):
    gated.start()
    tenants = {name: gated.tenant(name, quota, holds=44, works=True) for name in "ab"}
    for runs, waits in ("ab", "ba", "ab"):
        gated.shows(waits, state="waiting", resident=20)
        gated.shows(runs, state="running", resident=44)
    assert all(tenant["stall_seconds"] > 0.2 for tenant in gated.tenants().values())
    for tenant in tenants.values():
        tenant.end()


@pytest.mark.slow
def test_those_whose_working_sets_fit_are_not_time_sliced(on_fake):
    on_fake.start()
    tenants = [on_fake.tenant(name, 0, holds=44) for name in "ab"]
    for tenant in tenants:
        tenant("setattr(w, 'hot', 5) or setattr(w, 'repeats', 20) or w.start()")

    def both_ran_for_a_second():
        end = time.monotonic() + 1
        while {tenant["state"] for tenant in on_fake.tenants().values()} == {"running"}:
            if time.monotonic() > end:
                return True
            time.sleep(0.02)
        return False

    eventually(both_ran_for_a_second)
    for tenant in tenants:
        eventually(lambda t=tenant: t("not any(map(w.cuda.is_spilled, list(w.arrays)[:5]))"))
        tenant.end()


def test_an_idle_tenant_gives_way_and_wakes_resident(gated):
    gated.start()
    servers = {name: gated.tenant(name, 0, holds=44) for name in "abc"}
    for name in "abcab":
        eventually(lambda: {tenant["state"] for tenant in gated.tenants().values()} == {"idle"})
        assert servers[name]("w.sweep() or w.spilled()") == 0
    for server in servers.values():
        server.end()


def test_suspend_empties_and_holds_and_resume_can_be_tried_again(machine):
    machine.start()
    job = machine.tenant("job", 48, holds=40, works=True)
    assert command(machine, "suspend", "job").stdout.startswith("'job' is suspended.")
    shown = machine.tenants()["job"]
    assert (shown["state"], shown["resident_bytes"]) == ("suspended", 0)
    other = machine.tenant("other", 32)
    sweeps = job("w.sweeps")
    refused = command(machine, "resume", "job")
    assert refused.returncode == 1
    assert "guaranteed 32 MiB, and 32 MiB is left. 'job' stays suspended" in refused.stderr
    assert job("w.sweeps") == sweeps
    other.end()
    assert command(machine, "resume", "job").returncode == 0
    machine.shows("job", resident=40, spilled=0)
    job.goes_on()
    job.end()


def test_resize_changes_a_quota_live(machine):
    machine.start("--policy", "strict")
    job = machine.tenant("job", 48, holds=40, works=True)
    assert (
        command(machine, "resize", "job", "25%").stdout
        == "'job' has a quota of 16 MiB, and had 48 MiB.\n"
    )
    machine.shows("job", quota=16, resident=16, spilled=24)
    with pytest.raises(NoRoomError, match="pool, which is 64 MiB"):
        machine.change(ResizeRequest("job", "1GiB"))
    machine.change(ResizeRequest("job", "64MiB"))
    machine.shows("job", resident=40, spilled=0)
    job.end()


def test_a_tenants_processes_share_its_quota(on_fake):
    on_fake.start("--policy", "strict")
    script = f"""
import json, subprocess, sys
workers = [
    subprocess.Popen([sys.executable, {str(HERE / "worker.py")!r}], stdin=-1, stdout=-1, text=True)
    for _ in range(2)
]
for line in sys.stdin:
    for worker in workers:
        print(line, end="", file=worker.stdin, flush=True)
    print(json.dumps([json.loads(worker.stdout.readline()) for worker in workers]), flush=True)
"""
    run = [*OVERSPILL, "run", "--name", "pair", "--quota", "32MiB", "--", sys.executable, "-c"]
    pair = Tenant(on_fake.spawn([*run, script]))
    pair("w.hold(24)")
    on_fake.shows("pair", resident=32, spilled=16)
    eventually(lambda: pair("w.spilled()") == [8, 8])
    assert on_fake.tenants()["pair"]["pids"] == sorted(pair("os.getpid()"))
    assert pair("w.is_whole()") == [True, True]


def test_memory_that_cannot_spill_is_guaranteed_or_refused_and_never_lent(on_fake):
    on_fake.start()
    on_fake.tenant("lender", 48)
    job = on_fake.tenant("job", 0)
    assert job("w.pin_down(12)") == 0
    assert job("w.pin_down(12)") == OUT_OF_MEMORY
    on_fake.shows("job", resident=12, borrowed=0)
    eventually(lambda: on_fake.status()["devices"][0]["reserved_bytes"] == 60 * MIB, seconds=30)
    assert on_fake.change(SuspendRequest("job")).endswith("It keeps 12 MiB that cannot spill.")
    on_fake.change(ResumeRequest("job"))
    assert "a tenant's quota" in job.end()


def test_a_host_limit_is_never_made_too_small_by_a_neighbour_or_a_change(on_fake):
    on_fake.start()
    tight = ("--host-limit", "16MiB")
    tenants = [on_fake.tenant(name, 32, *tight, holds=48, works=True) for name in "ab"]
    for request in (SuspendRequest("a"), ResizeRequest("a", "8MiB")):
        with pytest.raises(NoRoomError, match=r"in host RAM, where .* leave 16 MiB"):
            on_fake.change(request)
    for tenant in tenants:
        tenant.goes_on()
        tenant.end()


def test_an_allocation_that_only_the_quota_could_hold_waits_for_a_resume(on_fake):
    on_fake.start()
    job = on_fake.tenant("job", 32, "--host-limit", "4MiB", holds=4)
    on_fake.change(SuspendRequest("job"))
    job.tell("w.try_more()")
    time.sleep(0.3)
    on_fake.change(ResumeRequest("job"))
    assert job.answer() == 0
    assert "out of memory" not in job.end()
