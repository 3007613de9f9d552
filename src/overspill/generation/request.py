"""A request is one call of `overspill.generate`.

It runs transformers' own `generate` on a shallow copy of the model, whose calls come here. So every
option, logits processor and streamer works as it always does, and the model itself is not changed.
"""

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils.generic import ModelOutput

from overspill._base.errors import ArgumentError
from overspill.generation import decoder as decoding
from overspill.generation.decoder import Decoder, Job, decoder_of
from overspill.generation.prompts import context_of
from overspill.generation.sampling import SEEDS
from overspill.generation.speculation import Draft, Speculation
from overspill.generation.steps import caches
from overspill.generation.steps.stepper import Inputs, obstacle
from overspill.policy.speculation import MOST_PROPOSED
from overspill.torch import compat
from overspill.torch.compat import generation as internals

_REQUEST = "_overspill_request"
_ASSISTED = ("assistant_model", "assistant_tokenizer", "num_assistant_tokens")
_log = logging.getLogger(__name__)


class _Patched(threading.local):
    def __init__(self) -> None:
        self.models: dict[Any, Any] = {}
        """These have an attribute `generate`, which this thread is calling on their copies."""


_patched = _Patched()


def generate_with(model: Any, args: Sequence[Any], kwargs: dict[str, Any], seed: int | None) -> Any:
    name, inner = _find_generator(model)
    if seed is not None and not (type(seed) is int and seed in SEEDS):
        raise ArgumentError(f"The seed must be a whole number of 64 bits, and not {seed!r}.")
    draft, tokenizer, most = (kwargs.pop(name, None) for name in _ASSISTED)
    if (lookups := kwargs.pop("prompt_lookup_num_tokens", None)) is not None and draft is None:
        most = lookups
    config = kwargs.get("generation_config") or inner.generation_config
    if lookups is not None and config.prompt_lookup_num_tokens is not None:
        kwargs["prompt_lookup_num_tokens"] = None  # or transformers' own lookup would run
    if tokenizer is not None:
        _log.info("The draft model is not used, since it has another tokenizer.")
        draft = None
    if outer := _patched.models.pop(model, None):  # its `generate` was replaced by a call of ours
        del outer.generate
        return outer.generate(*args, **kwargs)
    ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    ids = ids if isinstance(ids, torch.Tensor) else None
    with contextlib.ExitStack() as stack:
        decoder = stack.enter_context(decoder_of(inner))
        request = Request(decoder, seed, inner.device if ids is None else ids.device)
        if most != 0 and ids is not None and ids.dim() == 2 and len(ids) == 1:
            if draft is not None:  # its graphs last from one proposal to the next
                stack.enter_context(decoder_of(_find_generator(draft)[1]))
            proposer = None if draft is None else Draft(draft, generate_with)
            most = min(most or MOST_PROPOSED, MOST_PROPOSED)
            request.speculation = Speculation(inner, ids[0].tolist(), most, proposer)
        twin = internals.shallow_copy(inner, _routed(inner.__class__))
        vars(twin)[_REQUEST] = request
        outer = internals.with_part(model, name, twin) if name else twin
        if "generate" in vars(outer):
            _patched.models[model] = outer
            stack.callback(_patched.models.pop, model, None)
        stack.enter_context(request.running())
        return outer.generate(*args, **kwargs)


def _find_generator(model: Any) -> tuple[str, Any]:
    """Return the name of the transformers model within PEFT's or another wrapper, and the model."""
    for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, transformers.GenerationMixin):
            return name, module
    raise ArgumentError(
        f"A {type(model).__name__} cannot generate. Give a transformers model that has generate, "
        "such as one from AutoModelForCausalLM or overspill.load."
    )


