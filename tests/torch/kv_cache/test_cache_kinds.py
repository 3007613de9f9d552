"""A paged cache keeps its type, and every kind of layer is paged or reported."""

import copy
import functools
import gc
import pickle
import warnings

import pytest
import torch
import transformers
from transformers import DynamicCache, StaticCache

import overspill
from overspill.torch.compat import caches
from overspill.torch.storage import ordinary_bytes, tensors_in
from tests.support.zoo import MIB, assert_same

pytestmark = pytest.mark.usefixtures("isolated", "late_copies")

SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
INDEXED = {
    "first_k_dense_replace": 2,
    "kv_lora_rank": 2048,
    "q_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "index_n_heads": 1,
    "index_head_dim": 2048,
    "index_topk": 8,
}
RECURRENT = {"state_size": 2048, "num_heads": 2, "head_dim": 32, "n_groups": 1, "chunk_size": 4}
KINDS = {
    "deepseek_v32": INDEXED,
    "glm_moe_dsa": INDEXED,
    "llama": {"head_dim": 1024},
    "mamba2": RECURRENT,
}


def twins(device, kind):
    config = transformers.AutoConfig.for_model(kind, **SMALL | KINDS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    return copy.deepcopy(model).to(device), overspill.offload(model, 2 * MIB, device=device)


def tokens(device, length=40):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(1, 64, (8, length), generator=generator).to(device)


def cache_in(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


def contents(cache):
    return list(tensors_in(vars(layer) for layer in cache.layers))


@pytest.mark.parametrize(
    ("kind", "beams"), [("deepseek_v32", 1), ("glm_moe_dsa", 2), ("mamba2", 1)]
)
def test_indexed_and_recurrent_layers_are_paged(device, kind, beams):
    plain, paged = twins(device, kind)
    options = {"output_logits": True, "return_dict_in_generate": True, "num_beams": beams}
    prompt = tokens(device, 4 if kind == "mamba2" else 40)[: 8 // beams]
    expected, got = (each.generate(prompt, max_new_tokens=3, **options) for each in (plain, paged))
    cache = cache_in(got)
    assert_same((got.logits, contents(cache)), (expected.logits, contents(cache_in(expected))))
    for each in (cache, copy.deepcopy(cache)):
        assert_same(contents(each), contents(cache))
        ordinary = (tensor for tensor in contents(each) if tensor.untyped_storage().resizable())
        assert ordinary_bytes(ordinary, prompt.device) < 2 * MIB
    stats = overspill.stats(paged)
    assert stats.cache_bytes >= 16 * MIB
    assert stats.peak_fast_bytes <= stats.budget_bytes


def test_it_keeps_its_type_and_attributes(device):
    plain, paged = twins(device, "llama")
    expected = cache_in(plain(tokens(device)))
    made, given = cache_in(paged(tokens(device))), overspill.KVCache(paged)
    paged(tokens(device), past_key_values=given)
    for cache in (made, given, copy.copy(given), copy.deepcopy(given)):
        assert isinstance(cache, overspill.KVCache)
        for ours, theirs in zip((cache, *cache.layers), (expected, *expected.layers), strict=True):
            assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())
        assert {type(tensor) for tensor in contents(cache)} == {torch.Tensor}
    assert not isinstance(expected, overspill.KVCache)


@pytest.mark.parametrize("make", [overspill.KVCache, lambda m: DynamicCache(config=m.config)])
def test_generate_does_not_start_to_compile_a_recurrent_model(device, monkeypatch, make):
    _, paged = twins(device, "mamba2")
    compiled, cache, config = [], make(paged), transformers.CompileConfig()
    config._compile_all_devices = True
    monkeypatch.setattr(paged, "get_compiled_call", lambda *_: compiled.append(1) or paged)
    name = "cache_params" if "cache_params" in paged.forward.__annotations__ else "cache"
    for length in (1, 3):
        paged.generate(
            tokens(device, length)[:1], max_new_tokens=2, compile_config=config, **{name: cache}
        )
    assert not compiled


class Renamed(DynamicCache):
    def __getstate__(self):
        return vars(self) | {"was_copied": True}


@pytest.mark.parametrize(
    "make", [lambda config: StaticCache(config, 48), lambda config: Renamed(config=config)]
)
def test_a_cache_that_is_not_paged_is_reported_once_with_its_size(device, make):
    _, paged = twins(device, "llama")
    cache = make(paged.config)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", overspill.OverspillWarning)
        for length in (40, 1):
            paged(tokens(device, length), past_key_values=cache)
    (message,) = (str(w.message) for w in seen if w.category is overspill.OverspillWarning)
    assert message.startswith(f"{12 if type(cache) is StaticCache else 10} MiB of the KV cache")
    assert type(cache).__name__ in message


def test_keys_that_need_gradients_are_reported(device):
    _, paged = twins(device, "llama")
    with pytest.warns(overspill.OverspillWarning, match="10 MiB of the KV cache.*use_cache=False"):
        paged.requires_grad_()(tokens(device))


def test_a_subclass_is_still_copied_in_its_own_way(device):
    overspill.KVCache(twins(device, "llama")[1])
    for make in (copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))):
        assert make(Renamed()).was_copied


def test_a_transformers_that_has_changed_is_reported_and_left_alone(device, monkeypatch):
    plain, paged = twins(device, "llama")
    monkeypatch.setattr(caches, "LAYERWISE_METHODS", ("a_method_that_has_gone",))
    monkeypatch.setattr(caches, "is_supported", functools.cache(caches.is_supported.__wrapped__))
    with pytest.warns(overspill.OverspillWarning, match="no KV cache is paged"):
        got = paged(tokens(device, 2))
    assert not isinstance(cache_in(got), overspill.KVCache)
    assert_same(got.logits, plain(tokens(device, 2)).logits)


def test_a_dead_models_cache_is_paged_by_the_next_model(device):
    plain, paged = twins(device, "llama")
    ours, theirs = (cache_in(model(tokens(device))) for model in (paged, plain))
    paged = overspill.offload(copy.deepcopy(plain), 2 * MIB, device=device)
    gc.collect()
    got = paged(tokens(device, 2), past_key_values=ours).logits
    assert_same(got, plain(tokens(device, 2), past_key_values=theirs).logits)
    assert overspill.stats(paged).cache_bytes > 0
