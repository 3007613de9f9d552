import numpy as np
from digest import show

np.row_stack = np.vstack  # Numba's CUDA target needs it, and NumPy 2.5 has dropped it
from numba import cuda  # noqa: E402


@cuda.jit
def stir(source, target):
    at = cuda.grid(1)
    target[at] = source[(at + 12345) % source.size] * 3 + at


array = cuda.to_device(np.arange(1 << 22, dtype=np.uint32))
for _ in range(800):
    following = cuda.device_array_like(array)
    stir[1 << 14, 256](array, following)
    array = following
show(array.copy_to_host())
