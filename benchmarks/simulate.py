"""Seconds for `overspill simulate` to replay a million requests, start-up included.

Usage: python benchmarks/simulate.py
"""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from overspill.diagnostics.simulate.scenario import Policy
from overspill.diagnostics.trace.file import write
from overspill.diagnostics.trace.model import Buffer, Space, Trace, Use

REQUESTS = 1_000_000
TARGET_SECONDS = 10
FEW_FRAMES, MANY_FRAMES = 1_000, 500_000
PAGE = 2 << 20


def listed(path: Path, pages: list[int]) -> Path:
    path.write_text("".join(f"{page}\n" for page in pages))
    return path


def recorded(path: Path, pages_each: int) -> Path:
    """Sweeps over a model's 250 weights."""
    size = pages_each * PAGE
    buffers = [Buffer(f"weight {index}", index * size, size, PAGE) for index in range(250)]
    uses = [Use(n % 250, 0, size, time_ns=1000 * n) for n in range(REQUESTS // pages_each)]
    write(Trace([Space(1, "cuda:0", None, buffers, uses)]), path)
    return path


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(path: Path, options: str) -> None:
    command = [sys.executable, "-m", "overspill", "simulate", path, "--json", *options.split()]
    cpu, wall = children_seconds(), time.perf_counter()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    cpu, wall = children_seconds() - cpu, time.perf_counter() - wall
    assert json.loads(output)["requests"] == REQUESTS
    verdict = "met" if cpu < TARGET_SECONDS else "MISSED"
    print(f"{cpu:5.1f} {wall:5.1f}  {verdict:7}{path.name} {options}", flush=True)


def main(folder: Path) -> None:
    draw = random.Random(0)
    pages = [draw.randrange(REQUESTS) for _ in range(REQUESTS)]
    scattered = listed(folder / "random", pages)
    sweep = listed(folder / "sweep", [request % 600_000 for request in range(REQUESTS)])
    print(f"  CPU  Wall  The target is {TARGET_SECONDS} s of CPU time")
    for policy in Policy:
        for path, frames in (scattered, FEW_FRAMES), (scattered, MANY_FRAMES), (sweep, MANY_FRAMES):
            measure(path, f"--policy {policy} --frames {frames}")
    for pager in ("faults", "ats-numa"):
        measure(scattered, f"--pager {pager} --page-size 4KiB --frames {MANY_FRAMES}")
    for copies in (2, 250):
        part = listed(folder / "random-part", pages[: REQUESTS // copies])
        measure(part, f"--copies {copies} --frames {MANY_FRAMES}")
    for pages_each in (16, 1):
        path = recorded(folder / f"recorded-{pages_each}-a-use", pages_each)
        measure(path, f"--frames {100 * pages_each}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
