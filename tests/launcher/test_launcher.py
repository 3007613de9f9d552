"""A program behaves under `overspill run` as it does alone."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.driver_api import MIB, eventually
from tests.support.running import OVERSPILL, Runner, script_of

RUN = [*OVERSPILL, "run"]
COUNT_SIGNALS = """
import signal, sys
number, count = int(sys.argv[1]), 0
signal.pthread_sigmask(signal.SIG_BLOCK, [number])
print("ready", flush=True)
while signal.sigtimedwait([number], 1 if count else 60):
    count += 1
print("received", count)
"""


@contextmanager
def started(runner, *command, **options):
    options = {"env": runner.environment, "text": True, "process_group": 0} | options
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*RUN, "--", *command], **pipes, **options) as launcher:
        try:
            yield launcher
        finally:
            launcher.kill()


@pytest.mark.parametrize(
    ("script", "status"),
    [("exit 0", 0), ("exit 42", 42), ("kill -TERM $$", -15), ("kill -KILL $$", -9)],
)
def test_the_exit_status_is_the_programs(run_on_fake, script, status):
    done = run_on_fake.plain([*RUN, "sh", "-c", script])
    assert done.returncode == status
    assert done.stderr == "overspill: nothing spilled: no GPU memory was paged\n"


def test_arguments_input_and_descriptors_arrive_untouched(run_on_fake):
    words = ["--budget", "--help", "--", "a b", "", "$HOME", "\x1b[31m", "é"]
    near, far = os.pipe()
    script = (
        f"import json, os, sys; os.write({far}, b'x'); print(json.dumps([sys.argv[1:], input()]))"
    )
    command = [*RUN, "--budget", "1GiB", sys.executable, "-c", script, *words]
    done = run_on_fake.plain(command, input="typed\n", pass_fds=[far])
    assert json.loads(done.stdout) == [words, "typed"]
    assert os.read(near, 1) == b"x"


def test_signal_settings_are_inherited_as_they_were(run_on_fake):
    def settings(*launcher):
        return run_on_fake.plain(["nohup", *launcher, "grep", "^Sig[BI]", "/proc/self/status"])

    def masks(done):  # the C library keeps 32 and 33 for itself
        return [int(line.split()[1], 16) & ~(3 << 31) for line in done.stdout.splitlines()]

    assert masks(settings(*RUN)) == masks(settings()) != []


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_arrives_exactly_once(run_on_fake, send, number):
    with started(run_on_fake, sys.executable, "-c", COUNT_SIGNALS, str(int(number))) as launcher:
        assert launcher.stdout.readline() == "ready\n"
        send(launcher.pid, number)
        assert launcher.stdout.read() == "received 1\n"
        assert launcher.wait() == 0


def test_the_terminal_is_the_programs_and_ctrl_c_arrives_once(run_on_fake):
    script = "import os; assert os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp()" + COUNT_SIGNALS
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", *RUN, sys.executable, "-c", script, "2"]
    options = {"stdin": theirs, "stdout": subprocess.PIPE, "env": run_on_fake.environment}
    with subprocess.Popen(command, **options) as launcher:
        assert launcher.stdout.readline() == b"ready\n"
        os.write(ours, b"\x03")
        assert launcher.stdout.read() == b"received 1\n"
    assert launcher.returncode == 0


def test_a_stopped_job_is_seen_to_stop_and_goes_on(run_on_fake):
    with started(run_on_fake, "sh", "-c", "echo ready; read line; echo $line") as launcher:
        assert launcher.stdout.readline() == "ready\n"
        os.killpg(launcher.pid, signal.SIGTSTP)
        assert os.WSTOPSIG(os.waitpid(launcher.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
        os.killpg(launcher.pid, signal.SIGCONT)
        assert launcher.communicate("more\n")[0] == "more\n"


def test_a_closed_output_is_closed(run_on_fake):
    with started(run_on_fake, "sh", "-c", "exec >&-; read line") as launcher:
        assert launcher.stdout.read() == ""
        launcher.stdin.close()
        assert launcher.wait() == 1


def test_the_program_outlives_the_launcher(run_on_fake):
    def program(cuda):
        import os

        launcher, first = os.getppid(), cuda.allocate(8 * MIB, 1)
        print("ready", flush=True)
        while os.getppid() == launcher:
            cuda.add(first, 64, 0)
        second = cuda.allocate(8 * MIB, 2)
        time.sleep(0.3)
        right = cuda.holds(first, 8 * MIB, 1) and cuda.holds(second, 8 * MIB, 2)
        print(right, cuda.account().peak_fast_bytes // MIB)

    with started(
        run_on_fake, "env", f"_OVERSPILL_BUDGET={4 * MIB}", *script_of(program)
    ) as launcher:
        assert launcher.stdout.readline() == "ready\n"
        launcher.kill()
        assert launcher.stdout.read() == "True 4\n"


def test_children_are_paged_and_counted_however_they_end(run):
    def program(cuda):
        import os
        import signal
        import subprocess
        import sys

        if not (early := os.fork()):  # before CUDA starts, so it can use it
            cuda.start().allocate(8 * MIB)
            os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(early, 0)
        array = cuda.start().allocate(10 * MIB, 3)
        if not (late := os.fork()):
            os._exit(0)
        assert os.waitpid(late, 0)[1] == 0
        child = f"from driver_api import *; Cuda().start().allocate({12 * MIB})"
        subprocess.run([sys.executable, "-c", child], cwd=sys.path[-1], check=True)
        assert cuda.holds(array, 10 * MIB, 3)

    outcome = run(program, "--budget", "4MiB", start=False)
    assert [gpu["peak_spilled_bytes"] // MIB for gpu in outcome.gpus] == [4, 6, 8]
    assert "18 MiB of 30 MiB spilled to host RAM, in 3 processes" in outcome.stderr


def test_an_inner_run_has_its_own_budget(run_on_fake):
    def program(cuda):
        cuda.allocate(16 * MIB)

    outcome = run_on_fake([*RUN, "--budget", "6MiB", *script_of(program)], "--budget", "2MiB")
    assert outcome.stderr.startswith("overspill: 10 MiB of 16 MiB spilled")


def test_a_users_own_sitecustomize_still_runs(run_on_fake, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/sitecustomize.py").write_text("print('customized')\nMARK = 7")
    command = [
        sys.executable,
        "-c",
        "import sys, sitecustomize; print(sitecustomize.MARK, sys.path)",
    ]
    run_on_fake.environment["PYTHONPATH"] = str(tmp_path / "mine")
    alone = run_on_fake.plain(command).stdout
    assert alone.startswith("customized\n7 ")
    assert run_on_fake(command).stdout == "customized\n" + alone  # the launcher is Python too


def test_a_script_with_no_interpreter_line_runs_as_in_a_shell(run_on_fake, tmp_path):
    (tmp_path / "job").write_text('echo "$1"')
    assert run_on_fake.plain([*RUN, "./job"]).returncode == 126
    (tmp_path / "job").chmod(0o700)
    assert run_on_fake.plain([*RUN, "./job", "a b"]).stdout == "a b\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["no-such\x1bprogram"], 127, "cannot run 'no-such\\x1bprogram'"),
        ([""], 127, "cannot run ''"),
        (["--budget", "8", "touch", "ran"], 2, "with its unit"),
        (["--budget", "1,5GB", "touch", "ran"], 2, "ambiguous"),
        (["--host-limit", "lots", "touch", "ran"], 2, "host limit"),
        (["--stats", "missing/stats.json", "touch", "ran"], 2, "Cannot write the stats"),
        ([], 2, "Missing argument"),
    ],
)
def test_a_wrong_call_is_explained_and_runs_nothing(run_on_fake, arguments, status, message):
    done = run_on_fake.plain([*RUN, *arguments])
    assert done.returncode == status
    assert message in done.stderr
    assert not (run_on_fake.folder / "ran").exists()


def test_the_stats_replace_a_file_but_follow_the_programs_output(run_on_fake, tmp_path):
    run_on_fake.plain([*RUN, "--stats", "old.json", "true", "x" * 5000])
    run_on_fake.plain([*RUN, "--stats", "old.json", "false"])
    assert json.loads((tmp_path / "old.json").read_text())["exit_code"] == 1
    run_on_fake.plain(
        ["sh", "-c", '"$@" > log', "sh", *RUN, "--stats", "/dev/stdout", "echo", "hi"]
    )
    assert (tmp_path / "log").read_text().startswith("hi\n{")


@pytest.mark.parametrize("cache", ["with space", "with:colon", "open to all"])
def test_a_cache_folder_that_cannot_be_used_is_passed_over(run_on_fake, tmp_path, cache):
    if cache == "open to all":
        (tmp_path / "open/overspill").mkdir(parents=True)
        (tmp_path / "open/overspill").chmod(0o777)
        cache = "open"
    run_on_fake.environment |= {"XDG_CACHE_HOME": str(tmp_path / cache), "TMPDIR": str(tmp_path)}
    preloaded = run_on_fake(["printenv", "LD_PRELOAD"]).stdout
    assert preloaded.startswith(f"{tmp_path}/overspill-{os.geteuid()}/")


with_and_without_sigchld = pytest.mark.parametrize(
    "start", [RUN, ["bash", "-c", "trap '' CHLD; exec \"$@\"", "-", *RUN]], ids=["with", "without"]
)


@with_and_without_sigchld
def test_without_a_driver_the_program_runs_as_it_is(tmp_path, start):
    (tmp_path / "libcuda.so.1").write_text("not a library")
    done = Runner(tmp_path, tmp_path / "libcuda.so.1").plain([*start, "printenv", "LD_PRELOAD"])
    assert (done.returncode, done.stdout) == (1, "")
    assert "no NVIDIA driver" in done.stderr


@with_and_without_sigchld
def test_an_old_driver_is_refused(tmp_path, old_fake_driver, start):
    done = Runner(tmp_path, old_fake_driver).plain([*start, "true"])
    assert done.returncode == 1
    assert "driver 555 or newer" in done.stderr


def test_the_launcher_leaves_no_process_behind(run_on_fake):
    with started(run_on_fake, "sh", "-c", "echo ready; read line") as launcher:
        assert launcher.stdout.readline() == "ready\n"
        children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children")
        if not children.exists():
            pytest.skip("this kernel does not list a process's children")
        eventually(lambda: len(children.read_text().split()) == 2)
        pids = children.read_text().split()
        launcher.communicate("\n")
    assert not any(Path("/proc", pid).exists() for pid in pids)
