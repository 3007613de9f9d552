"""One step of a diffusion transformer in half its size: FLUX.1's shape, at 1,024 x 1,024 pixels.

Usage: python benchmarks/diffusion.py [--no-peers]
"""

import statistics
import sys
from typing import Any

import diffusers
import torch
from rivals import DIFFUSERS, with_diffusers
from shared import free_memory, judge, link_speed, set_up, timed

import overspill

PATCHES, WORDS = 64 * 64, 512
BATCHES = (1, 2)


def flux() -> Any:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        return diffusers.FluxTransformer2DModel().eval()


def step(model: Any, batch: int, rounds: int) -> tuple[float, torch.Tensor]:
    """The median seconds of the later half of the rounds, and the output."""
    torch.manual_seed(1)
    with torch.device("cuda"):
        inputs = {
            "hidden_states": torch.randn(batch, PATCHES, 64),
            "encoder_hidden_states": torch.randn(batch, WORDS, 4096),
            "pooled_projections": torch.randn(batch, 768),
            "timestep": torch.rand(batch),
            "img_ids": torch.randint(64, (PATCHES, 3)),
            "txt_ids": torch.zeros(WORDS, 3),
        }
    steps = [timed(lambda: model(**inputs).sample) for _ in range(rounds)]
    seconds = statistics.median(seconds for seconds, _ in steps[rounds // 2 :])
    return seconds, steps[-1][1].cpu().view(torch.int16)


def main() -> None:
    set_up()
    torch.backends.cuda.enable_cudnn_sdp(True)  # here the length never changes
    print(f"{torch.cuda.get_device_name()}, link {link_speed() / 1e9:.1f} GB/s, random weights")
    model = flux()
    budget = sum(p.nbytes for p in model.parameters()) // 2
    resident = {batch: step(model, batch, 8) for batch in BATCHES}

    def show(name: str, batch: int, result: tuple[float, torch.Tensor]) -> float:
        same = torch.equal(result[1], resident[batch][1])
        print(f"{name:28}batch {batch}{result[0] * 1e3:8.1f} ms, same bits: {same}", flush=True)
        return result[0] / resident[batch][0]

    overspill.offload(model, budget)
    for batch in BATCHES:
        show("All resident", batch, resident[batch])
        ratio = show("Overspill", batch, step(model, batch, 12))
        judge(f"Overspill / resident, batch {batch}", ratio, "at most 1.05", ratio <= 1.05)
        print(overspill.stats(model))
    del model
    if "--no-peers" not in sys.argv:
        free_memory()
        model = flux()
        with_diffusers(model, budget, [*model.transformer_blocks, *model.single_transformer_blocks])
        for batch in BATCHES:
            show(DIFFUSERS, batch, step(model, batch, 6))


if __name__ == "__main__":
    main()
