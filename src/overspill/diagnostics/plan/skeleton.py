"""Having transformers build a model with no data, and showing it two tokens."""

import copy
import functools
import itertools
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch.nn.modules import module as registry

from overspill._base.errors import CheckpointError, UnsupportedError
from overspill.diagnostics.plan.config import Config, sentence
from overspill.diagnostics.plan.shape import CacheLayer

_MOST_MODULES = 200_000
_HUB_KERNELS = "USE_HUB_KERNELS"
_TOKENS = 2
_AUTO = (
    ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "AutoModelForImageTextToText"),
    ("MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING", "AutoModelForSeq2SeqLM"),
    ("MODEL_FOR_CAUSAL_LM_MAPPING", "AutoModelForCausalLM"),
    ("MODEL_FOR_MASKED_LM_MAPPING", "AutoModel"),
)


@contextmanager
def sealed() -> Iterator[None]:
    """Nothing within fetches a kernel from the Hub, or prints text from the config."""
    kernels, silenced = os.environ.get(_HUB_KERNELS), logging.root.manager.disable
    os.environ[_HUB_KERNELS] = "NO"
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(silenced)
        if kernels is None:
            del os.environ[_HUB_KERNELS]
        else:
            os.environ[_HUB_KERNELS] = kernels


def build(config: Config, default_dtype: torch.dtype) -> Any:
    kind = config["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {transformers.__version__} has no model_type {kind!r}, and a plan runs "
            "no code that comes with a model. Check the spelling, or upgrade transformers."
        )
    count = itertools.count()

    def watch(*_: object) -> None:
        if next(count) > _MOST_MODULES:
            raise ValueError(f"it has over {_MOST_MODULES:,} modules")

    try:
        make = _maker(config)
        parsed = transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(config))
        dtype = parsed.dtype or parsed.get_text_config(decoder=True).dtype or default_dtype
        with torch.device("meta"), registry.register_module_module_registration_hook(watch):
            model = make(parsed, dtype=dtype).eval()
        # Whisper's kind, for one, has a class that is its decoder alone.
        lost_its_encoder = config.get("is_encoder_decoder") and not model.config.is_encoder_decoder
        if model.main_input_name != "input_ids" or (lost_its_encoder and model.can_generate()):
            raise _takes_no_text(kind)
        if model.config.is_encoder_decoder and config.get("tie_word_embeddings") is False:
            _untie(model.get_output_embeddings())
        return model
    except UnsupportedError:
        raise
    except ImportError as error:
        raise UnsupportedError(f"{sentence(error)} Install it, and ask again.") from error
    except Exception as error:  # its validators raise classes of their own
        why = f"it does not know {error}." if isinstance(error, KeyError) else sentence(error)
        raise CheckpointError(
            f"transformers cannot build a model from this config: {why} Correct the file, or "
            "download it again."
        ) from error


def _maker(config: Config) -> Any:
    """It is settled before the config is parsed, since some other kinds fetch their parts."""
    kind = config["model_type"]
    config_class = transformers.CONFIG_MAPPING[kind]
    auto = next((auto for name, auto in _AUTO if config_class in getattr(transformers, name)), None)
    if auto is None:
        raise _takes_no_text(kind)
    for name in config.get("architectures") or ():
        if named := getattr(transformers, name, None):
            if named.main_input_name != "input_ids":
                raise _takes_no_text(name)
            if not named.can_generate():
                return named._from_config
    return functools.partial(getattr(transformers, auto).from_config, trust_remote_code=False)


def _untie(head: Any) -> None:
    """T5 is always built tied, and unties only as it finds both weights in its checkpoint."""
    if head is not None:
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight))


def _takes_no_text(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is no text model, and only those can be planned. overspill.offload runs it all "
        "the same, and overspill.stats then says what went where."
    )


def seen_cache(model: Any, *, is_routed: bool) -> list[CacheLayer] | None:
    """What its layers really keep, or None if it cannot run without data."""
    try:
        if is_routed:  # grouped products take only bf16 on this device
            model.set_experts_implementation("batched_mm")
        decoder = model.get_decoder() if model.config.sub_configs else model
        with torch.no_grad():
            tokens = torch.zeros(1, _TOKENS, dtype=torch.long, device="meta")
            output = decoder(input_ids=tokens, use_cache=True)
        return [
            CacheLayer(
                (layer.keys.nbytes + layer.values.nbytes) // layer.keys.shape[-2],
                getattr(layer, "sliding_window", None),
            )
            for layer in getattr(output.get("past_key_values") or output.get("cache"), "layers", ())
            if getattr(layer, "keys", None) is not None and layer.keys.numel()
        ]
    except Exception:  # whatever needs a value fails, each in its own way
        return None
