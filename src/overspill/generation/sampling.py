"""This module checks how an answer's tokens are to be chosen. It does not import PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from overspill._base.errors import ArgumentError

ONE_SEQUENCE = {"num_beams": 1, "num_return_sequences": 1, "pad_token_id": 0, "max_length": None}
"""These go to `generate` whatever the model's config says. The last two only spare a warning."""
SEEDS = range(-(1 << 63), 1 << 64)
"""A PyTorch generator takes these."""

_COLDEST = 1e-5  # below this the scores could overflow, and on a GPU that would end the process
_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (0, (1 << 31) - 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "seed": (SEEDS[0], SEEDS[-1]),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """What is None is left to the model's generation config."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    is_greedy_by_default: bool = False

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise ArgumentError(f"{name} is {value}. Give a number from {least} to {most}.")

    def options(self) -> dict[str, Any]:
        """Return the arguments that make `generate` sample so, apart from penalties and biases."""
        names = ("temperature", "top_p", "top_k", "min_p")
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        if given.get("temperature", 1) < _COLDEST or (self.is_greedy_by_default and not given):
            return {"do_sample": False}
        return {"do_sample": True, **given} if given else {}
