"""Move a running LoRA fine-tune to another process. It goes on to the same losses. It needs peft.

Usage: python examples/move_fine_tune.py [MODEL] [BUDGET]
"""

import multiprocessing
import os
import random
import sys
import tempfile

import peft
import torch
from transformers import AutoTokenizer

import overspill

NAME = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
BUDGET = sys.argv[2] if sys.argv[2:] else "256MiB"
STEPS, LEAVES_AT = 12, 3

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)


def begin(seed):
    random.seed(seed)
    torch.manual_seed(seed)
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32  # CPUs prefer it.
    adapters = peft.LoraConfig(r=8, lora_dropout=0.1, target_modules="all-linear")
    model = peft.get_peft_model(overspill.load(NAME, BUDGET, dtype=dtype), adapters).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "losses": []}


def train(state, has_moved=lambda state: False):
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), state["model"]
    while len(state["losses"]) < STEPS and not has_moved(state):
        a, b = random.randrange(50), random.randrange(50)
        batch = tokenizer(f"{a} plus {b} is {a + b}.", return_tensors="pt").to(model.device)
        (loss := model(**batch, labels=batch.input_ids).loss).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        state["losses"].append(loss.item())
    return state["losses"]


def destination(address, pipe):
    state = begin(seed=1)
    pipe.send("ready")
    pipe.send(train(overspill.receive(address, state)))


def main(address):
    processes = multiprocessing.get_context("spawn")
    pipe, its_end = processes.Pipe()
    processes.Process(target=destination, args=(address, its_end), daemon=True).start()
    its_end.close()
    unmoved = train(begin(seed=0))
    pipe.recv()

    with overspill.Migration(address, max_pause=5) as migration:
        state = begin(seed=0)
        here = train(state, lambda s: len(s["losses"]) >= LEAVES_AT and migration.step(s))
        if len(here) == STEPS:  # It finished before it could move.
            migration.stop_and_copy(state)

    there, pause = pipe.recv(), migration.progress.pause_seconds
    print("Losses:", *(f"{loss:.3f}" for loss in there))
    print(f"It moved after step {len(here)}, with a pause of {pause * 1e3:.0f} ms.")
    if there != unmoved:
        sys.exit("The losses differ.")
    print("The losses are those of a run that never moved.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(f"{folder}/fine-tune.sock")
