"""These models are large enough for packing to pay."""

import copy
import functools

import torch
from torch import nn

import overspill
from tests.support.packing_doubles import make_packable
from tests.support.zoo import assert_same_calls, pair

LAYERS = 12


@functools.lru_cache(1)
def built(device, dtype, layers, width):
    """Once, since filling it takes longer than most tests."""
    torch.manual_seed(0)
    linear = (
        nn.utils.skip_init(nn.Linear, width, 2 * width, dtype=dtype, device=device)
        for _ in range(layers)
    )
    model = nn.Sequential(*(part for layer in linear for part in (layer, nn.GLU())))
    for layer in model[::2]:
        layer.weight.data.normal_(std=2 * width**-0.5)
        layer.bias.data.normal_(std=0.01)
        if device == "cpu":
            make_packable(layer.weight)
    return model


def packed_pair(device, share=0.65, dtype=torch.bfloat16, rows=2, layers=LAYERS, **options):
    width = 4096 if device == "cuda" else 2048

    def build():
        model = copy.deepcopy(built(device, dtype, layers, width))
        return model, {"input": torch.randn(rows, width, dtype=dtype, device=device)}

    return pair(build, device, int(layers * 2 * width**2 * dtype.itemsize * share), **options)


def warmed_up(device, **options):
    plain, paged, inputs = packed_pair(device, **options)
    assert_same_calls(plain, paged, inputs, calls=3)
    assert overspill.stats(paged).packed_bytes > 0
    return plain, paged, inputs


def staged_in_a_call(plain, paged, inputs):
    before = overspill.stats(paged).staged_bytes
    assert_same_calls(plain, paged, inputs, calls=1)
    return overspill.stats(paged).staged_bytes - before
