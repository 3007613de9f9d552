"""These tests cover `overspill.enable`, as a notebook uses it."""

import sys

from tests.support.running import HERE

PRELUDE = f"""
import subprocess, sys, overspill
sys.path.append({str(HERE)!r})
from driver_api import *
"""


def python(script):
    return [sys.executable, "-c", PRELUDE + script]


def test_it_pages_this_process_and_its_children(run):
    done = run.plain(
        python("""
overspill.enable("8MiB")
overspill.enable(budget="8 MiB")  # the cell is run again
cuda = Cuda().start()
cold, hot = cuda.allocate(8 * MIB, 1), cuda.allocate(8 * MIB, 2)
def use_hot():
    cuda.add(hot, 64, 0)
    cuda.cuCtxSynchronize()  # the fake's queue has no bound, and would outgrow any drain
eventually(lambda: not cuda.is_spilled(hot), use_hot)
print(cuda.holds(cold, 8 * MIB, 1), cuda.holds(hot, 8 * MIB, 2), cuda.account().peak_fast_bytes)
child = "from driver_api import *; c = Cuda().start(); c.allocate(10 * MIB); "
child += "print(c.account().spilled_bytes)"
print(subprocess.check_output([sys.executable, "-c", child], cwd=sys.path[-1], text=True))
""")
    )
    assert done.stdout.split() == ["True", "True", str(8 << 20), str(2 << 20)], done.stderr


def test_it_says_when_it_is_too_late(run):
    stderr = run.plain(python("Cuda().start(); overspill.enable()")).stderr
    assert "OverspillError: It is too late" in stderr
    assert "Restart" in stderr


def test_its_settings_cannot_change(run_on_fake):
    stderr = run_on_fake.plain(python("overspill.enable('1GiB'); overspill.enable('2GiB')")).stderr
    assert "already called with other settings" in stderr


def test_under_overspill_run_it_gives_way(run_on_fake):
    script = "overspill.enable('1GiB'); Cuda().start().allocate(8 * MIB)"
    outcome = run_on_fake(python(script), "--budget", "2MiB")
    assert "paged already" in outcome.stderr
    assert outcome.gpu["budget_bytes"] == 2 << 20
