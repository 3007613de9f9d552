"""This compares the CPU back end with accelerate's disk offload, in the same memory.

Usage: sudo python benchmarks/cpu.py [--model NAME] [--budget-mib N]

A control group bounds each run, page cache included, so this needs the right to make one. The
limit is the budget, plus the anonymous memory of a run where all fits, plus 32 MiB.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

MIB = 1 << 20
TOKENS = 32
ROUNDS = 3


def contend(how: str, name: str, budget: int) -> dict[str, Any]:
    """Make one run. It has a process of its own."""
    import torch
    import transformers

    import overspill

    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
        auto = transformers.AutoModelForCausalLM
        if how == "overspill":
            model = overspill.load(name, budget, device="cpu")
        elif how == "accelerate":
            limits = {"max_memory": {"cpu": budget}, "offload_folder": folder}
            model = auto.from_pretrained(name, device_map="auto", **limits)
        else:
            model = auto.from_pretrained(name)
        times = []

        def clock(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter())
            return scores

        lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        prompt = torch.arange(100, 116)[None]
        output = model.generate(prompt, do_sample=False, logits_processor=[clock], **lengths)
    anonymous = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]
    return {
        "tokens_per_second": 1 / statistics.median(b - a for a, b in pairwise(times)),
        "tokens": output.tolist(),
        "anonymous_bytes": int(anonymous) * 1024,
    }


@contextmanager
def memory_limit(nbytes: int) -> Iterator[Path]:
    """Yield the file that a process writes its id to, to come under the limit."""
    groups = dict(row.split(":", 2)[1:] for row in Path("/proc/self/cgroup").read_text().split())
    if "memory" in groups:
        parent, limit = Path("/sys/fs/cgroup/memory" + groups["memory"]), "memory.limit_in_bytes"
    else:  # in version 2, a group that has processes cannot limit groups below it
        parent, limit = Path("/sys/fs/cgroup" + groups[""]).parent, "memory.max"
    group = parent / f"overspill-benchmark-{os.getpid()}"
    try:
        group.mkdir()
    except OSError as error:
        sys.exit(f"Cannot make the control group {group}: {error.strerror}. Run this as root.")
    try:
        (group / limit).write_text(str(nbytes))
        yield group / "cgroup.procs"
    finally:
        group.rmdir()


def forget_checkpoint(name: str) -> None:
    """Drop it from the page cache, where it would not count against the limit."""
    from overspill.torch.loading.checkpoint import ModelCheckpoint

    for shard in ModelCheckpoint(name).shards:
        with shard.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(how: str, members: Path | None = None) -> dict[str, Any]:
    output = subprocess.check_output(
        [sys.executable, *sys.argv, "--contender", how],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        preexec_fn=members and (lambda: members.write_text("0")),
    )
    return json.loads(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget-mib", type=int, default=128)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    budget = arguments.budget_mib * MIB
    if arguments.contender:
        print(json.dumps(contend(arguments.contender, arguments.model, budget)))
        return

    resident = run("resident")
    limit = resident["anonymous_bytes"] + budget + 32 * MIB
    runs: dict[str, list[dict[str, Any]]] = {"resident": [resident]}
    for how in ("overspill", "accelerate") * ROUNDS:
        forget_checkpoint(arguments.model)
        with memory_limit(limit) as members:
            runs.setdefault(how, []).append(run(how, members))
    print(f"{arguments.model}, budget {budget // MIB} MiB, limit {limit // MIB} MiB")
    for how, results in runs.items():
        speeds = sorted(result["tokens_per_second"] for result in results)
        same = all(result["tokens"] == resident["tokens"] for result in results)
        spread = f"({speeds[0]:.1f} to {speeds[-1]:.1f})"
        print(f"{how:12}{statistics.median(speeds):6.1f} tokens/s {spread}, same tokens: {same}")


if __name__ == "__main__":
    main()
