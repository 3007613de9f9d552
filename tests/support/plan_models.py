"""This module has model configs and builds their shapes. Nothing here has weights."""

import functools
import json

from overspill.diagnostics.plan.meta_model import shape_of

MIB, GIB = 1 << 20, 1 << 30

LLAMA_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 16384,
}
SMALL = LLAMA_8B | {
    "vocab_size": 4096,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
TINY = SMALL | {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512}
EXPERTS = SMALL | {
    "model_type": "qwen3_moe",
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 512,
}
T5 = {
    "model_type": "t5",
    "is_encoder_decoder": True,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
    "vocab_size": 512,
    "d_model": 1024,
    "d_ff": 4096,
    "num_layers": 2,
    "num_decoder_layers": 1,
}


def shape(config, **changes):
    return _shape(json.dumps(config | changes))


def stacked(config, **changes):
    """Return the shape of a model whose layers are all alike, by building only one of them."""
    count = (config | changes)["num_hidden_layers"]
    one = shape(config | changes, num_hidden_layers=1)
    inner = [index for index, weight in enumerate(one.weights) if ".layers." in weight.name]
    start, end = inner[0], inner[-1] + 1
    return one._replace(
        weights=one.weights[:start] + one.weights[start:end] * count + one.weights[end:],
        cache=one.cache * count,
        layers=count,
        routed_layers=one.routed_layers * count,
    )


@functools.cache
def _shape(text):
    return shape_of(json.loads(text))
