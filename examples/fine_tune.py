"""Teach a model to add, with LoRA, in a budget smaller than its weights. It needs peft.

Usage: python examples/fine_tune.py [MODEL] [BUDGET]
"""

import sys

import peft
import torch
import transformers

import overspill

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
budget = sys.argv[2] if sys.argv[2:] else "256MiB"
dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32  # faster on most CPUs

model = overspill.load(name, budget, dtype=dtype)  # in place of from_pretrained
model = peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules="all-linear"))

tokenizer = transformers.AutoTokenizer.from_pretrained(name)
sums = [tokenizer(f"{a} plus {b} is {a + b}.") for a in range(10, 50) for b in range(10, 50)]
trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments("adder", max_steps=10, learning_rate=1e-3, logging_steps=2),
    train_dataset=[{**each, "labels": each["input_ids"]} for each in sums],
)
trainer.train()
print(overspill.stats(model))
