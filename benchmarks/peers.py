"""Overspill beside all-resident, accelerate and diffusers: Llama 3 8B's shape in 8 GiB, on one GPU.

Usage: python benchmarks/peers.py [--json FILE] [--no-peers]
"""

import argparse
import json
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rivals import ACCELERATE, RIVALS
from shared import (
    GIB,
    free_memory,
    judge,
    link_speed,
    llama_8b,
    ram_in_use,
    set_up,
    timed,
    touched_bytes,
)

import overspill
from overspill.torch.weights import operators

BUDGET = 8 * GIB
WORK = ("One token", "4,096 tokens", "16,384 tokens")
RESIDENT, RAW, FITS = "All resident", "Overspill, pack=False", "Overspill, all fits"
PACKED, ROOMY = "Overspill", "Overspill, 12 GiB"
EXPOSED = "Overspill, addresses taken"


def measure(models: dict[str, Any], rounds: tuple[int, int]) -> dict[str, dict[str, Any]]:
    """Median seconds and last logits for each kind of work. The models take turns, so that a
    drifting clock speed touches them alike."""
    tokens = torch.randint(128256, (4, 4096), generator=torch.Generator().manual_seed(1)).cuda()
    caches = {name: model(tokens[:1, :16]).past_key_values for name, model in models.items()}
    results: dict[str, dict[str, Any]] = {name: {"seconds": {}, "logits": {}} for name in models}

    def run(name: str, work: str) -> Any:
        if work == WORK[0]:
            return models[name](tokens[:1, :1], past_key_values=caches[name]).logits
        batch = tokens[: 1 if work == WORK[1] else 4]
        return models[name](batch, use_cache=False, logits_to_keep=1).logits

    for work in WORK:
        times: dict[str, list[float]] = {name: [] for name in models}
        for turn in range(1 + rounds[work != WORK[0]]):
            for name in list(models)[:: 1 if turn % 2 else -1]:
                seconds, logits = timed(partial(run, name, work))
                times[name].append(seconds)
                if turn == 2:
                    results[name]["logits"][work] = logits.cpu().view(torch.int16)
        for name in models:
            results[name]["seconds"][work] = statistics.median(times[name][1:])
            results[name].setdefault("fastest", min(times[name]))
            results[name].setdefault("slowest", max(times[name]))  # it holds any change of plan
    return results


def token_against_resident(paged: Any) -> float:
    """Where both wait for the host, whose speed drifts: the median ratio of runs that take turns.
    The resident model runs without the kernel overrides."""
    token, resident = torch.ones(1, 1, dtype=torch.long, device="cuda"), llama_8b()
    caches = {model: model(token).past_key_values for model in (paged, resident)}

    def seconds(model: Any) -> float:
        step = partial(model, token, past_key_values=caches[model])
        return statistics.median(timed(step)[0] for _ in range(7))

    ratios = []
    for _ in range(15):
        operators.gemm_overrides("cuda").release()
        plain = seconds(resident)
        operators.gemm_overrides("cuda").acquire()
        ratios.append(seconds(paged) / plain)
    return statistics.median(ratios)


