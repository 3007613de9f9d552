"""This benchmark times programs under `overspill run`, against native runs and `offload`.

Usage: python benchmarks/unmodified.py [launches] [fits] [llama] [hot]

Each program runs in a process of its own, and prints its seconds for each kind of work as JSON.
`launches` needs nvcc, and `llama` and `hot` need CuPy.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

ROUNDS = 20


def seconds_of(work: Callable[[], object], wait: Callable[[], object], times: int) -> list[float]:
    results = []
    for _ in range(times):
        wait()
        start = time.perf_counter()
        work()
        wait()
        results.append(time.perf_counter() - start)
    return results


def fitting_program() -> Iterator[dict[str, float]]:
    """Measure once for each line of its input."""
    import torch

    tiny, large = torch.zeros(8, device="cuda"), torch.ones(4096, 4096, device="cuda").bfloat16()

    def launch() -> None:
        for _ in range(5_000):
            tiny.add_(1)

    def multiply() -> None:
        for _ in range(100):
            torch.mm(large, large)

    def allocate() -> None:
        for mebibytes in [1, 30, 200, 1000] * 50:
            torch.empty(mebibytes << 20, dtype=torch.uint8, device="cuda")
            torch.cuda.empty_cache()

    works = {"5,000 tiny launches": launch, "100 GEMMs": multiply, "200 allocations": allocate}
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # cores differ in their way to the GPU
    for _ in sys.stdin:
        yield {name: seconds_of(work, torch.cuda.synchronize, 1)[0] for name, work in works.items()}


def llama_program(offload: bool = False, kernels: bool = False) -> Iterator[dict[str, float]]:
    import torch
    from shared import llama_8b, set_up

    set_up()
    model = llama_8b()
    if offload:
        import overspill

        overspill.offload(model, "8GiB")
    if kernels:  # from outside PyTorch, so that any of them could write a weight
        import cupy

        count = cupy.zeros(1)
        for layer in model.model.layers:
            layer.register_forward_pre_hook(lambda *_: count.fill(1))
    tokens, wait = torch.randint(128256, (1, 4096), device="cuda"), torch.cuda.synchronize
    cache = model(tokens[:, :16]).past_key_values
    one = seconds_of(lambda: model(tokens[:, :1], past_key_values=cache), wait, 60)
    many = seconds_of(lambda: model(tokens, use_cache=False, logits_to_keep=1), wait, 12)
    yield {
        "one token": statistics.median(one[1:]),
        "4,096 tokens": statistics.median(many[1:]),
        "4,096 tokens, the first time": many[0],
    }


def hot_program() -> Iterator[dict[str, float]]:
    import cupy

    arrays = [cupy.ones(1 << 27, dtype="f4") for _ in range(16)]  # 8 GiB

    def iteration() -> None:
        for array in arrays[12:]:
            cupy.sin(array, out=array)

    times = seconds_of(iteration, cupy.cuda.Device().synchronize, 30)
    yield {"iterations 21 to 30": sum(times[20:]), "the first 20": sum(times[:20])}


PROGRAMS = {
    "fitting": fitting_program,
    "llama": llama_program,
    "offloaded llama": lambda: llama_program(offload=True),
    "llama with kernels": lambda: llama_program(kernels=True),
    "hot": hot_program,
}


def python(program: str) -> list[str]:
    return [sys.executable, __file__, "--program", program]


def paged(command: list[str], *options: str) -> list[str]:
    return [sys.executable, "-m", "overspill", "run", *options, "--", *command]


def measure(command: list[str]) -> dict[str, float]:
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def measure_in_turn(commands: Sequence[list[str]]) -> list[dict[str, float]]:
    """Start them all, and ask each in turn, so that a slow spell of the machine slows all alike."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def ask(process: subprocess.Popen[str]) -> dict[str, float]:
        print(file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen(c, **pipes)) for c in commands]
        rounds = [[ask(process) for process in processes] for _ in range(ROUNDS)]
    return [combine(min, runs) for runs in zip(*rounds, strict=True)]


def compare(title: str, baseline: dict[str, float], ours: dict[str, float]) -> None:
    print(title)
    for work, seconds in baseline.items():
        ratio = ours[work] / seconds
        print(
            f"  {work:32}{seconds * 1e3:10.1f} ms{ours[work] * 1e3:10.1f} ms{ratio:8.3f}",
            flush=True,
        )


def combine(how: Callable[..., float], runs: Sequence[dict[str, float]]) -> dict[str, float]:
    return {work: how(run[work] for run in runs) for work in runs[0]}


def build(name: str, folder: str) -> list[str]:
    source, binary = Path(__file__).with_name(f"{name}.cu"), f"{folder}/{name}"
    subprocess.run(["nvcc", "-arch=native", source, "-o", binary], check=True)
    return [binary]


def compare_fitting(command: list[str], pairs: int) -> None:
    """Processes differ by more than the interposer costs, so take the median of several of each."""
    best = measure_in_turn([command, paged(command)] * pairs)
    native, ours = (combine(statistics.median, best[side::2]) for side in (0, 1))
    compare("A program that fits: native, under run", native, ours)
    work = next(iter(native))
    for name, runs in (("native", best[::2]), ("under run", best[1::2])):
        print(f"  {work}, each {name}:", *(f"{run[work] * 1e3:.1f}" for run in runs))


def launches() -> None:
    with tempfile.TemporaryDirectory() as folder:
        one_core = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]
        compare_fitting(one_core + build("launches", folder), 24)
        past, through = measure(paged(build("gate", folder))).values()
        print(f"One launch: {past * 1e9:.0f} ns past the gate, {through * 1e9:.0f} ns through it")


def fits() -> None:
    compare_fitting(python("fitting"), 8)


def llama() -> None:
    baseline = measure(python("offloaded llama"))
    ours = measure(paged(python("llama"), "--budget", "8GiB"))
    compare("Llama 3 8B's shape in 8 GiB: offload, under run", baseline, ours)
    ours = measure(paged(python("llama with kernels"), "--budget", "8GiB"))
    compare("The same, with a CuPy kernel in each layer", baseline, ours)


def hot() -> None:
    baseline, ours = measure(python("hot")), measure(paged(python("hot"), "--budget", "4GiB"))
    compare("CuPy, last quarter hot, in half the memory: native, under run", baseline, ours)


def main() -> None:
    benchmarks = {benchmark.__name__: benchmark for benchmark in (launches, fits, llama, hot)}
    if sys.argv[1:2] == ["--program"]:
        for seconds in PROGRAMS[sys.argv[2]]():
            print(json.dumps(seconds), flush=True)
    elif set(sys.argv[1:]) <= benchmarks.keys():
        subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], check=True)
        for name in sys.argv[1:] or benchmarks:
            benchmarks[name]()
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main()
