"""A paged cache gives an ordinary one's bits."""

import copy
import io
import sys

import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import DynamicCache

import overspill
from tests.support.zoo import MIB, assert_same, nothing_is_offloaded

pytestmark = pytest.mark.usefixtures("isolated", "late_copies", "_no_gradients")

# Wide heads make a layer's cache larger than a page within a hundred tokens.
SHAPE = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "eos_token_id": None,
    "pad_token_id": 0,
}
WEIGHTS = 8 * MIB
PROMPT = 300
WINDOWS = ["sliding_attention", "full_attention"] * 2
CONFIGS = {
    "full": lambda: transformers.LlamaConfig(**SHAPE),
    "eager": lambda: transformers.LlamaConfig(**SHAPE, attn_implementation="eager"),
    "sliding": lambda: transformers.MistralConfig(**SHAPE, sliding_window=280),
    "both": lambda: transformers.Qwen3Config(
        **SHAPE, use_sliding_window=True, sliding_window=280, layer_types=WINDOWS
    ),
    "recurrent": lambda: transformers.FalconH1Config(
        **SHAPE, mamba_d_ssm=64, mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=32
    ),
}


@pytest.fixture
def _no_gradients():
    with torch.no_grad():
        yield


def twins(device, kind="full", room=0):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()).eval()
    plain = copy.deepcopy(model).to(device)
    return plain, overspill.offload(model, WEIGHTS + room, device=device)


def tokens(device, length=PROMPT, batch=1):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(1, 256, (batch, length), generator=generator).to(device)


def generate(model, prompt, count=6, **options):
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True} | options
    return model.generate(prompt, max_new_tokens=count, **options)


def contents(cache):
    return [(layer.keys, layer.values) for layer in cache.layers]


def assert_same_text(plain, paged, prompt, **options):
    expected, got = (generate(model, prompt, **options) for model in (plain, paged))
    assert_same((got.sequences, got.logits), (expected.sequences, expected.logits))
    stats = overspill.stats(paged)
    assert stats.cache_bytes > 0
    assert stats.peak_fast_bytes <= stats.budget_bytes
    return stats


@pytest.mark.parametrize("kind", CONFIGS)
def test_generate_uses_it_by_itself(device, kind):
    plain, paged = twins(device, kind, room=10 * MIB)
    prompt = tokens(device, batch=2)
    prompt[0, :40] = 0
    assert assert_same_text(plain, paged, prompt, attention_mask=prompt > 0).returned_bytes > 0


@pytest.mark.parametrize("kind", ["both", "recurrent"])
def test_beam_search(device, kind):
    assert_same_text(*twins(device, kind), tokens(device), num_beams=3)


@pytest.mark.parametrize("kind", ["full", "both"])
def test_speculative_decoding(device, kind):
    plain, paged = twins(device, kind)
    draft = transformers.AutoModelForCausalLM.from_config(CONFIGS["full"]()).to(device).eval()
    draft.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    assert_same_text(plain, paged, tokens(device), assistant_model=draft)


