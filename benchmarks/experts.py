"""One token of a mixture of experts in a quarter of its size: 12 layers of Qwen3-30B-A3B's shape.

Usage: python benchmarks/experts.py [--no-peers]

Random weights say nothing about real routing, so a hook replaces each router's choice with a seeded
draw, for every contender: even, or skewed by Zipf's law.
"""

import statistics
import sys
from functools import partial
from typing import Any

import torch
import transformers
from rivals import ACCELERATE, RIVALS
from shared import free_memory, judge, link_speed, set_up, timed

import overspill
from overspill.memory.space import open_spaces

LAYERS, EXPERTS, CHOSEN = 12, 128, 8
PERIOD = 64  # the passes between two replans
ODDS = {"even": torch.ones(EXPERTS), "skewed": 1 / torch.arange(1, EXPERTS + 1)}


def qwen() -> Any:
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(num_hidden_layers=LAYERS, head_dim=128)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def decode(model: Any, routing: str, tokens: int, seed: int = 0) -> tuple[float, torch.Tensor]:
    """The median seconds, and the first two tokens' logits."""
    hooks = []
    for number, layer in enumerate(model.model.layers):
        random = torch.Generator().manual_seed(number)
        odds = ODDS[routing][torch.randperm(EXPERTS, generator=random)]
        random.manual_seed(number + LAYERS * seed)
        draws = torch.stack([odds.multinomial(CHOSEN, generator=random) for _ in range(tokens)])
        choices = iter(draws.cuda().split(1))
        hooks.append(layer.mlp.gate.register_forward_hook(partial(choose, choices)))
    token, cache = torch.ones(1, 1, dtype=torch.long, device="cuda"), transformers.DynamicCache()
    steps = [timed(lambda: model(token, past_key_values=cache).logits) for _ in range(tokens)]
    for hook in hooks:
        hook.remove()
    logits = torch.cat([logits for _, logits in steps[:2]]).cpu().view(torch.int16)
    return statistics.median(seconds for seconds, _ in steps[1:]), logits


def choose(choices: Any, _router: Any, _inputs: Any, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return *outputs[:2], next(choices)


def main() -> None:
    set_up()
    print(f"{torch.cuda.get_device_name()}, link {link_speed() / 1e9:.1f} GB/s, random weights")
    model = qwen()
    budget = sum(p.nbytes for p in model.parameters()) // 4
    resident = {routing: decode(model, routing, 30) for routing in ODDS}

    def show(name: str, routing: str, result: tuple[float, torch.Tensor]) -> float:
        same = torch.equal(result[1], resident[routing][1])
        print(f"{name:28}{routing:8}{result[0] * 1e3:8.1f} ms, same bits: {same}", flush=True)
        return result[0]

    overspill.offload(model, budget)
    (space,), ours = open_spaces(), {}
    counts = space.budget.counters
    for routing in ODDS:
        show("All resident", routing, resident[routing])
        decode(model, routing, 2 * PERIOD + 1, seed=1)  # the planner learns on other draws
        reads, hits = counts.expert_reads, counts.expert_hits
        ours[routing] = show("Overspill", routing, decode(model, routing, PERIOD))
        print(f"  hit rate {(counts.expert_hits - hits) / (counts.expert_reads - reads):.3f}")
    print(f"budget {budget / 1e9:.2f} GB", overspill.stats(model))
    del model
    peers = []
    for name, apply in () if "--no-peers" in sys.argv else RIVALS.items():
        free_memory()
        tokens = 2 if name == ACCELERATE else 8  # they fetch all experts, whatever the routing
        peers.append(show(name, "even", decode(apply(qwen(), budget), "even", tokens)))
    for routing in ODDS if peers else ():
        ratio = min(peers) / ours[routing]
        judge(f"Best peer / Overspill, {routing}", ratio, "at least 5", ratio >= 5)


if __name__ == "__main__":
    main()
