"""This module holds the private calls into transformers that build and run a model without data."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from overspill.torch.compat.loading import set_variable


@contextmanager
def quiet_and_offline() -> Iterator[None]:
    """Keep transformers from fetching kernels from the Hub and from printing a config's text."""
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        set_variable("USE_HUB_KERNELS", "NO", undo)
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        yield


def instantiate(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """Build a model of a given class as the Auto classes do, or else with its constructor."""
    from_config = getattr(model_class, "_from_config", None)
    return from_config(config, dtype=dtype) if from_config else model_class(config).to(dtype)


def probe_kv_cache(model: Any, *, has_experts: bool) -> list[tuple[int, int | None]] | None:
    """Return each cache layer's bytes per token and its window, or None if the model needs data."""
    try:
        if has_experts:  # Grouped GEMMs take only bf16 on the meta device.
            model.set_experts_implementation("batched_mm")
        decoder = model.get_decoder() if model.config.sub_configs else model
        with torch.no_grad():
            tokens = torch.zeros(1, 2, dtype=torch.long, device="meta")
            output = decoder(input_ids=tokens, use_cache=True)
        sizes = []
        for layer in getattr(output.get("past_key_values") or output.get("cache"), "layers", ()):
            if getattr(layer, "keys", None) is not None and layer.keys.numel():
                token_bytes = (layer.keys.nbytes + layer.values.nbytes) // layer.keys.shape[-2]
                sizes.append((token_bytes, getattr(layer, "sliding_window", None)))
        return sizes
    except Exception:  # Whatever needs a value fails, each in its own way.
        return None
