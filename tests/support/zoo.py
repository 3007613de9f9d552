"""Small models with random weights, each several times the budget that the tests give it."""

import copy
import gc

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only

import overspill

MIB = 1 << 20
BUDGET = 12 * MIB


def mlp(layers=8, width=1024):
    parts = [part for _ in range(layers) for part in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(*parts), {"input": torch.randn(4, width)}


def decoder(**options):
    config = transformers.LlamaConfig(
        vocab_size=2048,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=6,
        num_key_value_heads=2,
        **options,
    )
    return transformers.LlamaForCausalLM(config), {"input_ids": torch.randint(2048, (2, 9))}


def encoder_decoder():
    config = transformers.T5Config(
        vocab_size=2048, d_model=384, d_ff=1024, num_layers=3, num_heads=6, decoder_start_token_id=0
    )
    tokens = torch.randint(2048, (2, 9))
    model = transformers.T5ForConditionalGeneration(config)
    return model, {"input_ids": tokens, "decoder_input_ids": tokens[:, :4]}


def vision_transformer():
    config = transformers.ViTConfig(
        hidden_size=384, intermediate_size=1536, num_hidden_layers=4, num_attention_heads=6
    )
    return transformers.ViTModel(config), {"pixel_values": torch.randn(1, 3, 224, 224)}


def convolutional_net():
    config = transformers.ResNetConfig(
        depths=[1, 1, 2, 2], hidden_sizes=[64, 128, 256, 384], layer_type="basic"
    )
    return transformers.ResNetModel(config), {"pixel_values": torch.randn(2, 3, 64, 64)}


def diffusion_model():
    import diffusers

    model = diffusers.UNet2DModel(
        block_out_channels=(128, 192),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return model, {"sample": torch.randn(1, 3, 16, 16), "timestep": torch.tensor([5])}


def experts():
    config = transformers.MixtralConfig(
        vocab_size=2048,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.MixtralForCausalLM(config), {"input_ids": torch.randint(2048, (1, 5))}


def fused_encoder_layer():
    """A hook on it would turn off its fused path, and change its bits."""
    return nn.TransformerEncoderLayer(768, 8, 3072, batch_first=True), {
        "src": torch.randn(2, 5, 768)
    }


def pair(build, device, budget=BUDGET, **options):
    """The unpaged model, an offloaded twin, and inputs for both."""
    torch.manual_seed(0)
    model, inputs = build()
    model.eval()
    plain = copy.deepcopy(model).to(device)
    assert overspill.offload(model, budget, device=device, **options) is model
    assert overspill.stats(model).slow_bytes > 0
    return plain, model, tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), inputs)


def assert_same(got, expected):
    """Bit for bit, which `==` is not for NaN and signed zeros."""
    got, expected = (
        [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, torch.Tensor)]
        for tree in (got, expected)
    )
    assert len(got) == len(expected) > 0
    for left, right in zip(got, expected, strict=True):
        assert (left.shape, left.dtype, left.device) == (right.shape, right.dtype, right.device)
        left, right = (t.detach().contiguous().view(-1).view(torch.uint8) for t in (left, right))
        assert torch.equal(left, right)


def assert_same_calls(plain, paged, inputs, calls=4):
    """The first call learns, the second may move pages, and the later ones fetch ahead."""
    with torch.no_grad():
        expected = plain(**inputs)
        for _ in range(calls):
            assert_same(paged(**inputs), expected)
    stats = overspill.stats(paged)
    assert stats.peak_fast_bytes <= stats.budget_bytes


def nothing_is_offloaded():
    gc.collect()
    return overspill.stats().budget_bytes == 0
