"""Outside code finds a spilled layer's keys and values laid out as they are unpaged."""

import copy
import ctypes
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import transformers
from transformers import DynamicCache

import overspill
from overspill.torch.kv_cache import strides
from overspill.torch.kv_cache.cache import paging_of
from tests.support.zoo import MIB, assert_same

pytestmark = [
    pytest.mark.usefixtures("isolated", "late_copies"),
    pytest.mark.filterwarnings("ignore:.*this is a Unpaged"),
]


@pytest.fixture
def model(device):
    config = transformers.Qwen3Config(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=3, head_dim=128,
        num_attention_heads=2, num_key_value_heads=2, use_sliding_window=True, sliding_window=590,
        layer_types=["sliding_attention", "full_attention", "full_attention"],
    )  # fmt: skip
    model = transformers.Qwen3Model(config).requires_grad_(False)
    return overspill.offload(model, 2 * MIB, device=device)


def step(model, cache):
    batch = len(vars(cache.layers[0])["keys"])
    token = torch.ones(batch, 1, dtype=torch.long, device=model.device)
    return model(token, past_key_values=cache).last_hidden_state


class Unpaged(DynamicCache):
    pass


def caches(model):
    """Return a cache with every layer spilled, and its like that is not paged."""
    pair = overspill.KVCache(model), Unpaged(config=model.config)
    new = torch.randn(3, 2, 2, 2, 600, 128, device=model.device)
    for cache in pair:
        for index in range(3):
            cache.update(*new[index], index)
        step(model, cache)
    assert overspill.stats(model).cache_bytes >= 3 * 2 * MIB
    return pair


def seen_in(layers):
    tensors = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
    assert {type(tensor) for tensor in tensors} == {torch.Tensor}
    layouts = torch.tensor([(*each.stride(), each.storage_offset()) for each in tensors])
    return layouts, [each.clone() for each in tensors], [each.sum() for each in tensors]


def is_on_pages(cache):
    return not any(each.untyped_storage().resizable() for layer in cache for each in layer[:2])


def write_through_flatten(cache):
    cache.layers[1].values.flatten(2)[:, :, :256] = 0


def write_through_view(cache):
    cache.layers[2].keys.view(2, -1)[1, 1000:9000] = 1


def write_through_a_shallow_copy(cache):
    copy.copy(cache.layers[1]).values.view(-1)[:9000] = 1


def crop(cache):
    for layer in cache.layers[1:]:
        layer.crop(-3)
    return cache.layers


def select(cache):
    cache.batch_select_indices(torch.tensor([1, 0], device=cache.layers[0].device))


def reorder(cache):
    cache.reorder_cache(torch.tensor([1, 0]))


def copy_cache(cache):
    return copy.deepcopy(cache).layers


def copy_layers(cache):
    return copy.deepcopy(cache.layers)


def pickle_cache(cache):
    data = pickle.dumps(cache)
    assert b"overspill" not in data
    return pickle.loads(data).layers


@pytest.mark.parametrize(
    "use",
    [
        write_through_flatten, write_through_view, write_through_a_shallow_copy, crop, select,
        reorder, copy_cache, copy_layers, pickle_cache,
    ],
)  # fmt: skip
def test_strides_and_results_are_the_unpaged_ones(model, use):
    def run(cache):
        seen = seen_in(use(cache) or cache.layers)
        return seen, None if use is crop else [step(model, cache) for _ in range(2)]

    assert_same(*map(run, caches(model)))


@pytest.mark.parametrize("device", ["cpu"])
def test_an_address_leads_to_the_unpaged_layout(model):
    def run(cache):
        ctypes.memset(cache.layers[1].values.data_ptr() + 4096, 0, 65536)
        return step(model, cache)

    assert_same(*map(run, caches(model)))


@pytest.mark.parametrize("device", ["cpu"])
def test_another_process_is_sent_a_copy(model):
    paged, plain = caches(model)
    assert_same(seen_in(pickle.loads(ForkingPickler.dumps(paged)).layers), seen_in(plain.layers))
    assert is_on_pages(paged)


def test_compiled_code_finds_the_same_strides(model):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def write(layer):
        layer.values.flatten(2)[:, :, :256] = 0
        return layer.update(layer.keys[:, :, :1], layer.values[:, :, -1:])

    def run(cache):
        return [write(layer) for layer in cache.layers[1:] * 2], seen_in(cache.layers)

    assert_same(*map(run, reversed(caches(model))))


def test_a_cache_that_is_made_in_compiled_code_still_compiles(model):
    def fill(new):
        cache = DynamicCache()
        return [cache.update(new, new, 0) for _ in range(2)], cache.layers[0].keys

    caches(model)
    new = torch.randn(1, 1, 2, 4, device=model.device)
    assert_same(torch.compile(fill, backend="eager", fullgraph=True)(new), fill(new))


def test_a_capture_records_no_copy(model, monkeypatch):
    cache, _ = caches(model)
    with monkeypatch.context() as patch:
        patch.setattr(paging_of(cache).kv_pool.pool.backend, "is_capturing", lambda: True)
        patch.setattr(strides, "unpaged_copy", lambda _: pytest.fail("a copy was recorded"))
        captured = cache.layers[1].keys
    assert cache.layers[1].keys is captured


def test_reading_every_layer_takes_no_more_memory(model):
    cache, _ = caches(model)
    before = overspill.stats(model).cache_bytes
    for _ in range(2):
        assert is_on_pages(cache)
        step(model, cache)
    assert overspill.stats(model).cache_bytes == before


@pytest.mark.parametrize("is_released", [False, True])
def test_layers_outlive_their_cache_or_their_budget(model, is_released):
    paged, plain = caches(model)
    layers = paged.layers
    if is_released:
        overspill.release(model)
    else:
        del paged
    assert_same(seen_in(layers), seen_in(plain.layers))
    assert is_on_pages((layer.keys, layer.values) for layer in layers)


def test_what_transformers_and_checkpoints_do_rewrites_no_layer(model, monkeypatch, tmp_path):
    cache, _ = caches(model)
    monkeypatch.setattr(strides, "unpaged_copy", lambda _: pytest.fail("a layer was rewritten"))
    step(model, cache)
    reorder(cache)
    crop(cache)
    assert [cache.get_seq_length(index) for index in range(3)] == [602, 599, 599]
    overspill.checkpoint(tmp_path / "saved", {"cache": cache})
