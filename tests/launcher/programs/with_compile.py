import torch
from digest import show
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(*(m for _ in range(6) for m in (nn.Linear(2048, 2048), nn.GELU()))).cuda()
compiled = torch.compile(model, mode="reduce-overhead")
x = torch.randn(16, 2048, device="cuda")
with torch.no_grad():
    for _ in range(400):
        x = compiled(x).clone() + x.roll(1, 1).sin()
show(x)
