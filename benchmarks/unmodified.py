"""Unmodified programs under `overspill run`, beside native runs and `offload`.

Usage: python benchmarks/unmodified.py [fits] [llama] [hot]

Each program runs in a process of its own, and prints its seconds for each kind of work as JSON.
`fits` needs nvcc, and `hot` needs CuPy.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

ROUNDS = 3


def seconds_of(work: Callable[[], object], wait: Callable[[], object], times: int) -> list[float]:
    results = []
    for _ in range(times):
        wait()
        start = time.perf_counter()
        work()
        wait()
        results.append(time.perf_counter() - start)
    return results


def fitting_program() -> dict[str, float]:
    import torch

    tiny, large = torch.zeros(8, device="cuda"), torch.ones(4096, 4096, device="cuda").bfloat16()

    def launch() -> None:
        for _ in range(20_000):
            tiny.add_(1)

    def multiply() -> None:
        for _ in range(100):
            torch.mm(large, large)

    def allocate() -> None:
        for mebibytes in [1, 30, 200, 1000] * 50:
            torch.empty(mebibytes << 20, dtype=torch.uint8, device="cuda")
            torch.cuda.empty_cache()

    works = {"20,000 tiny launches": launch, "100 products": multiply, "200 allocations": allocate}
    return {name: min(seconds_of(work, torch.cuda.synchronize, 6)) for name, work in works.items()}


def llama_program(offload: bool = False) -> dict[str, float]:
    import torch
    from shared import llama_8b, set_up

    set_up()
    model = llama_8b()
    if offload:
        import overspill

        overspill.offload(model, "8GiB")
    tokens, wait = torch.randint(128256, (1, 4096), device="cuda"), torch.cuda.synchronize
    cache = model(tokens[:, :16]).past_key_values
    one = seconds_of(lambda: model(tokens[:, :1], past_key_values=cache), wait, 20)
    many = seconds_of(lambda: model(tokens, use_cache=False, logits_to_keep=1), wait, 12)
    return {
        "one token": statistics.median(one[1:]),
        "4,096 tokens": statistics.median(many[1:]),
        "4,096 tokens, the first time": many[0],
    }


def hot_program() -> dict[str, float]:
    import cupy

    arrays = [cupy.ones(1 << 27, dtype="f4") for _ in range(16)]  # 8 GiB

    def iteration() -> None:
        for array in arrays[12:]:
            cupy.sin(array, out=array)

    times = seconds_of(iteration, cupy.cuda.Device().synchronize, 30)
    return {"iterations 21 to 30": sum(times[20:]), "the first 20": sum(times[:20])}


PROGRAMS = {
    "fitting": fitting_program,
    "llama": llama_program,
    "offloaded llama": lambda: llama_program(offload=True),
    "hot": hot_program,
}


def python(program: str) -> list[str]:
    return [sys.executable, __file__, "--program", program]


def natively(command: list[str]) -> dict[str, float]:
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def paged(command: list[str], *options: str) -> dict[str, float]:
    return natively([sys.executable, "-m", "overspill", "run", *options, "--", *command])


def compare(title: str, baseline: dict[str, float], ours: dict[str, float], target: float) -> None:
    print(f"{title} (target: at most {target})")
    for work, seconds in baseline.items():
        ratio = ours[work] / seconds
        print(
            f"  {work:32}{seconds * 1e3:10.1f} ms{ours[work] * 1e3:10.1f} ms{ratio:8.3f}",
            flush=True,
        )


def best_of(runs: Sequence[dict[str, float]]) -> dict[str, float]:
    return {work: min(run[work] for run in runs) for work in runs[0]}


def fits() -> None:
    """Processes differ by more than the interposer costs, so take the best of several of each."""
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(__file__).with_name("launches.cu"), f"{folder}/launches"
        subprocess.run(["nvcc", "-arch=native", source, "-o", binary], check=True)
        for command in ([binary], python("fitting")):
            native, ours = zip(
                *((natively(command), paged(command)) for _ in range(ROUNDS)), strict=True
            )
            compare("A program that fits: native, under run", best_of(native), best_of(ours), 1.02)


def llama() -> None:
    baseline, ours = natively(python("offloaded llama")), paged(python("llama"), "--budget", "8GiB")
    compare("Llama 3 8B's shape in 8 GiB: offload, under run", baseline, ours, 1.25)


def hot() -> None:
    baseline, ours = natively(python("hot")), paged(python("hot"), "--budget", "4GiB")
    compare("CuPy, last quarter hot, in half the memory: native, under run", baseline, ours, 1.3)


def main() -> None:
    benchmarks = {benchmark.__name__: benchmark for benchmark in (fits, llama, hot)}
    if sys.argv[1:2] == ["--program"]:
        print(json.dumps(PROGRAMS[sys.argv[2]]()))
    elif set(sys.argv[1:]) <= benchmarks.keys():
        subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], check=True)
        for name in sys.argv[1:] or benchmarks:
            benchmarks[name]()
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main()
