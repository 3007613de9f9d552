"""384 MiB of weights are read by one kind of kernel, eagerly and then from a CUDA graph."""

import sys

import torch
import triton
import triton.language as tl
from digest import show
from torch import nn

WIDTH = 4096
torch.manual_seed(0)
torch.set_grad_enabled(False)
torch.set_default_dtype(torch.bfloat16)
torch.set_default_device("cuda")


@triton.jit
def matrix_vector(x, weight, y, width: tl.constexpr):
    at = tl.arange(0, width)
    row = tl.load(weight + tl.program_id(0) * width + at).to(tl.float32)
    tl.store(y + tl.program_id(0), tl.sum(row * tl.load(x + at)).to(tl.bfloat16))


class ByTriton(nn.Linear):
    def forward(self, x):
        matrix_vector[(WIDTH,)](x, self.weight, y := torch.empty_like(x), WIDTH)
        return y


def layer(kind):
    if kind == "nf4":
        import bitsandbytes

        wide = bitsandbytes.nn.Linear4bit(WIDTH, 4 * WIDTH, False, torch.bfloat16, quant_type="nf4")
        return nn.Sequential(wide.to("cuda"), nn.GLU(), nn.GLU(), nn.RMSNorm(WIDTH))
    linear = (ByTriton if kind == "triton" else nn.Linear)(WIDTH, WIDTH, False)
    return nn.Sequential(linear, nn.RMSNorm(WIDTH))


model, x = nn.Sequential(*(layer(sys.argv[1]) for _ in range(12))), torch.randn(1, WIDTH)
for _ in range(20):
    show(model(x))
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = model(x)
for step in range(100):
    x.normal_()
    if step == 50:
        for weight in model.parameters():
            weight.data.copy_(weight.data.flip(0))
    graph.replay()
    show(result)
show(model(x))
