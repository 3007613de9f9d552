"""This script times `overspill simulate` on a million requests, start-up included.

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

from overspill.diagnostics.simulate.scenario import EvictionName
from overspill.diagnostics.trace.file import dump
from overspill.diagnostics.trace.model import SpaceTrace, Trace, TracedBuffer, TraceEvent

REQUESTS = 1_000_000
FEW_FRAMES, MANY_FRAMES = 1_000, 500_000
PAGE = 2 << 20


def listed(path: Path, pages: list[int]) -> Path:
    path.write_text("".join(f"{page}\n" for page in pages))
    return path


def recorded(path: Path, pages_each: int) -> Path:
    """Write a trace of sweeps over a model's 250 weights."""
    size = pages_each * PAGE
    buffers = [TracedBuffer(f"weight {index}", index * size, size, PAGE) for index in range(250)]
    uses = [
        TraceEvent(n % 250, 0, size, 1000 * n, name=buffers[n % 250].name)
        for n in range(REQUESTS // pages_each)
    ]
    with path.open("w") as file:
        dump(Trace([SpaceTrace(1, "cuda:0", None, buffers, uses)]), file)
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
    print(f"{cpu:5.1f} {wall:5.1f}  {path.name} {options}", flush=True)


def main(folder: Path) -> None:
    draw = random.Random(0)
    pages = [draw.randrange(REQUESTS) for _ in range(REQUESTS)]
    scattered = listed(folder / "random", pages)
    sweep = listed(folder / "sweep", [request % 600_000 for request in range(REQUESTS)])
    print("  CPU  Wall  Case")
    for policy in EvictionName:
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
