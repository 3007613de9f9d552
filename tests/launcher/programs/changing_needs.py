"""In 256 MiB: a model that fits, then outgrown activations that make it spill, then room again."""

import sys
import time

import torch
from digest import show
from torch import nn


def is_staging():
    return bool(getattr(sys.modules.get("overspill.torch.weights.registry"), "discover", None))


def call(times):
    for _ in range(times):
        result = model(x)
        time.sleep(0.002)
    show(result)
    staging.append("on" if is_staging() else "off")


torch.manual_seed(0)
torch.set_grad_enabled(False)
model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8))).cuda()
if sys.argv[1] == "compiled":
    model = torch.compile(model.forward)
x, staging = torch.randn(8, 2048, device="cuda"), []
call(5)

ballast = torch.ones(160 << 20, dtype=torch.uint8, device="cuda")
for mebibytes in (40, 50, 60, 70):  # none fits in the blocks that the others leave behind
    torch.ones(mebibytes << 20, dtype=torch.uint8, device="cuda")
call(50)
reserved = torch.cuda.memory_reserved()

del ballast
torch.cuda.empty_cache()
call(500)
print(reserved, ",".join(staging))
