"""This script compares `overspill plan` with measured decode and prefill, at three budgets.

Usage: python benchmarks/plan.py [--miniature]

The model is 16 layers of Llama 3 8B's shape, with random weights: neither it nor the budgets are
among those that the forecast's constants were fitted to. The miniature is a small model on whatever
device there is, to try this script without a GPU.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from shared import GIB, free_memory, link_speed, llama_config, set_up, timed

import overspill
from overspill._base.sizes import format_size
from overspill.diagnostics.plan.forecast import plan_job
from overspill.diagnostics.plan.here import LocalMachine
from overspill.diagnostics.plan.prediction import Forecast

SHARES = (0.4, 0.65, 0.9)  # The budgets are these shares of the weights.
SETTLING_TOKENS, PROMPTS, TOKENS_EACH = 20, 5, 16


def build(is_small: bool) -> Any:
    config = llama_config(layers=4, hidden=1024) if is_small else llama_config(layers=16)
    config.vocab_size = 8192 if is_small else config.vocab_size
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def weight_bytes(model: Any) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def clocked(work: Callable[[], Any]) -> float:
    if torch.cuda.is_available():
        return timed(work)[0]
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(model: Any, context: int) -> dict[str, float]:
    """Return the median seconds, once the placement has settled on tokens."""
    prompt = torch.randint(model.config.vocab_size, (1, context), device=model.device)

    def converse(tokens: int) -> list[float]:
        cache = transformers.DynamicCache(config=model.config)
        return [
            clocked(lambda ids=ids: model(ids, past_key_values=cache, logits_to_keep=1))
            for ids in (prompt, *[prompt[:, :1]] * tokens)
        ]

    converse(SETTLING_TOKENS)
    turns = [converse(TOKENS_EACH) for _ in range(PROMPTS)]
    return {
        "decode": statistics.median(seconds for turn in turns for seconds in turn[1:]),
        "prefill": statistics.median(turn[0] for turn in turns),
    }


def compare(model: Any, budget: int | None, context: int, machine: LocalMachine) -> None:
    """As with `plan`, the machine is measured each time, and while nothing is offloaded."""
    platform = machine.platform("bfloat16", even_if_busy=True)
    name = format_size(budget) if budget else "Resident"
    config = model.config.to_dict() | {"dtype": "bfloat16"}
    size = str(budget or weight_bytes(model) + GIB)
    planned = plan_job(config, platform, size, None, context=context).answer
    if not isinstance(planned, Forecast):
        raise SystemExit(planned.reason)
    if budget:
        overspill.offload(model, budget)
    for work, seconds in measure(model, context).items():
        expected = planned.speeds[work]
        label = f"{name}, {work}: {expected.seconds * 1e3:.1f} / {seconds * 1e3:.1f} ms"
        print(f"{label} = {expected.seconds / seconds:.2f} ({expected.bound})")
    packed = (planned.packed_bytes, overspill.stats(model).packed_bytes if budget else 0)
    print(f"  the host took {platform.layer_seconds * 1e3:.2f} ms for a layer; packed:", end=" ")
    print(" / ".join(map(format_size, packed)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--miniature", action="store_true", help="a small model, on any device")
    start = time.perf_counter()
    is_small = parser.parse_args().miniature
    if not (is_small or torch.cuda.is_available()):
        parser.error("this needs a CUDA GPU with 24 GB. Without one, try --miniature")
    machine = LocalMachine()
    platform = machine.platform("bfloat16", even_if_busy=True)
    print(
        f"{platform.description} ({platform.source}), random weights: "
        f"link {platform.link_bytes_per_second / 1e9:.1f} GB/s, "
        f"memory {platform.fast_bytes_per_second / 1e9:.0f} GB/s, "
        f"{platform.flops_per_second / 1e12:.3g} TFLOP/s",
        *machine.notes,
        sep="\n",
    )
    set_up()
    if torch.cuda.is_available():
        print(f"Without Overspill the link carries {link_speed() / 1e9:.1f} GB/s")

    print("Planned / measured, and what the plan is bound by")
    context = 32 if is_small else 4096
    for share in (None, *SHARES):  # An error when resident is in the host's or the GPU's speed.
        model = build(is_small)
        compare(model, share and int(share * weight_bytes(model)), context, machine)
        if share:
            overspill.release(model)
        del model
        free_memory()
    print(f"This took {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
