"""The peers, each set up to do its best within a budget."""

from collections.abc import Sequence
from typing import Any

import torch
from shared import GIB

ACCELERATE, DIFFUSERS = "accelerate", "diffusers, tuned by hand"


def with_accelerate(model: Any, budget: int) -> Any:
    from accelerate import dispatch_model, infer_auto_device_map

    placement = infer_auto_device_map(
        model.cpu(),
        max_memory={0: budget, "cpu": 64 * GIB},
        no_split_module_classes=list(model._no_split_modules),
    )
    return dispatch_model(model, placement)


def with_diffusers(model: Any, budget: int, layers: Sequence[Any] = ()) -> Any:
    """Group offloading takes no budget. So stream as few layers as fill it, evenly spread, and
    chain their prefetches in a circle, so that the next call's first is already on its way."""
    from diffusers.hooks import apply_group_offloading

    layers = layers or model.model.layers
    layer_bytes = sum(p.nbytes for layer in layers for p in layer.parameters()) // len(layers)
    excess = sum(p.nbytes for p in model.parameters()) - budget
    count = min(len(layers), -(-excess // layer_bytes) + 2)  # two are on the GPU at any time
    chosen = torch.nn.ModuleList(layers[(k + 1) * len(layers) // count - 1] for k in range(count))
    apply_group_offloading(
        torch.nn.ModuleDict({"layers": chosen}).cpu(),
        "cuda",
        offload_type="block_level",
        num_blocks_per_group=1,
        use_stream=True,
    )
    hooks = [layer._diffusers_hook.get_hook("group_offloading") for layer in chosen]
    for index, hook in enumerate(hooks):
        hooks[index - 1].next_group = hook.group
        hook.group.onload_self = False
    return model


RIVALS = {ACCELERATE: with_accelerate, DIFFUSERS: with_diffusers}