@functools.cache
def _routed(kind: Any) -> Any:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return vars(self)[_REQUEST].call(args, kwargs)

    def compiled(self: Any, *args: Any) -> Any:
        return vars(self)[_REQUEST].decoder.model.get_compiled_call(*args)

    def assisted(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        vars(self)[_REQUEST].stand_back(
            "its configuration asks for transformers' assisted decoding"
        )
        return getattr(kind, internals.ASSISTED_LOOP)(self, *args, **kwargs)

    methods = {"__call__": call, "get_compiled_call": compiled, "__module__": kind.__module__}
    methods[internals.ASSISTED_LOOP] = functools.wraps(getattr(kind, internals.ASSISTED_LOOP))(
        assisted
    )
    if hasattr(kind, internals.DECODE_PHASE):
        methods[internals.DECODE_PHASE] = lambda self: vars(self)[_REQUEST].decode_phase()
    return type(kind.__name__, (kind,), methods)


class Request:
    def __init__(self, decoder: Decoder, seed: int | None, device: torch.device) -> None:
        self.decoder = decoder
        self.speculation: Speculation | None = None
        self._context = context_of(decoder.model.config)
        self._cache: Any = None
        self._output: tuple[type, str] | None = None  # the result's class, and its cache's name
        self._is_decoding = self._stands_back = False
        self._generator: torch.Generator | None = None
        self._other_state: torch.Tensor | None = None
        if seed is not None:
            self._generator = internals.default_generator(device)
            self._other_state = torch.Generator(device).manual_seed(seed).get_state()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.decoder.request():
            self._swap_generator()
            try:
                yield
            finally:
                self._swap_generator()
                if speculation := self.speculation:
                    speculation.settle()
                    if speculation.proposed:
                        counts = speculation.accepted, speculation.proposed
                        _log.info("%d of %d proposed tokens were accepted.", *counts)

    @contextlib.contextmanager
    def decode_phase(self) -> Iterator[None]:
        self._is_decoding = True
        self.decoder.set_phase(is_decoding=True)
        try:
            yield
        finally:
            self._is_decoding = False

    def stand_back(self, reason: str) -> None:
        """Leave all later steps to the model. The request then keeps its turn to the end."""
        if reason and not self._stands_back:
            self._stands_back = True
            _log.info("This call decodes as model.generate does, since %s.", reason)

    def call(self, args: Sequence[Any], inputs: Inputs) -> Any:
        """Return what the model returns for these arguments."""
        if "return_dict" not in inputs:  # a logits processor calls it, with a cache of its own
            return self._call_model(args, inputs)
        ids, speculation = inputs.get("input_ids"), self.speculation
        is_step = ids is not None and ids.shape[1:] == (1,) and not args
        if (
            is_step
            and self._cache is not None
            and caches.cache_among(inputs.values()) is self._cache
        ):
            self.stand_back(self._obstacle_in(inputs))
            if not (self._stands_back or self.decoder.stepper.refusal):
                logits = (
                    speculation.take(inputs)
                    if speculation and len(inputs["input_ids"]) == 1
                    else None
                )
                return self._step(inputs) if logits is None else self._result(logits)
        if speculation:
            speculation.settle()
        if self._output is None:  # PEFT has put the hooks for this call on by now
            self.stand_back(obstacle(self.decoder.model))
        output = self._call_model(args, inputs)
        if isinstance(output, ModelOutput):
            self._cache = caches.cache_among(output.values())
            name = next((name for name, value in output.items() if value is self._cache), "")
            self._output = type(output), name
        return output

    def _call_model(self, args: Sequence[Any], inputs: Inputs) -> Any:
        self.decoder.set_phase(is_decoding=self._is_decoding)
        return self.decoder.model(*args, **inputs)

    def _obstacle_in(self, inputs: Inputs) -> str:
        if any(name.startswith("output_") and value for name, value in inputs.items()):
            return "it asks for more than the logits"
        if torch.is_grad_enabled() or torch.is_autocast_enabled(inputs["input_ids"].device.type):
            return "gradients or autocast are on"
        if not caches.is_stock(self._cache):
            return "its cache is no DynamicCache with transformers' own growing layers"
        # Beyond the context, dynamic RoPE keeps the longest length that it has seen.
        return "it is past the context" if caches.length_of(self._cache) >= self._context else ""

    def _step(self, inputs: Inputs) -> Any:
        decoder, stepper, device = self.decoder, self.decoder.stepper, inputs["input_ids"].device
        stream = compat.stream_getter(device)() if device.type == "cuda" else 0
        conditions = (
            self._is_decoding,
            stream,
            torch.is_inference_mode_enabled(),
            len(inputs["input_ids"]),
        )
        job = Job([inputs], self._cache, conditions)
        if stepper.has_program():
            may_speculate = stepper.spills and not decoder.is_shared
            if self.speculation and may_speculate and inputs["input_ids"].numel() == 1:
                self.speculation.extend(job)
            decoder.run(job, self._away)
        if job.logits:
            return self._result(job.logits[0])
        decoder.set_phase(is_decoding=self._is_decoding)
        decoder.plain_steps += 1
        is_early = decoder.plain_steps <= decoding.PLAIN_STEPS and not decoder.is_shared
        if is_early or job.has_failed or stepper.refusal:
            return decoder.model(**inputs)
        return stepper.learn(inputs, self._cache, conditions)

    def _result(self, logits: torch.Tensor) -> Any:
        assert self._output is not None
        kind, name = self._output
        return kind(logits=logits, **{name: self._cache})

    @contextlib.contextmanager
    def _away(self) -> Iterator[None]:
        self._swap_generator()
        try:
            yield
        finally:
            self._swap_generator()

    def _swap_generator(self) -> None:
        if self._generator is not None and self._other_state is not None:
            state, self._other_state = self._other_state, self._generator.get_state()
            self._generator.set_state(state)
