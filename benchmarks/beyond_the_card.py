"""A model larger than the whole GPU, through `offload` with no budget.

Usage: python benchmarks/beyond_the_card.py

The model has layers of Llama 3 70B's shape, enough for 1.1 times the card. To spare host RAM they
start as overlapping slices of one random pool; on the GPU each has memory of its own.
"""

import math
import statistics
from typing import Any

import torch
import transformers
from shared import GIB, free_memory, link_speed, llama_config, set_up, timed, touched_bytes

import overspill

LAYER_BYTES = 1_711_308_800
PROMPT = 512


def build(layers: int, pool: torch.Tensor) -> Any:
    config = llama_config(layers, hidden=8192)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    weights = {}
    for index, (name, weight) in enumerate(model.state_dict().items()):
        values = pool[index * 256 :][: weight.numel()].view(weight.shape)
        weights[name] = values if weight.dim() == 2 else values + 1
    model.load_state_dict(weights, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model.eval()


def reference(model: Any, pool: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """The logits from plain PyTorch, with one layer at a time on the GPU."""
    pool = pool.cuda()

    def fetch(module: torch.nn.Module, _: Any) -> None:
        weight = module.weight
        if weight.dim() == 2:
            values = pool[weight.storage_offset() :][: weight.numel()].view(weight.shape)
            module.weight = torch.nn.Parameter(values.clone())
        else:
            module.cuda()

    for module in model.modules():
        if hasattr(module, "weight"):
            module.register_forward_pre_hook(fetch)
            module.register_forward_hook(lambda module, *_: delattr(module, "weight"))
    model.model.rotary_emb.cuda()
    return model(tokens, use_cache=False, logits_to_keep=1).logits


def main() -> None:
    set_up()
    card = torch.cuda.mem_get_info()[1]
    layers = math.ceil(1.1 * card / LAYER_BYTES)
    torch.manual_seed(0)
    pool = (torch.randn(GIB, dtype=torch.bfloat16, device="cuda") * 0.02).cpu()
    tokens = torch.randint(128256, (1, PROMPT), device="cuda")
    link = link_speed()
    expected = reference(build(layers, pool), pool, tokens)
    free_memory()

    model = build(layers, pool)
    seconds, _ = timed(lambda: overspill.offload(model, pack=False))
    same = torch.equal(model(tokens, use_cache=False, logits_to_keep=1).logits, expected)
    cache = model(tokens).past_key_values
    times = [timed(lambda: model(tokens[:, :1], past_key_values=cache))[0] for _ in range(8)]
    stats = overspill.stats(model)
    floor = (touched_bytes(model) - stats.budget_bytes) / link
    size = sum(weight.nbytes for weight in model.parameters())
    print(
        f"{torch.cuda.get_device_name()}: {card / 1e9:.1f} GB; random weights: {size / 1e9:.1f} GB"
    )
    print(
        f"budget chosen {stats.budget_bytes / 1e9:.1f} GB, pinned {stats.slow_bytes / 1e9:.1f} GB"
    )
    print(f"offload took {seconds:.0f} s; same logits: {same and bool(expected.isfinite().all())}")
    token = statistics.median(times)
    print(
        f"one token {token * 1e3:.0f} ms, {token / floor:.3f} x the floor at {link / 1e9:.1f} GB/s"
    )


if __name__ == "__main__":
    main()
