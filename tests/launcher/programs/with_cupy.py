import cupy as cp
from digest import show

cp.cuda.set_allocator(cp.cuda.MemoryAsyncPool().malloc)
array = cp.arange(1 << 22, dtype="f4").reshape(2048, -1) % 13
for _ in range(200):
    array = cp.sort(cp.abs(cp.fft.fft(array)), axis=1).T % 7
show(array.get())