def test_an_encoder_and_decoder(device):
    config = transformers.T5Config(
        vocab_size=256, d_model=32, d_kv=512, d_ff=64, num_layers=2, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    plain = copy.deepcopy(model).to(device)
    overspill.offload(model, WEIGHTS, device=device)
    assert_same_text(plain, model, tokens(device, 5, batch=8), count=12, eos_token_id=None)


def test_reuse_across_turns_and_from_copies(device):
    def converse(model, cache):
        text = generate(model, tokens(device), past_key_values=cache).sequences
        branch, replies = copy.deepcopy(cache), []
        for each, length in ((cache, 9), (branch, 20)):
            turn = torch.cat([text, tokens(device, length)], 1)
            replies.append(generate(model, turn, past_key_values=each).logits)
        return replies, contents(cache), contents(branch)

    plain, paged = twins(device, "both")
    expected = converse(plain, DynamicCache(config=plain.config))
    assert_same(converse(paged, overspill.KVCache(paged)), expected)
    assert overspill.stats(paged).cache_bytes >= 8 * 2 * MIB


def test_it_grows_in_place_and_the_next_one_reuses_its_pages(device):
    _, paged = twins(device)
    sizes = []
    for _ in range(2):
        cache = paged(tokens(device)).past_key_values
        assert isinstance(cache, overspill.KVCache)
        addresses = [vars(layer)["keys"].data_ptr() for layer in cache.layers]
        paged(tokens(device), past_key_values=cache)
        assert [vars(layer)["keys"].data_ptr() for layer in cache.layers] == addresses
        sizes.append(overspill.stats(paged).cache_bytes)
        del cache
    assert sizes == [4 * 6 * MIB] * 2


def test_one_that_fits_is_only_counted_until_it_outgrows_its_room(device):
    plain, paged = twins(device, room=18 * MIB)
    weights = overspill.stats(paged).fast_bytes
    caches = [model(tokens(device)).past_key_values for model in (paged, plain)]
    stats = overspill.stats(paged)
    assert (stats.fast_bytes - weights, stats.slow_bytes, stats.cache_bytes) == (16 * MIB, 0, 0)
    for model, cache in zip((paged, plain), caches, strict=True):
        model(tokens(device, 400), past_key_values=cache)
    assert_same(*map(contents, caches))
    stats = overspill.stats(paged)
    assert (stats.fast_bytes - weights, stats.slow_bytes) == (16 * MIB, 8 * MIB)
    assert stats.peak_fast_bytes <= stats.budget_bytes


def test_the_cache_in_use_becomes_resident(device):
    def fetched_for_a_token(cache):
        before = overspill.stats(paged).returned_bytes
        paged(tokens(device, 1), past_key_values=cache)
        return overspill.stats(paged).returned_bytes - before

    _, paged = twins(device, room=18 * MIB)
    first, second = (paged(tokens(device)).past_key_values for _ in range(2))
    assert fetched_for_a_token(first) == 0
    for cache in (second, first):
        fetched = [fetched_for_a_token(cache) for _ in range(10)]
        assert fetched[0] > fetched[-1] == 0


def test_one_that_was_converted_still_has_the_constructor_that_its_maker_knows(device):
    _, paged = twins(device)
    paged(tokens(device, 2), past_key_values=(cache := DynamicCache()))
    assert isinstance(cache, overspill.KVCache)
    assert len(type(cache)(config=paged.config).layers) == 4


def test_it_is_saved_as_an_ordinary_cache(device):
    plain, paged = twins(device, "both")
    torch.save(paged(tokens(device)).past_key_values, file := io.BytesIO())
    assert b"overspill" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected = plain(tokens(device, 3), past_key_values=plain(tokens(device)).past_key_values)
    assert_same(paged(tokens(device, 3), past_key_values=loaded).logits, expected.logits)


def test_it_outlives_its_model_and_then_frees_all(device):
    plain, paged = twins(device)
    caches = [model(tokens(device)).past_key_values for model in (paged, plain)]
    del paged
    assert_same(*(plain(tokens(device, 2), past_key_values=each).logits for each in caches))
    del caches
    assert nothing_is_offloaded()


def test_gradients_flow_through_it(device):
    def gradient(model):
        cache = model(tokens(device)).past_key_values
        with torch.enable_grad():
            model(tokens(device, 4), past_key_values=cache)
            model(tokens(device, 2), past_key_values=cache).logits.sum().backward()
        return model.model.layers[0].self_attn.k_proj.weight.grad

    assert_same(*map(gradient, twins(device, "eager", room=64 * MIB)))


def test_a_wrong_model_is_told_the_remedy(device):
    plain, paged = twins(device)
    overspill.offload(paged, WEIGHTS, device=device, only_weights=True)
    for model, remedy in (
        (plain, "offload"),
        (paged, "only_weights"),
        (plain.config, "model that"),
    ):
        with pytest.raises(overspill.ArgumentError, match=remedy):
            overspill.KVCache(model)


ACTIONS = st.one_of(
    st.tuples(st.just("add"), st.sampled_from([1, 2, 7, 30])),
    st.tuples(st.just("crop"), st.integers(1, 5)),
    st.tuples(st.sampled_from(["reorder", "repeat", "select", "peek", "write", "replace"])),
)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(actions=st.lists(ACTIONS, min_size=4, max_size=14), room=st.sampled_from([0, 4, 8]))
def test_any_use_of_its_interface(device, actions, room):
    def use(cache):
        generator, batch, seen = torch.Generator().manual_seed(0), 2, []
        for name, *arguments in [("add", 24), *actions, ("add", 1)]:
            for index in range(2) if name == "add" else ():
                shapes = [(batch, 4, *arguments, width) for width in (2048, 1023)]
                new = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
                whole = cache.update(*new, index)
                seen += [*map(torch.clone, whole), torch.tensor([t.stride() for t in whole])]
                del whole  # or the layer would keep it, and stay out of its buffer
            full = cache.layers[1]
            if name == "crop" and full.keys.shape[2] > 5:
                full.crop(-arguments[0])
            elif name == "reorder":
                cache.reorder_cache(torch.arange(batch, device=device).flip(0))
            elif name == "repeat" and batch < 3:
                cache.batch_repeat_interleave(2)
                batch *= 2
            elif name == "select":
                cache.batch_select_indices(torch.tensor([batch - 1], device=device))
                batch = 1
            elif name == "peek":
                seen.append(full.keys)
                full.crop(-1)
            elif name == "write":
                full.values[:, 0] += 1
            elif name == "replace":
                full.keys = full.keys * 2
        return seen, contents(cache)

    shape = SHAPE | {"num_hidden_layers": 2, "head_dim": 8}
    config = transformers.Qwen3Config(
        **shape, use_sliding_window=True, sliding_window=24, layer_types=WINDOWS[:2]
    )
    model = transformers.Qwen3Model(config)
    overspill.offload(model, (2 + room) * MIB, device=device)
    assert_same(use(overspill.KVCache(model)), use(DynamicCache(config=config)))
    assert overspill.stats(model).cache_bytes > 0 or room == 8


def test_a_short_cache_costs_a_few_calls_for_each_layer():
    def count_calls(layers):
        def profile(frame, event, _):
            calls.append(event == "call" and frame.f_globals["__name__"].startswith("overspill."))

        config, calls = transformers.LlamaConfig(**SHAPE | {"num_hidden_layers": layers}), []
        model = overspill.offload(transformers.LlamaModel(config), 4 * WEIGHTS, device="cpu")
        token = torch.ones(1, 1, dtype=torch.long)
        with torch.no_grad():
            cache = model(token).past_key_values
            sys.setprofile(profile)
            try:
                model(token, past_key_values=cache)
            finally:
                sys.setprofile(None)
        return sum(calls)

    assert 0 < count_calls(12) - count_calls(4) <= 3 * 8
