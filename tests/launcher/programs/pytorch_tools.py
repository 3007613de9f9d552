"""The profiler, memory statistics, data loaders and `record_stream`, with weights that spill."""

import torch
from digest import show
from torch import nn
from torch.profiler import ProfilerActivity, profile

if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8))).cuda()
    data = torch.utils.data.TensorDataset(torch.randn(32, 2048))
    for method in ("fork", "spawn"):
        options = {"num_workers": 1, "multiprocessing_context": method, "pin_memory": True}
        show(*(model(x.cuda()) for (x,) in torch.utils.data.DataLoader(data, 8, **options)))

    x = torch.ones(8, 2048, device="cuda")
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        model(x).sum().item()
    names = [event.name for event in profiler.events() if event.device_type.name == "CUDA"]
    kernels = [name for name in names if not name.startswith("Mem")]
    assert len(kernels) >= 8
    print(kernels, torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved())

    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1 << 30)
    for layer in model:
        layer.weight.record_stream(side)
    del model, layer
    print(torch.cuda.memory_stats()["active_bytes.all.current"] >= 8 * 2048 * 2048 * 4)
