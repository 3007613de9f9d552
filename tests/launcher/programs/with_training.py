import torch
from digest import show
from torch import nn

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
model = nn.Sequential(
    *(nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten()),
    *(layer for _ in range(4) for layer in (nn.Linear(4096, 4096), nn.GELU())),
).cuda()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
for _ in range(90):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = (model(torch.randn(64, 8, 16, 16, device="cuda")) - 1).square().mean()
    assert loss.isfinite()
    loss.backward()
    torch.cuda.synchronize()  # or all would be queued between two moves
    optimizer.step()
show(*model.parameters())
