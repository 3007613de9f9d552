"""Models that are more than a decoder, or none."""

import re
from collections import Counter
from dataclasses import replace

from overspill.diagnostics.plan.shape import CacheLayer, Role, Sees, Shape, Weight

_ENCODER = re.compile(r"\bencoder\.")
_CROSS_KEYS_OR_VALUES = re.compile(r"(EncDecAttention|encoder_attn|cross_attn)\.[kv](_proj)?\.")
_NOTE = "The speeds rest on measurements of decoders, and so are rough for this model."


def as_one_pass(shape: Shape) -> Shape:
    """It generates nothing, as with embedding or classifying."""
    layers = max(shape.layers, _count_layers(shape.body))
    return replace(
        shape,
        weights=tuple(replace(weight, sees=Sees.PROMPT) for weight in shape.weights),
        layers=layers,
        encoder_layers=layers,
        notes=(*shape.notes, _NOTE),
    )


def with_an_encoder(shape: Shape) -> Shape:
    """The cache is what the decoder keeps of the prompt."""
    widths = Counter[str]()
    for weight in shape.body:
        if _CROSS_KEYS_OR_VALUES.search(weight.name):
            widths[weight.layer] += weight.outputs * shape.itemsize
    return replace(
        shape,
        weights=tuple(replace(weight, sees=_sees(weight)) for weight in shape.weights),
        cache=tuple(CacheLayer(width) for width in widths.values()),
        layers=_count_layers(shape.body),
        encoder_layers=_count_layers([w for w in shape.body if _ENCODER.search(w.name)]),
        notes=(*shape.notes, _NOTE),
    )


def _sees(weight: Weight) -> Sees:
    if weight.role is Role.TABLE:
        return Sees.ALL
    runs_once = _ENCODER.search(weight.name) or _CROSS_KEYS_OR_VALUES.search(weight.name)
    return Sees.PROMPT if runs_once and weight.role is not Role.HEAD else Sees.LAST


def _count_layers(weights: list[Weight]) -> int:
    return len({weight.layer for weight in weights if weight.layer != weight.name})
