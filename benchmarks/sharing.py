"""This benchmark runs jobs that share one GPU under `overspill daemon`, as real processes.

Usage: python benchmarks/sharing.py [neighbours] [link] [lender] [servers] [training]

`servers` pins 64 GB of RAM.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from shared import GIB, free_memory, judge, link_speed

from overspill.quota.client import DaemonClient
from overspill.quota.messages import (
    DoneReply,
    ResumeRequest,
    StatusReply,
    StatusRequest,
    SuspendRequest,
)

OVERSPILL = [sys.executable, "-m", "overspill"]
JOB = [sys.executable, str(Path(__file__).with_name("sharing_jobs.py"))]
TRAINING_STEPS = 250


@contextmanager
def daemon(pool: int, policy: str = "lend") -> Iterator[None]:
    options = ["--pool", str(pool), "--policy", policy, "--device", "0", "--metrics", "off"]
    with subprocess.Popen([*OVERSPILL, "daemon", *options], stderr=subprocess.PIPE) as process:
        process.stderr.readline()
        try:
            yield
        finally:
            process.terminate()


class Job:
    def __init__(self, name: str | None = None, quota: int = 0) -> None:
        """Start a job. With no name, it runs without Overspill."""
        run = [*OVERSPILL, "run", "--name", name, "--quota", str(quota), "--"] if name else []
        self.name = name
        self._process = subprocess.Popen([*run, *JOB], stdin=-1, stdout=-1, text=True)

    def __call__(self, *call: object) -> Any:
        self.tell(*call)
        return self.answer()

    def tell(self, *call: object) -> None:
        print(json.dumps(call), file=self._process.stdin, flush=True)

    def answer(self) -> Any:
        return json.loads(self._process.stdout.readline())

    def figure(self, key: str) -> Any:
        return next(tenant[key] for tenant in tenants() if tenant["name"] == self.name)


def together(jobs: list[Job], *call: object) -> list[Any]:
    for job in jobs:
        job.tell(*call)
    return [job.answer() for job in jobs]


def end(*jobs: Job) -> None:
    for job in jobs:
        job._process.stdin.close()
    for job in jobs:
        job._process.wait()


def ask(request: Any, expected: Any = DoneReply) -> Any:
    with DaemonClient() as client:
        return client.ask(request, expected)


def tenants() -> list[dict[str, Any]]:
    return ask(StatusRequest(), StatusReply).status["tenants"]


def traffic() -> int:
    time.sleep(0.15)  # The counters arrive meanwhile.
    return sum(tenant["traffic_bytes"] for tenant in tenants())


def rates(jobs: list[Job], seconds: float = 2.5) -> list[float]:
    """Return the bytes that each job sweeps in a second."""
    before = together(jobs, "progress")
    time.sleep(seconds)
    after = together(jobs, "progress")
    return [(b[1] - a[1]) / (b[0] - a[0]) for a, b in zip(before, after, strict=True)]


def neighbours(*_: float) -> None:
    """The tenants stay, and rejoin a daemon with each policy."""
    with daemon(8 * GIB):
        jobs = small, large = [Job("small", 2 * GIB), Job("large", 5 * GIB)]
        small("hold", 3 * GIB // 2), large("hold", 4 * GIB), together(jobs, "start")
        (beside_one_that_fits, _) = rates(jobs)
        large("stop"), large("hold", 16 * GIB), large("start")
    print(f"small, beside a neighbour that fits: {beside_one_that_fits / 1e9:.0f} GB/s")
    for policy in ("strict", "lend", "lru"):
        with daemon(8 * GIB, policy):
            time.sleep(2)
            (rate, _), moved = rates(jobs), small.figure("traffic_bytes")
        print(
            f"  beside a sweep, {policy}: {rate / 1e9:.0f} GB/s; {moved / 1e9:.1f} GB of it moved"
        )
        if policy != "lru":
            ratio = rate / beside_one_that_fits
            judge(f"Small tenant under {policy}", ratio, "at least 0.9", ratio >= 0.9 and not moved)
    end(*jobs)


def link(one_way: float, _: float) -> None:
    with daemon(8 * GIB):
        jobs = [Job("a", 4 * GIB), Job("b", 4 * GIB)]
        together(jobs, "hold", 12 * GIB), together(jobs, "start"), time.sleep(1)
        for job, rate in zip(jobs, rates(jobs, 5), strict=True):
            share = rate * job.figure("spilled_bytes") / (12 * GIB) / one_way
            judge(f"Tenant {job.name}'s share of the link", share, "at least 0.4", share >= 0.4)
        end(*jobs)


def lender(_: float, both_ways: float) -> None:
    size, slack = 8 * GIB, GIB // 8
    with daemon(2 * (size + slack)):
        lender, borrower = Job("lender", size + slack), Job("borrower", size + slack)
        lender("ready"), borrower("hold", 2 * size), borrower("start")
        print(f"lender allocates and fills 8 GiB: {lender('hold', size) * 1e3:.0f} ms")
        ratios = []
        for _ in range(5):
            start, finish = lender("sweep")
            sweep = finish - start
            ask(SuspendRequest("lender"))
            while borrower.figure("spilled_bytes"):
                time.sleep(0.05)
            lender.tell("sweep")
            before, start = traffic(), time.monotonic()
            ask(ResumeRequest("lender"))
            seconds, moved = lender.answer()[1] - start, traffic() - before
            assert not lender.figure("spilled_bytes")
            ratios.append(seconds / (moved / both_ways))
            print(f"  resumed: {seconds * 1e3:.0f} ms with a sweep of {sweep * 1e3:.0f}", end="")
            print(f", {moved / 1e9:.1f} GB moved")
        ratio = statistics.median(ratios)
        judge("Taking back / the link's time", ratio, "at most 1.4", ratio <= 1.4)
        end(lender, borrower)


def servers(_: float, both_ways: float) -> None:
    start, cold = time.monotonic(), Job()
    cold("prepare"), cold("load")
    expected, seconds = cold("first_token")[1], time.monotonic() - start
    resident = min(cold("first_token")[0] for _ in range(5))
    print(f"first token: {resident * 1e3:.0f} ms resident; cold, with no disk, {seconds:.1f} s")
    end(cold)
    with daemon(24 * GIB):
        jobs = [Job(f"server {number}") for number in range(4)]
        together(jobs, "prepare")
        for job in jobs:
            job("load"), job("first_token")
        for job in jobs:
            job("first_token")
        before, answers = traffic(), [job("first_token") for job in jobs * 3]
        moved = (traffic() - before) / len(answers)
    print("  in turn, ms:", *(f"{seconds * 1e3:.0f}" for seconds, _ in answers))
    mean = statistics.mean(seconds for seconds, _ in answers)
    same = all(digest == expected for _, digest in answers)
    print(f"  mean {mean * 1e3:.0f} ms, {moved / 1e9:.1f} GB a switch, same bits: {same}")
    ratio = (mean - resident) / (moved / both_ways)
    judge("A switch / the link's time", ratio, "at most 1.4", ratio <= 1.4)
    end(*jobs)


def print_steps(marks: list[float]) -> float:
    """Sum the steps, except the first, which makes the model, and long ones that waited."""
    first, *others = (end - start for start, end in itertools.pairwise(marks))
    usual = statistics.median(others)
    long = [seconds for seconds in others if seconds > 3 * usual]
    print(f"  first step {first:.1f} s; median {usual * 1e3:.1f} ms; long ones, in s:", end="")
    print("", *(f"{seconds:.1f}" for seconds in long))
    return sum(others) - sum(long)


def train_alone() -> dict[str, Any]:
    plain = Job()
    plain("prepare")
    result = plain("train", TRAINING_STEPS)
    end(plain)
    seconds = result["marks"][-1] - result["marks"][0]
    print(f"one job alone, without Overspill: {seconds:.1f} s, in {result['need'] / 1e9:.1f} GB")
    print_steps(result["marks"])
    return result | {"seconds": seconds}


def training(*_: float) -> None:
    """A step's time follows the host's load, so one job runs alone before, and one after."""
    before = train_alone()
    pool = int(before["need"] / 0.7)
    with daemon(pool):
        jobs = [Job(name, pool // 2) for name in "ab"]
        together(jobs, "prepare")
        results = together(jobs, "train", TRAINING_STEPS)
        moved = traffic()
        end(*jobs)
    marks = [mark for result in results for mark in result["marks"]]
    both = max(marks) - min(marks)
    same = all(result["losses"] == before["losses"] for result in results)
    print(f"both, with half of the pool as each one's quota: {both:.1f} s; same losses: {same}")
    stepping = sum(print_steps(result["marks"]) for result in results)
    print(f"  moved {moved / 1e9:.1f} GB; {both - stepping:.1f} s were outside the usual steps")
    ratio = both / (before["seconds"] + train_alone()["seconds"])
    judge("Together / one after the other", ratio, "at most 1.15", ratio <= 1.15 and same)


def main() -> None:
    works = {work.__name__: work for work in (neighbours, link, lender, servers, training)}
    speeds = link_speed(), link_speed(both_ways=True)
    free_memory()
    print(f"{torch.cuda.get_device_name()}, random weights")
    print(f"link {speeds[0] / 1e9:.1f} GB/s, and {speeds[1] / 1e9:.1f} both ways at once")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OVERSPILL_SOCKET"] = f"{folder}/daemon.sock"
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        for name in sys.argv[1:] or works:
            works[name](*speeds)


if __name__ == "__main__":
    main()
