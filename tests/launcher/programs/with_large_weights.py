"""768 MiB of bf16 weights: decoding, a merge, a long prompt, and then another such model."""

import torch
from digest import show
from torch import nn

torch.manual_seed(0)
torch.set_grad_enabled(False)
torch.set_default_dtype(torch.bfloat16)
torch.set_default_device("cuda")


def call(model, rows, times):
    x = torch.randn(rows, 4096)
    for _ in range(times):
        show(model(x))


for _ in range(2):
    layers = (nn.Linear(4096, 8192) for _ in range(12))
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.GLU())))
    for weight in model.parameters():
        weight.normal_(std=1 / 32)
    call(model, 2, 30)
    model[4].weight.data += 1 / 64
    call(model, 2, 10)
    call(model, 2048, 2)
    call(model, 2, 10)
    del model, weight
