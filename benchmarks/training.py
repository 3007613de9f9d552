"""Time steps of 8,192 tokens: a full fine-tune of Llama 3.2 3B's shape, and LoRA on the 8B's.

Usage: python benchmarks/training.py [full] [peers] [lora]
       overspill run --budget 26GB -- python benchmarks/training.py plain
"""

import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers
from shared import GIB, PeakMemory, free_memory, judge, link_speed, llama_8b, llama_config
from training_rivals import TRAINING_RIVALS

import overspill

BATCH, LENGTH = 4, 2048
SHARE_OF_MEMORY = 0.4
LOGITS = 4 * BATCH * LENGTH * 128256
WORKING_MEMORY = 7 * LOGITS // 2 + GIB  # for the loss and its backward pass, and the context


class Result(NamedTuple):
    seconds: float
    phases: list[float]
    """These are the seconds of the forward pass, the backward pass and the optimizer's step."""
    peak: int


def llama_3b(checkpointing: bool = False) -> Any:
    config = llama_config(28, 3072)
    config.update({"intermediate_size": 8192, "tie_word_embeddings": True})
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if checkpointing:
        model.gradient_checkpointing_enable()
    return model.train()


def adamw(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)


def loss_of(model: Any) -> torch.Tensor:
    tokens = torch.randint(128256, (BATCH, LENGTH), device="cuda")
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def measure(
    name: str, model: Any, optimizer: Any, *, clip: bool = True, ballast: int = 0, steps: int = 6
) -> Result:
    """Return the medians of the later half of the steps, and the peak of all of them."""

    def clock() -> float:
        torch.cuda.synchronize()
        return time.perf_counter()

    rows = []
    with PeakMemory() as memory:
        for _ in range(steps):
            start, loss, forward = clock(), loss_of(model), clock()
            loss.backward()
            backward = clock()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            rows.append((forward - start, backward - forward, clock() - backward))
    later = rows[steps // 2 :]
    phases = [statistics.median(column) for column in zip(*later, strict=True)]
    result = Result(statistics.median(map(sum, later)), phases, memory.peak - ballast)
    cells = "".join(f"{each * 1e3:10.0f}" for each in (*phases, result.seconds, sum(rows[0])))
    print(f"{name:44}{cells}{result.peak / 1e9:9.1f}", flush=True)
    return result


@contextmanager
def card_of(nbytes: int) -> Iterator[int]:
    """Fill the rest of the card, and give how much that took."""
    free_memory()
    room = nbytes - PeakMemory.now()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - room, dtype=torch.uint8, device="cuda")
    yield ballast.nbytes


def saved_bytes(model: Any) -> int:
    """Return what a forward pass saves, without the weights and the logits."""
    storages = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: storages.add(t.untyped_storage()), id):
        loss_of(model)
    storages -= {weight.untyped_storage() for weight in model.parameters()}
    return sum(storage.nbytes() for storage in storages if storage.nbytes() != LOGITS)


def floor(resident: Result, weights: int, saved: int, budget: int, links: list[float]) -> float:
    """What a phase touches beyond the budget must cross. A step also writes all but gradients."""
    one_way, both_ways = links
    passes = max(0, weights + saved - budget) / one_way
    read, written = (max(0, count * weights - budget) for count in (4, 3))
    crossing = (passes, passes, max(read / one_way, (read + written) / both_ways))
    return sum(map(max, resident.phases, crossing))


def full(links: list[float], with_peers: bool) -> None:
    model = llama_3b()
    weights, optimizer = sum(p.nbytes for p in model.parameters()), adamw(model)
    saved = {False: saved_bytes(model)}
    resident = {False: measure("All resident", model, optimizer)}
    model.gradient_checkpointing_enable()
    saved[True] = saved_bytes(model)
    resident[True] = measure("All resident, checkpointing", model, optimizer)
    del model, optimizer

    allowed = int(resident[False].peak * SHARE_OF_MEMORY)
    # Gradients come after the loss, so they share its memory, unless activations fill the budget.
    budgets = {False: allowed - WORKING_MEMORY}
    budgets[True] = budgets[False] + weights - saved[True]
    ours, peers = {}, []
    with card_of(allowed) as ballast:
        for checkpointing, budget in budgets.items():
            free_memory()
            model = overspill.offload(llama_3b(checkpointing), budget)
            name, optimizer = "Overspill" + ", checkpointing" * checkpointing, adamw(model)
            ours[checkpointing] = measure(name, model, optimizer, ballast=ballast, steps=8)
            print(overspill.stats(model))
            del model, optimizer
        for name, (set_up, clips) in TRAINING_RIVALS.items() if with_peers else ():
            free_memory()
            with set_up(llama_3b(checkpointing=True)) as (model, optimizer):
                label = f"{name}, checkpointing{'' if clips else ', no clipping'}"
                peers.append(measure(label, model, optimizer, clip=clips, ballast=ballast, steps=4))
            del model, optimizer
    print(f"{allowed / 1e9:.1f} GB allowed, {saved[False] / 1e9:.1f} GB of activations")
    for checkpointing, result in ours.items():
        name = "Overspill" + ", checkpointing" * checkpointing
        budget = budgets[checkpointing]
        least = floor(resident[checkpointing], weights, saved[checkpointing], budget, links)
        ratio = result.seconds / least
        judge(f"{name} / {least * 1e3:.0f} ms floor", ratio, "at most 1.25", ratio <= 1.25)
        if peers:
            ratio = min(peer.seconds for peer in peers) / result.seconds
            judge(f"Best peer / {name}", ratio, "at least 1.5", ratio >= 1.5)


def lora() -> None:
    import peft

    results = []
    for name, budget in (("LoRA, all resident", None), ("LoRA, Overspill in 8 GiB", 8 * GIB)):
        free_memory()
        model = overspill.offload(llama_8b(), budget) if budget else llama_8b()
        model.gradient_checkpointing_enable()
        config = peft.LoraConfig(r=16, target_modules="all-linear")
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=False).train()
        results.append(measure(f"{name}, checkpointing", model, adamw(model), steps=8))
        stats = overspill.stats(model)
        del model
    print(stats)
    ratio = results[1].seconds / results[0].seconds
    judge("LoRA: Overspill / resident", ratio, "at most 1.10", ratio <= 1.10)


def main() -> None:
    chosen = sys.argv[1:] or ["full", "peers", "lora"]
    if chosen == ["plain"]:
        model = llama_3b(checkpointing=True)
        measure("Plain PyTorch, checkpointing", model, adamw(model), steps=12)
        return
    links = [link_speed(), link_speed(both_ways=True)]
    print(f"{torch.cuda.get_device_name()}, random weights")
    print(f"link {links[0] / 1e9:.1f} GB/s, and {links[1] / 1e9:.1f} both ways at once")
    columns = ("forward", "backward", "step", "in all", "the first")
    print(f"{'ms':44}{''.join(f'{column:>10}' for column in columns)}  peak GB")
    if "lora" in chosen:
        lora()
    if "full" in chosen:
        full(links, "peers" in chosen)


if __name__ == "__main__":
    main()
