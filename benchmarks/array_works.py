"""These are the three workloads of arrays.py. Each runs on any tensors that a kernel can reach."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

WIDTH = 8192
THREADS = 256


@functools.cache
def kernel(name: str) -> Any:
    import cupy

    return cupy.RawKernel(Path(__file__).with_name("arrays.cu").read_text(), name)


def launch(name: str, grid: tuple[int, ...], *arguments: torch.Tensor | int) -> None:
    """Launch on the default stream, which PyTorch and CuPy share."""
    words = (np.int64(each.data_ptr() if torch.is_tensor(each) else each) for each in arguments)
    kernel(name)(grid, (THREADS,), tuple(words))


class Matmul:
    """This multiplies a tall matrix by a square one that stays on the GPU."""

    dtype, halo = torch.bfloat16, 0

    def __init__(self) -> None:
        self.right = torch.randn(WIDTH, WIDTH, dtype=self.dtype, device="cuda") / WIDTH**0.5

    def __call__(self, source: torch.Tensor, target: torch.Tensor, above: int) -> None:
        torch.mm(source, self.right, out=target)


class Stencil:
    """Each cell becomes the mean of itself and its four neighbours."""

    dtype, halo = torch.float32, 1

    def __call__(self, source: torch.Tensor, target: torch.Tensor, above: int) -> None:
        launch(
            "stencil", (WIDTH // THREADS, len(target)), source, target, len(source), above, WIDTH
        )


def random_graph(vertices: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return where each vertex's edges start, and their ends. A vertex has 1 to 63."""
    degrees = torch.randint(1, 64, (vertices + 1,), device="cuda")
    starts = degrees.cumsum(0) - degrees[0]
    return starts, torch.randint(vertices, (int(starts[-1]),), dtype=torch.int32, device="cuda")


def breadth_first(depths: torch.Tensor, expand: Callable[[torch.Tensor, int], None]) -> None:
    depths.fill_(-1)
    depths[:1].fill_(0)
    goes_on, level = torch.ones(1, dtype=torch.int32, device="cuda"), 0
    while goes_on.item():
        expand(goes_on.zero_(), level)
        level += 1
