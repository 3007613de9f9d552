"""This module generates greedy text from a checkpoint, and reports its speed and its memory."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import transformers

from overspill._base.errors import ArgumentError, CheckpointError
from overspill._base.ram import process_resident_bytes
from overspill.memory.stats import Stats
from overspill.policy.weights.cost import link_floor_seconds
from overspill.torch.disk_tier.tensor import disk_tier_weights
from overspill.torch.loading.checkpoint import ModelCheckpoint
from overspill.torch.loading.load import load_model
from overspill.torch.loading.offload import stats_of
from overspill.torch.loading.settings import OffloadSettings
from overspill.torch.weights.pager import pagers_of


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationResult:
    """Its fields are the keys of `overspill generate --json`, which docs/usage.md explains."""

    text: str
    token_ids: list[int]
    device: str
    stats: Stats
    runtime_bytes: int
    activation_bytes: int | None
    """This is the peak that PyTorch's allocator added on a GPU. It is not in the JSON."""
    first_token_seconds: float
    tokens_per_second: float | None
    link_floor_seconds: float | None


def generate(
    name: str,
    prompt: str,
    settings: OffloadSettings,
    *,
    max_new_tokens: int,
    raw: bool,
    on_text: Callable[[str], None],
) -> GenerationResult:
    checkpoint = ModelCheckpoint(name)
    model_class = checkpoint.model_class()
    generates = transformers.GenerationMixin | transformers.AutoModelForCausalLM
    reads_text = getattr(model_class, "main_input_name", "input_ids") == "input_ids"
    if not (issubclass(model_class, generates) and reads_text):
        raise ArgumentError(
            f"{name} is a {model_class.__name__}, which does not generate text from text. Give a "
            "language model, or use overspill.load from Python."
        )
    tokenizer = _load_tokenizer(checkpoint)
    inputs = _encode(tokenizer, prompt, raw=raw)
    _check_length(checkpoint, inputs["input_ids"].shape[1], max_new_tokens)
    with settings.tenancy():
        model = load_model(checkpoint, settings)

    device = settings.device
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device) if on_gpu else 0
    streamer = _TimedStreamer(tokenizer, on_text)
    model.generate(
        **{key: inputs[key].to(device) for key in ("input_ids", "attention_mask") if key in inputs},
        max_new_tokens=max_new_tokens,
        do_sample=False,
        num_beams=1,
        streamer=streamer,
    )

    stats = stats_of(model)
    floor = None
    if on_gpu and stats.link_bytes_per_second and not disk_tier_weights(model):
        touched = sum(pager.last_pass_bytes() for pager in pagers_of(model)) + stats.cache_bytes
        floor = link_floor_seconds(touched, stats.budget_bytes, stats.link_bytes_per_second)
    first, *later = (end - start for start, end in pairwise(streamer.times))
    return GenerationResult(
        text=tokenizer.decode(streamer.token_ids, skip_special_tokens=True),
        token_ids=streamer.token_ids,
        device=torch.cuda.get_device_name(device) if on_gpu else "CPU",
        stats=stats,
        runtime_bytes=max(0, process_resident_bytes() - (0 if on_gpu else stats.fast_bytes)),
        activation_bytes=torch.cuda.max_memory_allocated(device) - before if on_gpu else None,
        first_token_seconds=first,
        tokens_per_second=1 / statistics.median(later) if later else None,
        link_floor_seconds=floor,
    )


def _load_tokenizer(checkpoint: ModelCheckpoint) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.name)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise ValueError("transformers made one up from the config alone")
    except (OSError, ValueError, TypeError, LookupError) as error:
        raise CheckpointError(
            f"{checkpoint.name} has no tokenizer that can be read. Save the model's tokenizer into "
            "the same folder with tokenizer.save_pretrained."
        ) from error
    return tokenizer


def _encode(tokenizer: Any, prompt: str, *, raw: bool) -> Any:
    if any("\ud800" <= char <= "\udfff" for char in prompt):
        raise ArgumentError("The prompt is not valid UTF-8. Convert it, for instance with iconv.")
    if raw or not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt")
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )


def _check_length(checkpoint: ModelCheckpoint, prompt_tokens: int, max_new_tokens: int) -> None:
    if not prompt_tokens:
        raise ArgumentError("The prompt is empty. Give some text to continue.")
    config = checkpoint.config
    most = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    together = max if config.is_encoder_decoder else sum
    if most and most > 0 and together((prompt_tokens, max_new_tokens)) > most:
        raise ArgumentError(
            f"The prompt's {prompt_tokens:,} tokens and {max_new_tokens:,} new ones do not fit the "
            f"model's context of {most:,}. Shorten the prompt, or lower --max-new-tokens."
        )


class _TimedStreamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._on_text = on_text
        self.token_ids: list[int] = []
        self.times: list[float] = []
        """These are the times at which the prompt and then each token arrived."""

    def put(self, value: torch.Tensor) -> None:
        if self.times:
            self.token_ids += value.flatten().tolist()
        self.times.append(time.perf_counter())
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._on_text(text)
