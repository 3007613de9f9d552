"""Weights that are written past PyTorch, through pointers from before anything spilled."""

import gc
import sys

import cupy
import torch
from digest import show
from torch import nn

torch.manual_seed(0)
torch.set_grad_enabled(False)
torch.set_default_dtype(torch.bfloat16)
torch.set_default_device("cuda")

model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(24)))
for weight in model.parameters():
    weight.normal_(std=1 / 64)
views = [cupy.from_dlpack(weight.detach().view(torch.int16)) for weight in model.parameters()]
aliases = [torch.from_dlpack(view) for view in views]
table = cupy.array([view.data.ptr for view in views], dtype=cupy.uint64)
source = "(short **table, int layer) { table[layer][blockIdx.x * 256 + threadIdx.x] ^= -32768; }"
flip = cupy.RawKernel(f'extern "C" __global__ void flip{source}', "flip")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    for weight in model.parameters():
        weight[:8].neg_()
gc.freeze()

write = {
    "alias": lambda layer: aliases[layer][:8].bitwise_xor_(-32768),
    "copy": lambda layer: views[layer][0].data.copy_from_device(views[layer][layer + 1].data, 8192),
    "table": lambda layer: flip((128,), (256,), (table, cupy.int32(layer))),
    "graph": lambda _: graph.replay(),
}[sys.argv[1]]
x = torch.randn(2, 4096)
for _ in range(20):
    show(model(x))
for layer in range(len(model)):
    write(layer)
show(model(x))
for layer in range(len(model)):
    model[layer].register_forward_pre_hook(lambda *_, layer=layer: [write(layer), None][1])
for _ in range(4):
    show(model(x))
