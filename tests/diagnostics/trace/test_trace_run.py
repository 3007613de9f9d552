"""These tests check `overspill run --trace` and NVTX. The fake driver's times mean nothing."""

import inspect
import json
import signal
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import pytest

from overspill import cli
from overspill.diagnostics.simulate.workload import recorded_workloads
from overspill.diagnostics.trace.file import read
from overspill.diagnostics.trace.model import TraceTier
from overspill.diagnostics.trace.recording import nvtx_library
from overspill.diagnostics.trace.report.advice import Advisor, Remedy
from overspill.diagnostics.trace.report.costs import SpaceCosts
from overspill.memory.tracing import NameKind, UseFlags
from tests.support.backends import CC
from tests.support.driver_api import MIB, Cuda, eventually
from tests.support.running import HERE, OVERSPILL, script_of


def traced(runner, command, *options):
    journals = runner.folder / "journals"
    journals.mkdir()
    runner.environment["TMPDIR"] = str(journals)
    done = runner.plain([*OVERSPILL, "run", "--trace", "t.json", *options, "--", *command])
    assert not list(journals.glob("overspill-journal-*"))
    return done, read(runner.folder / "t.json")


def remedies_in(space):
    return {finding.title: finding.remedy for finding in Advisor(SpaceCosts(space)).findings(10)}


@pytest.fixture(scope="module")
def listener(tmp_path_factory):
    library = tmp_path_factory.mktemp("nvtx") / "listener.so"
    headers = Path(nvtx_library()).parent.parent / "include"
    source = Path(__file__).with_name("nvtx_listener.c")
    flags = ["-D_GNU_SOURCE", "-shared", "-fPIC", "-isystem", headers]
    subprocess.run([*CC, *flags, source, "-o", library], check=True)
    return {"NVTX_INJECTION64_PATH": str(library)}


def test_an_unmodified_program_that_is_killed_leaves_its_uses_and_moves(on_cuda):
    def program(cuda):
        import os
        import time

        cuda.allocate(8 * MIB)
        hot = cuda.allocate(4 * MIB)
        eventually(
            lambda: not (cuda.is_spilled(hot) or cuda.is_spilled(hot + 3 * MIB)),
            lambda: (cuda.add(hot, 64), cuda.cuCtxSynchronize(), time.sleep(0.01)),
        )
        for _ in range(20):
            cuda.add(hot, 64)
            cuda.cuCtxSynchronize()
        os.kill(os.getpid(), 9)

    done, trace = traced(on_cuda, script_of(program), "--budget", "8MiB", "--stats", "s.json")
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert done.stderr.endswith("; the trace is in t.json\n")
    (space,) = trace.spaces
    (gpu,) = json.loads((on_cuda.folder / "s.json").read_text())["processes"][0]["gpus"]
    assert (space.device, space.budget, trace.truncated) == ("cuda:0", 8 * MIB, False)
    assert {(use.buffer, use.size, use.how) for use in space.uses} == {
        (1, 4 * MIB, UseFlags.GUESSED)
    }
    assert space.uses[0].spilled == 4 * MIB
    promoted = [move for move in space.moves if move.tier is TraceTier.FAST]
    assert {move.buffer for move in promoted} == {1}
    assert sum(move.size for move in promoted) == gpu["promoted_bytes"] == 4 * MIB
    assert space.pauses


def arrays():
    import sys

    import overspill

    space = overspill.Space("8MiB", device=sys.argv[1])
    cuda = None if space.device == "cpu" else Cuda().start()

    def work(array):
        if cuda:
            cuda.add(array.address, 64)
            cuda.cuCtxSynchronize()

    left, right = (space.array(6 * MIB, "uint8", name=name) for name in ("left", "right"))
    for array in (left, right) * 3:
        with space.use(writes=array):
            work(array)
    for chunk in space.array(12 * MIB, "uint8", name="swept").chunks(MIB):
        work(chunk)
    with space.use(reads=space.array(12 * MIB, "uint8", name="<large>")):
        pass


PRELUDE = f"import sys; sys.path.append({str(HERE)!r})\nfrom driver_api import MIB, Cuda\n"
ARRAYS = [sys.executable, "-c", f"{PRELUDE}{inspect.getsource(arrays)}arrays()"]
"""Unlike `script_of`'s commands, it starts with no driver."""


