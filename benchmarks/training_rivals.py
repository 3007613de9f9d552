"""These are the peers for a full fine-tune. Neither pages activations, so both checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist


@contextmanager
def with_fsdp(model: Any) -> Iterator[tuple[Any, Any]]:
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for module in (*model.model.layers, model):
            fully_shard(module, offload_policy=CPUOffloadPolicy())
        yield model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    finally:
        dist.destroy_process_group()


@contextmanager
def with_torchao(model: Any) -> Iterator[tuple[Any, Any]]:
    from torchao.optim import CPUOffloadOptimizer

    options = {"offload_gradients": True, "lr": 1e-5, "fused": True}
    yield model, CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, **options)


TRAINING_RIVALS = {"FSDP2": (with_fsdp, True), "torchao": (with_torchao, False)}
"""Each has its set-up, and whether it can clip gradients."""
