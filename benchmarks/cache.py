"""Time a token of Llama 3 8B's shape over a cache of 4 x 16,000 tokens, with resident weights.

Usage: python benchmarks/cache.py [host]

`host` measures only what paging a layer costs the host, where the link is no limit.
"""

import statistics
import sys
from typing import Any

import torch
from shared import PeakMemory, free_memory, judge, link_speed, llama_8b, set_up, timed
from transformers import DynamicCache

import overspill

BATCH, TOKENS, ROUNDS = 4, 16000, 16
SLACK = 8 << 20  # weights take whole pages


class Unpaged(DynamicCache):
    """Overspill leaves a subclass as it is."""


def decode(name: str, model: Any, cache: Any, expected: Any = None) -> tuple[float, torch.Tensor]:
    """The cache is filled with random numbers, the same for each contender."""
    config = model.config
    torch.manual_seed(1)
    for layer in range(config.num_hidden_layers):
        shape = (2, BATCH, config.num_key_value_heads, TOKENS, config.head_dim)
        cache.update(*torch.randn(shape, dtype=model.dtype, device="cuda"), layer)
        torch.cuda.synchronize()
    token = torch.ones(BATCH, 1, dtype=torch.long, device="cuda")
    with PeakMemory() as memory:
        steps = [timed(lambda: model(token, past_key_values=cache).logits) for _ in range(ROUNDS)]
    seconds, logits = statistics.median(s for s, _ in steps[ROUNDS // 2 :]), steps[-1][1]
    same = "" if expected is None else f", same bits: {torch.equal(logits, expected)}"
    print(f"{name:36}{seconds * 1e3:8.1f} ms{memory.peak / 1e9:7.1f} GB{same}", flush=True)
    return seconds, logits


def host_cost(model: Any, weights: int) -> None:
    """The two caches take turns, since a shared host's speed drifts."""
    overspill.offload(model, weights + SLACK)
    caches = Unpaged(config=model.config), overspill.KVCache(model)
    prompt = torch.ones(1, 1024, dtype=torch.long, device="cuda")
    pairs = [
        [timed(lambda c=c, ids=ids: model(ids, None, None, c, logits_to_keep=1))[0] for c in caches]
        for ids in (prompt, *[prompt[:, :1]] * 64)
    ][16:]
    layer = statistics.median(plain for plain, _ in pairs) / model.config.num_hidden_layers
    more = statistics.median(paged / plain - 1 for plain, paged in pairs)
    print(f"Launching a layer takes {layer * 1e3:.2f} ms, and paging adds a share of {more:.2f}")


def main() -> None:
    set_up()
    link, model = link_speed(), llama_8b()
    config, weights = model.config, sum(p.nbytes for p in model.parameters())
    size = config.num_hidden_layers * 4 * BATCH * TOKENS * config.num_key_value_heads
    size *= config.head_dim
    print(f"{torch.cuda.get_device_name()}, link {link / 1e9:.1f} GB/s, random weights")
    if sys.argv[1:] == ["host"]:
        host_cost(model, weights)
        return
    _, expected = decode("All resident", model, DynamicCache(config=config))
    offloaded = DynamicCache(config=config, offloading=True)
    peer, _ = decode("transformers' offloaded cache", model, offloaded, expected)
    del offloaded
    ours = {}
    for name, room in (("none", 0), ("half", size // 2), ("all", size * 9 // 8)):
        free_memory()
        overspill.offload(model, weights + SLACK + room)
        cache = overspill.KVCache(model)
        ours[name], _ = decode(f"Overspill, {name} resident", model, cache, expected)
        del cache
    decode("All resident, again", model, DynamicCache(config=config), expected)
    ratio = peer / ours["none"]
    judge("transformers / Overspill, none resident", ratio, "at least 1.6", ratio >= 1.6)
    ratio = ours["half"] / (size / 2 / link)
    judge("Half resident / the floor for the other half", ratio, "at most 1.2", ratio <= 1.2)


if __name__ == "__main__":
    main()
