"""Is a control group, and so a pod's memory limit, charged for spilled pages?

    python scripts/spill_accounting.py [--size 1GiB] [--gpu 0]

It watches this process's group while it holds ordinary memory, which shows that the counter works,
and then as many spilled pages. It needs a GPU, and neither root nor Kubernetes. The exit status is
0 if there is an answer.
"""

import argparse
import contextlib
import mmap
import statistics
import sys
from pathlib import Path

from overspill import OverspillError
from overspill._base import ram
from overspill._base.sizes import GRANULE, MIB, parse_size, round_up
from overspill.memory.driver import Driver
from overspill.memory.space import DRIVER, OwnedSpace

ROUNDS = 3
CHARGE = "the group's usage"
DETAILS = ("anon", "file", "shmem", "kernel", "total_rss", "total_cache", "total_shmem")


def read_counters(usage_file):
    counters = {
        "the machine's RAM in use": -1024 * ram.read_table(Path("/proc/meminfo"))["MemAvailable"],
        "the process's resident set": ram.process_resident_bytes(),
    }
    if usage_file:
        counters[CHARGE] = int(usage_file.read_text())
        details = ram.read_table(usage_file.with_name("memory.stat"))
        counters |= {f"  of which {name}": details[name] for name in DETAILS if name in details}
    return counters


def growth(holding, usage_file):
    """Of each counter, while the memory is held."""
    rounds = []
    for _ in range(ROUNDS):
        before = read_counters(usage_file)
        with holding():
            rounds.append({k: v - before[k] for k, v in read_counters(usage_file).items()})
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def measure(size, ordinal, driver, usage_file):
    @contextlib.contextmanager
    def ordinary():
        with mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
            yield

    @contextlib.contextmanager
    def spilled():
        with OwnedSpace.on_gpu(ordinal, 0, size, driver.path) as space:
            driver.call("cuMemsetD8Async", space.allocate(size, 0).address, 1, size, 0)
            driver.call("cuCtxSynchronize")
            yield

    with driver.primary_context(ordinal):
        return growth(ordinary, usage_file), growth(spilled, usage_file)


def verdict(ordinary_share, spilled_share):
    """Whether there is an answer, and its words."""
    if abs(ordinary_share - 1) > 0.2:
        return False, "Unknown: the group's usage did not follow ordinary memory. Is it busy?"
    if abs(spilled_share - 1) < 0.2:
        return True, "Charged: spilled pages count against the group's memory limit."
    if abs(spilled_share) < 0.2:
        return True, "Not charged: the group's memory limit does not see spilled pages."
    return False, f"Unknown: the group grew by {spilled_share:.0%} of them. Try a larger --size."


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", default="1GiB")
    parser.add_argument("--gpu", type=int, default=0, help="a CUDA ordinal")
    parser.add_argument("--driver", default=DRIVER, help="the library's path")
    options = parser.parse_args()
    size = round_up(parse_size(options.size, name="size"), GRANULE)
    if not 0 < size <= ram.read_ram().available // 2:
        parser.error("Give a --size above 0, and within half the RAM that is available.")

    usage_file = ram.own_usage_file()
    ordinary, spilled = measure(size, options.gpu, Driver(options.driver), usage_file)
    print(f"{f'Growth in MiB, for {size // MIB}':<30}{'ordinary':>10}{'spilled':>10}")
    for name in ordinary:
        print(f"{name:<30}{ordinary[name] / MIB:>10.0f}{spilled[name] / MIB:>10.0f}")
    if usage_file is None:
        sys.exit("Unknown: no memory control group can be read here. Run this in a container.")
    is_known, words = verdict(ordinary[CHARGE] / size, spilled[CHARGE] / size)
    print(f"{words} Read from {usage_file}.")
    sys.exit(0 if is_known else 1)


if __name__ == "__main__":
    try:
        main()
    except OverspillError as error:
        sys.exit(f"Cannot measure: {error}")
