"""These tests kill, stop and hang tenants and daemons."""

import os
import signal

from overspill.quota.messages import ResizeRequest, ResumeRequest, SuspendRequest
from tests.support.daemon_on_the_fake import CARD
from tests.support.driver_api import eventually


def test_a_tenant_that_is_killed_among_its_moves_gives_all_back(gated):
    gated.start("--policy", "lru")
    survivor, victim = (gated.tenant(name, 0, holds=60, works=True) for name in ("survivor", "b"))
    eventually(lambda: victim("w.demoted()") > 100)
    os.kill(victim.pid, signal.SIGKILL)
    assert victim.process.wait() == -signal.SIGKILL
    assert list(gated.tenants()) == ["survivor"]
    gated.shows("survivor", resident=60, spilled=0)
    survivor.end()


def test_a_tenant_lasts_as_long_as_a_process_of_it_holds_memory(on_fake):
    on_fake.start()
    job = on_fake.tenant("job", 16, holds=32, works=True)
    job.process.kill()  # This kills only the launcher.
    on_fake.change(SuspendRequest("job"))
    on_fake.change(ResumeRequest("job"))
    job.goes_on()
    os.kill(job.pid, signal.SIGKILL)
    eventually(lambda: not on_fake.tenants())


def test_tenants_outlive_the_daemon_and_rejoin_the_next(machine):
    machine.start()
    sleeper = machine.tenant("sleeper", 8, holds=8, works=True)
    machine.change(SuspendRequest("sleeper"))
    job = machine.tenant("job", 8, holds=40, works=True)
    machine.change(ResizeRequest("job", "16MiB"))
    machine.shows("job", resident=40, budget=40)
    job.goes_on()
    machine.daemon.kill()
    machine.daemon.wait()
    sweeps = sleeper("w.sweeps")
    job.goes_on()
    if machine.kind != "cpu":
        assert job("w.stop() or w.hold(8) or w.start() or w.spilled()") == 8
    assert job("w.demoted()") == 0
    machine.start()
    machine.shows("job", quota=16, spilled=0)
    machine.shows("sleeper", state="suspended", quota=8)
    assert sleeper("w.sweeps") == sweeps
    machine.change(ResumeRequest("sleeper"))
    sleeper.goes_on()
    job.end()
    sleeper.end()


def test_time_sliced_tenants_run_on_without_a_daemon_or_with_a_stopped_one(on_fake):
    on_fake.start()
    tenants = [on_fake.tenant(name, 0, holds=44, works=True) for name in "ab"]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        on_fake.shows("a", state="waiting", resident=20)
        on_fake.daemon.send_signal(number)
        for tenant in tenants:
            tenant.goes_on()
        on_fake.daemon.send_signal(signal.SIGCONT)
    for tenant in tenants:
        tenant.end()


def test_a_stopped_borrower_is_reported_and_its_lender_runs_on_host_pages(machine):
    machine.start()
    lender, borrower = machine.tenant("lender", 48), machine.tenant("borrower", 0, holds=48)
    machine.shows("borrower", borrowed=48)
    os.kill(borrower.pid, signal.SIGSTOP)
    lender("w.hold(40) or w.start()")
    machine.shows("borrower", state="stuck", resident=48)
    machine.shows("lender", resident=16, spilled=24)
    lender.goes_on()
    os.kill(borrower.pid, signal.SIGCONT)
    machine.shows("borrower", resident=24)
    machine.shows("lender", resident=40, spilled=0)
    lender.end()
    borrower.end()


def test_a_borrower_whose_work_never_ends_blocks_nobody(on_fake):
    on_fake.start()
    lender, borrower = on_fake.tenant("lender", 48), on_fake.tenant("borrower", 0, holds=48)
    borrower("setattr(w.cuda.fake('stuck'), 'value', 1) or w.cuda.add(min(w.arrays), 64, 0)")
    lender("w.hold(40) or w.start()")
    on_fake.shows("borrower", state="stuck", resident=48)
    lender.goes_on()
    borrower("setattr(w.cuda.fake('stuck'), 'value', 0)")
    on_fake.shows("lender", resident=40, spilled=0)
    lender.end()
    borrower.end()


def test_a_process_whose_agent_is_killed_repays_its_loan_and_goes_on(on_fake):
    on_fake.start()
    job = on_fake.tenant("job", 16, holds=32, works=True)
    pid = job.process.pid
    with open(f"/proc/{pid}/task/{pid}/children") as children:  # noqa: PTH123
        (agent,) = (child for child in map(int, children.read().split()) if os.getsid(child) != pid)
    os.kill(agent, signal.SIGKILL)
    eventually(lambda: job("w.spilled()") == 16)
    job.goes_on()
    assert "goes on within 16 MiB" in job.end()


def test_a_restart_on_a_full_card_cuts_no_quota(on_fake):
    on_fake.start(pool=None)
    job = on_fake.tenant("job", 40, holds=4)
    on_fake.daemon.kill()
    on_fake.daemon.wait()
    (on_fake.folder / "used").write_text(str(CARD))
    on_fake.start(pool=None)
    on_fake.shows("job", quota=40, resident=4)
    job.end()


def test_a_quota_that_one_daemon_cut_is_whole_under_the_next(on_cpu):
    job = on_cpu.start().tenant("job", 40, holds=40)
    for pool, quota in ((16, 16), (64, 40)):
        on_cpu.daemon.kill()
        on_cpu.daemon.wait()
        on_cpu.start(pool=f"{pool}MiB").shows("job", quota=quota, resident=quota)
    job.end()


def test_a_tenant_on_a_slow_link_is_not_stuck_while_its_pages_return(on_fake):
    job = on_fake.start().tenant("job", 64, holds=64)
    on_fake.change(SuspendRequest("job"))
    delay = "setattr(w.cuda.fake('copying_us', __import__('ctypes').c_long), 'value', {})"
    job(delay.format(120_000))
    on_fake.change(ResumeRequest("job"))
    states = set()

    def is_back():
        tenant = on_fake.tenants()["job"]
        states.add(tenant["state"])
        return not tenant["spilled_bytes"]

    eventually(is_back)
    assert "stuck" not in states
    job(delay.format(0))
    job.end()


def test_a_suspended_tenant_that_the_next_daemon_will_not_have_goes_on(on_fake):
    on_fake.start()
    job = on_fake.tenant("job", 8, holds=8, works=True)
    on_fake.change(SuspendRequest("job"))
    on_fake.daemon.kill()
    on_fake.daemon.wait()
    on_fake.start(devices="1")
    job.goes_on()
    job.end()
