import torch
from digest import show
from torch import distributed, nn

distributed.init_process_group("nccl", device_id=torch.device("cuda", 0))
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(4096, 4096).cuda())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(5):
    optimizer.zero_grad()
    model(torch.randn(8, 4096, device="cuda")).square().mean().backward()
    optimizer.step()
show(*model.parameters())
distributed.destroy_process_group()