def measure_paged(name: str, budget: int, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Alone, since the kernel overrides would slow a resident model beside it."""
    model, before = llama_8b(), ram_in_use()
    set_up_seconds, _ = timed(partial(overspill.offload, model, budget, **options))
    for weight in model.parameters() if name == EXPOSED else ():
        weight.data_ptr()
    results = measure({name: model}, rounds=(60 if name in (PACKED, ROOMY) else 20, 8))
    ram, stats = ram_in_use() - before, overspill.stats(model)
    model(torch.ones(1, 1, dtype=torch.long, device="cuda"))
    return results, {
        "set_up_seconds": set_up_seconds,
        "slowest_token_seconds": results[name]["slowest"],
        "ram_bytes": ram,
        "resident_bytes": stats.fast_bytes - stats.slot_bytes,
        "staged_bytes_per_token": overspill.stats(model).staged_bytes - stats.staged_bytes,
        "stats": repr(stats),
        "token_against_resident": token_against_resident(model) if name == ROOMY else None,
    }


def benchmark(with_peers: bool) -> dict[str, Any]:
    link = link_speed()
    resident = llama_8b()
    fits = overspill.offload(llama_8b(), "16GiB")
    results = measure({RESIDENT: resident, FITS: fits}, rounds=(100, 10))
    touched, weights = touched_bytes(resident), sum(p.nbytes for p in resident.parameters())
    del resident, fits
    print(results[RESIDENT]["seconds"], file=sys.stderr, flush=True)
    paged = {}
    for name, budget in ((PACKED, BUDGET), (ROOMY, 12 * GIB), (RAW, BUDGET), (EXPOSED, BUDGET)):
        measured, paged[name] = measure_paged(name, budget, pack=name != RAW)
        results |= measured
        print(name, measured[name]["seconds"], paged[name], file=sys.stderr, flush=True)
    for name, apply in RIVALS.items():
        if with_peers:
            free_memory()
            rounds = (2, 2) if name == ACCELERATE else (20, 6)
            results |= measure({name: apply(llama_8b(), BUDGET)}, rounds)
    link = max(link, link_speed())
    reference = results[RESIDENT]["logits"]
    return {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "link_bytes_per_second": link,
        "floor_seconds": (touched - BUDGET) / link,
        "seconds": {name: result["seconds"] for name, result in results.items()},
        "fastest_token": {name: result["fastest"] for name, result in results.items()},
        "same_bits": {
            name: all(torch.equal(result["logits"][work], reference[work]) for work in WORK)
            for name, result in results.items()
        },
        "model_bytes": weights,
        "paged": paged,
    }


def report(figures: dict[str, Any]) -> None:
    seconds, floor = figures["seconds"], figures["floor_seconds"]
    print(f"{figures['gpu']}, PyTorch {figures['torch']}, random weights")
    print(f"link {figures['link_bytes_per_second'] / 1e9:.1f} GB/s, floor {floor * 1e3:.1f} ms\n")
    print(f"{'ms':28}" + "".join(f"{work:>15}" for work in WORK) + "  best token  same bits")
    for name, row in seconds.items():
        cells = "".join(f"{row[work] * 1e3:15.1f}" for work in WORK)
        best = figures["fastest_token"][name] * 1e3  # a busy host slows the others
        print(f"{name:28}{cells}{best:12.1f}  {figures['same_bits'][name]}")

    ours, raw, resident, paged = (
        seconds[PACKED],
        seconds[RAW],
        seconds[RESIDENT],
        figures["paged"],
    )
    one, some, many = WORK
    not_resident = figures["model_bytes"] - paged[RAW]["resident_bytes"]
    at_most = [
        ("Packed: one token / floor", ours[one] / floor, 0.60),
        ("Packed: 4,096 tokens / resident", ours[some] / resident[some], 1.10),
        ("Packed: 16,384 tokens / resident", ours[many] / resident[many], 1.03),
        ("Packed: host RAM / model", paged[PACKED]["ram_bytes"] / figures["model_bytes"], 1.25),
        ("12 GiB: one token / resident", paged[ROOMY]["token_against_resident"], 1.2),
        ("12 GiB: GB staged for a token", paged[ROOMY]["staged_bytes_per_token"] / 1e9, 0),
        ("Raw: one token / floor", raw[one] / floor, 1.12),
        ("Raw: 4,096 tokens / max(resident, floor)", raw[some] / max(resident[some], floor), 1.10),
        ("Raw: 16,384 tokens / resident", raw[many] / resident[many], 1.03),
        ("Raw: host RAM / bytes not resident", paged[RAW]["ram_bytes"] / not_resident, 1.1),
        *((f"All fits / resident, {w}", seconds[FITS][w] / resident[w], 1.02) for w in WORK),
    ]
    print()
    for label, ratio, target in at_most:
        judge(label, ratio, f"at most {target:.2f}", ratio <= target)
    for name, work, target in ((PACKED, one, 2.2), (RAW, one, 1.25), (RAW, some, 1.2)):
        if peers := [seconds[peer][work] for peer in RIVALS if peer in seconds]:
            ratio = min(peers) / seconds[name][work]
            judge(f"Best peer / {name}, {work}", ratio, f"at least {target}", ratio >= target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument("--no-peers", action="store_true", help="only Overspill and resident")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU with 64 GB. Without one, try benchmarks/cpu.py")
    set_up()
    figures = benchmark(not arguments.no_peers)
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")
    report(figures)


if __name__ == "__main__":
    main()
