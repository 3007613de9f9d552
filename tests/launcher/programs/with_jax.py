import os

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"  # else timings choose the algorithm

import jax
import numpy as np
from digest import show

assert jax.default_backend() == "gpu"
weights = [jax.random.normal(jax.random.key(n), (2048, 2048)) / 32 for n in range(6)]
step = jax.jit(lambda x, weight: jax.numpy.sin(x @ weight))
x = jax.numpy.ones((64, 2048))
for number in range(3000):
    x = step(x, weights[number % 6])
    if number % 10 == 0:  # or all would be queued between two moves
        x.block_until_ready()
show(np.asarray(x))