def check_arrays(runner, device, listener):
    runner.environment |= listener
    done, trace = traced(runner, [*ARRAYS, device])
    assert done.returncode == 0, done.stderr
    assert device == "cpu" or "run itself spilled nothing" in done.stderr
    (space,) = trace.spaces
    assert space.title.startswith(f"arrays on {device}")
    assert [use.name for use in space.uses] == ["left", "right"] * 3 + ["swept"] * 12 + ["<large>"]
    assert {fetch.name for fetch in space.fetches} == {"swept"}
    remedies = remedies_in(space)
    assert (remedies["left"], remedies["<large>"]) == (Remedy.EVICTED, Remedy.CHUNKS)
    (workload,) = recorded_workloads(trace, "t.json", 2 * MIB)
    assert len(workload.requests) == 6 * 3 + 12 + 6

    ranges = done.stdout.splitlines()
    depths = list(accumulate(-1 if line == "pop" else 1 for line in ranges))
    assert (min(depths), depths[-1]) == (0, 0)
    assert ranges.count("push overspill: use the array 'left'") == 3
    assert "push overspill: move" in ranges
    return space, ranges


def test_arrays_on_the_cpu(here, listener):
    _, ranges = check_arrays(here, "cpu", listener)
    assert {"push overspill: fetch", "push overspill: wait for a slot"} <= set(ranges)


def test_arrays_on_a_gpu(on_cuda, listener):
    space, _ = check_arrays(on_cuda, "cuda:0", listener)
    assert space.names["a sweep's slots"][0] is NameKind.SCRATCH
    assert sum(send.crossed for send in space.sends) == sum(f.crossed for f in space.fetches) > 0


def test_without_a_trace_there_are_no_ranges(here, listener):
    source = "from overspill.memory import tracing as t; t.enter_use('x'); print(t.is_on())"
    done = here.plain([sys.executable, "-c", source], env=here.environment | listener)
    assert done.stdout == "False\n"


def test_a_trace_that_cannot_be_written_leaves_the_status_alone(here):
    done = here.plain([*OVERSPILL, "run", "--trace", "/dev/full", "sh", "-c", "exit 3"])
    assert done.returncode == 3
    assert "could not be written to /dev/full: No space left" in done.stderr


def test_a_program_that_does_not_start_leaves_no_file(here):
    done = here.plain([*OVERSPILL, "run", "--trace", "t.json", "./missing"])
    assert done.returncode == 127
    assert not (here.folder / "t.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--trace", "no/t.json"], "Cannot write the trace"),
        (["--trace", "./train.py"], "which the command names too"),
        (["--trace", "old.json"], "remove the file"),
        (["--trace", "new.json", "--stats", "new.json"], "the same file"),
    ],
)
def test_a_wrong_file_is_refused_first(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name in ("old.json", "train.py"):
        (tmp_path / name).write_text("mine")
    monkeypatch.setattr("overspill.launcher.run.launch", None)
    monkeypatch.setattr(sys, "argv", ["overspill", "run", *arguments, "python", "train.py"])
    with pytest.raises(SystemExit) as end:
        cli.main()
    assert end.value.code == 2
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"] * 2


@pytest.mark.gpu
def test_pytorch_s_weights_are_named_and_their_fetches_timed(here):
    def program(_):
        import torch

        layers = (torch.nn.Linear(4096, 4096, bias=False, device="cuda") for _ in range(12))
        model, x = torch.nn.Sequential(*layers), torch.ones(8, 4096, device="cuda")
        with torch.no_grad():
            for _ in range(12):
                model(x)
        torch.cuda.synchronize()

    options = ["--budget", "512MiB", "--no-pack"]
    done, trace = traced(here, script_of(program, start=False), *options)
    assert done.returncode == 0, done.stderr
    space = max(trace.spaces, key=lambda space: len(space.uses))
    assert {f"{layer}.weight" for layer in range(12)} <= {use.name for use in space.uses}
    assert any(UseFlags.GUESSED in use.how for use in space.uses)
    assert 1e9 < SpaceCosts(space).link_speed < 1e12
    assert SpaceCosts(space).is_speed_measured
    assert Remedy.STAGED in {finding.remedy for finding in Advisor(SpaceCosts(space)).findings(10)}
