"""These models are stacks of one layer, which hands its weights to any function."""

import torch
from torch import nn

import overspill
from tests.support.zoo import MIB, assert_same_calls, pair

WIDTH, LAYERS = 1024, 12


class Layer(nn.Module):
    def __init__(self, call, **weights):
        super().__init__()
        self.call = call
        for name, weight in weights.items():
            self.register_parameter(name, nn.Parameter(weight, requires_grad=False))

    def forward(self, input):
        return self.call(input, *self.parameters()).float().tanh()


def matrix(dtype=torch.float32):
    rows = WIDTH * 4 // dtype.itemsize  # each takes 4 MiB
    values = torch.randn(rows, WIDTH)
    return (values * (1 / 32 if dtype.is_floating_point else 20)).to(dtype)


def models(device, call, *dtypes, rows=32, share=0.6):
    def build():
        weights = ({f"w{n}": matrix(d) for n, d in enumerate(dtypes)} for _ in range(LAYERS))
        model = nn.Sequential(*(Layer(call, **each) for each in weights))
        return model, {"input": torch.randn(rows, WIDTH)}

    return pair(build, device, int(LAYERS * 4 * len(dtypes) * share) * MIB, pack=False)


def settled_pass(plain, paged, inputs):
    """Return what a pass stages and reads zero-copy, once the order has been learned."""
    assert_same_calls(plain, paged, inputs, calls=5)
    before = overspill.stats(paged)
    assert_same_calls(plain, paged, inputs, calls=1)
    after = overspill.stats(paged)
    return after.staged_bytes - before.staged_bytes, after.zero_copy_bytes - before.zero_copy_bytes


def assert_prefetched(plain, paged, inputs):
    assert settled_pass(plain, paged, inputs) == (overspill.stats(paged).slow_bytes, 0)
    assert overspill.stats(paged).exposed_bytes == 0
