"""A write to a paged cache's tensors has its unpaged effect, whenever and however it is made."""

from contextlib import ExitStack

import pytest
import torch
import transformers
from transformers import DynamicCache

import overspill
from overspill.torch import compat
from overspill.torch.kv_cache import write_back
from overspill.torch.patches import override_kernels
from tests.support.views import WAYS, graph
from tests.support.zoo import MIB, assert_same

pytestmark = pytest.mark.usefixtures("isolated")  # a late copy would hide a stale one

LAYERS = 3


@pytest.fixture
def model(device):
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=LAYERS, head_dim=128,
        num_attention_heads=2,
    )  # fmt: skip
    model = transformers.LlamaModel(config).requires_grad_(False)
    return overspill.offload(model, 2 * MIB, device=device)


def assert_alike(model, use):
    """`use` is given a cache and what adds a token to a layer of it."""

    def run(cache):
        def add(index, count=1):
            new = torch.randn(2, 1, 2, count, 128, generator=generator).to(model.device)
            return cache.update(*new, index)

        generator = torch.Generator().manual_seed(0)
        for count in (1100, 1):
            for index in range(LAYERS):
                add(index, count)
        seen = use(cache, add)
        return seen, [[each.clone() for each in add(index)] for index in range(LAYERS)]

    assert_same(run(overspill.KVCache(model)), run(DynamicCache()))
    assert overspill.stats(model).cache_bytes > 0


def write_after_the_prefetch(keep, cache, add):
    write = keep(cache.layers[1].keys)
    add(0)
    write()
    return add(1)[0].clone()


def keep_and_write_after_the_prefetch(keep, cache, add):
    add(0)
    keep(cache.layers[1].values)()
    return add(1)[1].clone()


def write_to_the_buffer_after_the_prefetch(keep, cache, add):
    write = keep(vars(cache.layers[1])["keys"])
    add(0)
    write()
    return add(1)[0].clone()


def keep_the_buffer_after_the_prefetch(keep, cache, add):
    add(0)
    keep(vars(cache.layers[1])["values"])()
    return add(1)[1].clone()


def write_to_what_update_returned(keep, cache, add):
    keep(add(0)[0])()


def write_to_what_update_returned_long_ago(keep, cache, add):
    write = keep(add(0)[1])
    add(1), add(2)
    write()


USES = [
    write_after_the_prefetch,
    keep_and_write_after_the_prefetch,
    write_to_the_buffer_after_the_prefetch,
    keep_the_buffer_after_the_prefetch,
    write_to_what_update_returned,
    write_to_what_update_returned_long_ago,
]


@pytest.mark.parametrize("keep", WAYS)
@pytest.mark.parametrize("use", USES)
def test_a_write_in_the_middle_of_a_pass(model, use, keep):
    assert_alike(model, lambda cache, add: use(keep, cache, add))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("use", USES)
def test_a_write_by_a_replayed_graph(model, use):
    assert_alike(model, lambda cache, add: use(graph, cache, add))


def test_keys_from_before_an_update_are_no_longer_the_cache(model):
    def use(cache, add):
        written, read = cache.layers[0].keys, cache.layers[1].keys
        for index in range(LAYERS):
            add(index)
        written.zero_()
        cache.layers[1].keys.zero_()
        return read

    assert_alike(model, use)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_fetches_each_layer_once_and_writes_none_back(device, dtype):
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=LAYERS, head_dim=128,
        num_attention_heads=4, num_key_value_heads=2,
    )  # fmt: skip
    model = transformers.LlamaModel(config).to(dtype).requires_grad_(False)
    overspill.offload(model, 2 * MIB, device=device)
    cache, token = overspill.KVCache(model), torch.ones(1, 1, dtype=torch.long, device=device)
    for index in range(LAYERS):
        cache.update(*torch.ones(2, 1, 2, 2100, 128, dtype=dtype, device=device), index)
    model(token, past_key_values=cache)
    held = sum(2 * vars(layer)["keys"].nbytes for layer in cache.layers)
    before = overspill.stats(model)
    model(token, past_key_values=cache)
    after = overspill.stats(model)
    assert (after.returned_bytes - before.returned_bytes, after.sent_bytes) == (held, 0)


def test_attention_does_not_count_as_a_write():
    """On a GPU its kernels ask for writable addresses, as this one does."""

    def wrap(name, run):
        def greedy(keys, *args, **kwargs):
            return [each.data_ptr() for each in args[:3]] and run(keys, *args, **kwargs)

        return write_back.keeping_clean(name, greedy)

    query, keys, values = (torch.randn(1, 2, 8, 8) for _ in range(3))
    expected = torch.nn.functional.scaled_dot_product_attention(query, keys, values, scale=2.0)
    compat.mark_clean(keys)
    with ExitStack() as undo:
        override_kernels(["_scaled_dot_product_flash_attention_for_cpu"], wrap, "CPU", undo)
        got = torch.nn.functional.scaled_dot_product_attention(query, keys, values, scale=2.0)
    assert_same(got, expected)
    assert (compat.is_clean(keys), compat.is_clean(values)) == (True, False)
