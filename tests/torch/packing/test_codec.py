"""The kernels against NumPy. Without a GPU they run in Triton's interpreter."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from overspill.torch.packing import codec
from overspill.torch.packing.form import FORMS
from tests.support import packing_reference as reference

GUARD = 64
every_type = pytest.mark.parametrize("dtype", FORMS, ids=str)


def round_trip(raw, form):
    """Return the packed bytes. Nothing may be written beyond either result."""
    scanned = codec.scan(raw, form)
    packed, back = (
        torch.full([size + GUARD], 0xA5, dtype=torch.uint8, device=raw.device)
        for size in (scanned.packed_bytes, raw.numel())
    )
    codec.pack(raw, scanned, packed[:-GUARD])
    codec.unpack_tensor(packed[:-GUARD], form, back, raw.numel())
    assert torch.equal(back[:-GUARD], raw)
    assert packed[-GUARD:].eq(0xA5).all()
    assert back[-GUARD:].eq(0xA5).all()
    return packed[:-GUARD]


def check(values, dtype, device):
    raw = values.view(torch.uint8)
    packed = round_trip(raw.to(device), FORMS[dtype]).cpu()
    assert np.array_equal(packed.numpy(), reference.pack(raw.numpy(), FORMS[dtype]))
    return packed.numel() / raw.numel()


@every_type
def test_chosen_experts_are_gathered_and_counted(kernel_device, dtype):
    form, chosen = FORMS[dtype], torch.tensor([2, 0, 2], device=kernel_device)
    stack = (torch.randn(3, 2 * form.raw_tile_bytes // dtype.itemsize) / 50).to(
        kernel_device, dtype
    )
    packed = round_trip(stack.view(torch.uint8).flatten(), form)
    gathered, counts = torch.zeros_like(stack), torch.zeros_like(chosen)
    codec.gather(packed.data_ptr(), form, chosen, counts, gathered)
    assert torch.equal(gathered, stack[chosen])
    assert counts.tolist() == [1, 0, 2]


def noise(nbytes, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).integers(256, size=nbytes, dtype="u1"))


@pytest.mark.parametrize(
    ("dtype", "most"), [(torch.bfloat16, 0.72), (torch.float16, 0.91), (torch.float32, 0.86)]
)
def test_weights_shrink(kernel_device, dtype, most):
    weights = torch.randn(1 << 15, generator=torch.Generator().manual_seed(0)) * 0.02
    assert check(weights.to(dtype), dtype, kernel_device) < most


@every_type
@pytest.mark.slow
def test_every_head_survives(kernel_device, dtype):
    """That is NaNs with each payload, infinities, subnormals and both zeros. In order, most lie in
    their tile's window; shuffled, most are patches."""
    heads = torch.arange(1 << 16).to(torch.int16)
    for order in (
        heads,
        heads[torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0))],
    ):
        tails = [noise(2 << 16).view(torch.int16)] * (dtype.itemsize == 4)
        check(torch.stack([*tails, order], 1).flatten(), dtype, kernel_device)


@every_type
@pytest.mark.parametrize("value", [0.0, -0.0, float("inf"), float("nan")])
def test_a_constant_shrinks(kernel_device, dtype, value):
    assert check(torch.full([1 << 14], value, dtype=dtype), dtype, kernel_device) < 0.88


@every_type
@settings(max_examples=6)
@given(tiles=st.integers(0, 2), rest=st.integers(1, 4000), seed=st.integers(0, 99))
def test_random_bits_of_any_length(kernel_device, dtype, tiles, rest, seed):
    nbytes = tiles * FORMS[dtype].raw_tile_bytes + rest * dtype.itemsize
    assert check(noise(nbytes, seed), dtype, kernel_device) > 1


@pytest.mark.gpu
def test_more_than_2_to_the_31_values():
    values = torch.empty((1 << 31) + (1 << 30) + 12345, dtype=torch.bfloat16, device="cuda")
    for part in values.split(1 << 28):
        part.normal_()
    packed = round_trip(values.view(torch.uint8), FORMS[torch.bfloat16])
    assert 1 << 32 < packed.numel() < 0.72 * values.nbytes


@every_type
def test_a_redirected_copy_unpacks_to_the_bytes_at_another_address(kernel_device, dtype):
    form = FORMS[dtype]
    count = (2 * form.raw_tile_bytes + 400) // dtype.itemsize
    old, new = (torch.randn(count, device=kernel_device).to(dtype).view(torch.uint8) for _ in "12")
    scanned = codec.scan(old, form)
    codec.pack(old, scanned, packed := old.new_empty(scanned.packed_bytes))
    codec.redirect(packed, form, new.data_ptr(), len(new))
    codec.unpack_tensor(packed, form, unpacked := old.new_zeros(len(old) + 16), len(old))
    assert torch.equal(unpacked, torch.cat([new, new.new_zeros(16)]))
