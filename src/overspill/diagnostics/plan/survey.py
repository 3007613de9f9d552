"""From a config to a model's shape."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from overspill._base.errors import CheckpointError
from overspill._base.sizes import GIB, format_size
from overspill.diagnostics.plan import encoders, skeleton
from overspill.diagnostics.plan.config import Config
from overspill.diagnostics.plan.quantization import Quantization, quantization_of
from overspill.diagnostics.plan.shape import CacheLayer, Role, Sees, Shape, Weight
from overspill.torch.packing.form import FORMS

_LARGEST_MODEL = 64 * 1024 * GIB
_PATCHED_SHARE = 0.019  # of trained weights' values
_EXPERT_COUNT = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_EXPERTS_CHOSEN = (
    "num_experts_per_tok",
    "top_k_experts",
    "moe_topk",
    "moe_top_k",
    "moe_k",
    "top_k",
)
_ROUTED = re.compile(r"(.*)\.experts\.")
_CORRECT_IT = "Correct the config, or download it again."


def shape_of(config: Config, *, has_gpu: bool = True) -> Shape:
    config, settings = _without_quantization(config)
    quantization = quantization_of(settings, has_gpu=has_gpu) if settings else None
    with skeleton.sealed():
        model = skeleton.build(config, torch.bfloat16 if quantization else torch.float32)
        text = model.config.get_text_config(decoder=True)
        weights = tuple(_weights(model, text, quantization))
        _check(weights)
        routed_layers = len({w.layer for w in weights if w.role is Role.EXPERTS})
        is_decoder = model.can_generate() and not model.config.is_encoder_decoder
        cache = skeleton.seen_cache(model, is_routed=routed_layers > 0) if is_decoder else []
    layers = _number(text, "num_hidden_layers", "num_layers") or 1
    hidden = model.get_input_embeddings().weight.shape[-1]
    heads = _number(text, "num_attention_heads") or 1
    head = _number(text, "qk_head_dim", "head_dim") or hidden // heads
    dtype = str(model.dtype).removeprefix("torch.")
    notes = [quantization.note] if quantization and quantization.note else []
    if cache is None:
        width = 2 * (_number(text, "num_key_value_heads") or heads) * head * model.dtype.itemsize
        cache = [CacheLayer(width)] * layers
        notes.append("The model cannot run without data, so each layer is given a full KV cache.")
    if not any(part.get(key) for part in _parts(config) for key in ("dtype", "torch_dtype")):
        notes.append(f"The config names no dtype, so it is taken to be {dtype}.")
    if quantization and any(w.role is Role.EXPERTS and not w.is_quantized for w in weights):
        notes.append("Experts are left unquantized.")
    shape = Shape(
        kind=config["model_type"],
        dtype=dtype,
        itemsize=model.dtype.itemsize,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        weights=weights,
        cache=tuple(cache),
        layers=layers,
        routed_layers=routed_layers,
        hidden=hidden,
        attention_width=heads * head,
        vocabulary=max((w.outputs for w in weights if w.role is Role.HEAD), default=0),
        longest_context=_longest_context(text),
        quantization=quantization.name if quantization else None,
        kernels_reread=bool(quantization and quantization.rereads),
        notes=tuple(notes),
    )
    if is_decoder:
        return shape
    return encoders.with_an_encoder(shape) if model.can_generate() else encoders.as_one_pass(shape)


def _parts(config: Config) -> list[Config]:
    nested = config.get("text_config")
    return [config, nested] if isinstance(nested, dict) else [config]


def _without_quantization(config: Config) -> tuple[Config, Any]:
    key, parts = "quantization_config", _parts(config)
    outer, *inner = ({name: part[name] for name in part if name != key} for part in parts)
    settings = next(filter(None, (part.get(key) for part in parts)), None)
    return outer | ({"text_config": inner[0]} if inner else {}), settings


def _number(holder: object, *names: str) -> int | None:
    """The first of these attributes that is a count. One that differs by layer raises."""
    for name in names:
        try:
            value = getattr(holder, name)
        except (AttributeError, RuntimeError, ValueError):
            continue
        if type(value) is int and value > 0:
            return value
    return None


def _weights(model: Any, text: Any, quantization: Quantization | None) -> Iterator[Weight]:
    head = model.get_output_embeddings()
    count, chosen = _routing(model, text)
    in_use = _text_modules(model, text)
    seen = set()
    for prefix, module in model.named_modules():
        for leaf, tensor in (*module.named_parameters("", False), *module.named_buffers("", False)):
            if id(tensor) in seen or not tensor.numel():
                continue
            seen.add(id(tensor))
            name = f"{prefix}.{leaf}".lstrip(".")
            role = _role(name, module, tensor, head, count)
            sides = (1, 1, *tensor.shape)
            inputs, outputs = sides[-1], sides[-2]
            if type(module).__name__ == "Conv1D":
                inputs, outputs = outputs, inputs
            form = FORMS.get(tensor.dtype) if role in (Role.MATRIX, Role.HEAD) else None
            patches = int(tensor.numel() * _PATCHED_SHARE)
            weight = Weight(
                name,
                role if module in in_use else Role.IDLE,
                tensor.nbytes,
                inputs,
                outputs,
                matrices=math.prod(sides[:-2]),
                share=chosen / count if role is Role.EXPERTS else 1.0,
                packed_bytes=form.packed_bytes(tensor.nbytes, patches) if form else 0,
                sees=Sees.LAST if role is Role.HEAD else Sees.ALL,
            )
            # A router is no linear layer, and a tied output layer stays a table.
            is_linear = isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
            may_convert = quantization and (is_linear or role is Role.EXPERTS)
            yield quantization.applied(weight, role) if quantization and may_convert else weight


def _role(name: str, module: nn.Module, tensor: torch.Tensor, head: Any, experts: int) -> Role:
    if tensor is getattr(head, "weight", None):
        return Role.HEAD
    if isinstance(module, nn.Embedding):
        return Role.TABLE if tensor.dim() == 2 else Role.OTHER
    if not isinstance(tensor, nn.Parameter) or tensor.dim() < 2 or "bias" in name.split(".")[-1]:
        return Role.OTHER
    is_stacked = tensor.dim() == 3 and len(tensor) == experts
    if experts > 1 and (is_stacked or _ROUTED.match(name)):
        return Role.EXPERTS
    return Role.MATRIX


def _routing(model: nn.Module, text: Any) -> tuple[int, int]:
    """How many experts a layer has, and how many of them a token takes."""
    holders = [text, *(m for name, m in model.named_modules() if name.count(".") < 6)]
    count, chosen = (
        next(filter(None, (_number(holder, *names) for holder in holders)), 1)
        for names in (_EXPERT_COUNT, _EXPERTS_CHOSEN)
    )
    return count, min(chosen, count)


def _text_modules(model: Any, text: Any) -> set[nn.Module]:
    if text is model.config or model.config.is_encoder_decoder:
        return set(model.modules())
    parts = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
    return {module for part in parts if part is not None for module in part.modules()}


def _longest_context(text: Any) -> int | None:
    """A config may stretch its positions without saying so in their count."""
    longest = _number(text, "max_position_embeddings", "max_seq_len")
    rope = getattr(text, "rope_parameters", None) or {}
    factor = rope.get("factor") if rope.get("rope_type") in ("yarn", "linear", "dynamic") else None
    if longest and isinstance(factor, int | float) and 1 < factor < 1e6:
        original = rope.get("original_max_position_embeddings")
        return max(longest, int((original if type(original) is int else longest) * factor))
    return longest


def _check(weights: tuple[Weight, ...]) -> None:
    if not any(weight.role in (Role.MATRIX, Role.EXPERTS) for weight in weights):
        raise CheckpointError(f"The model has no layers, or they have no size. {_CORRECT_IT}")
    if (total := sum(weight.nbytes for weight in weights)) > _LARGEST_MODEL:
        largest = max(weights, key=lambda weight: weight.nbytes)
        raise CheckpointError(
            f"The model would take {format_size(total)}, with {format_size(largest.nbytes)} in "
            f"{largest.name} alone. {_CORRECT_IT}"
        )
