import torch
import triton
import triton.language as tl
from digest import show


@triton.jit
def stir(source, target, count, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(target + at, tl.sin(tl.load(source + (at + 12345) % count)) + tl.load(target + at) / 2)


torch.manual_seed(0)
arrays = [torch.randn(1 << 22, device="cuda") for _ in range(6)]
for step in range(3000):
    stir[(1 << 12,)](arrays[step % 6], arrays[(step + 1) % 6], 1 << 22, 1 << 10)
    if step % 10 == 0:  # or all would be queued between two moves
        torch.cuda.synchronize()
show(*arrays)
