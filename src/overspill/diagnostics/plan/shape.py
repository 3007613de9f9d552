"""All that a plan needs to know of a model."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class Role(Enum):
    TABLE = auto()
    MATRIX = auto()
    HEAD = auto()
    """The output layer."""
    EXPERTS = auto()
    OTHER = auto()
    """Norms, biases and buffers."""
    IDLE = auto()
    """Text does not pass through it, as with a vision tower."""


class Sees(Enum):
    """Which tokens pass through a weight."""

    ALL = auto()
    PROMPT = auto()
    """An encoder runs once."""
    LAST = auto()
    """Of a prompt only one does: the output layer, and a decoder behind an encoder."""


@dataclass(frozen=True, slots=True)
class Weight:
    name: str
    role: Role
    nbytes: int
    """As it is held, with its scales if it is quantized."""
    inputs: int = 0
    outputs: int = 0
    matrices: int = 1
    """How many of that shape it has, such as one for each expert."""
    share: float = 1.0
    """Of those, the share that one token reads."""
    packed_bytes: int = 0
    """0 if it cannot be packed."""
    is_quantized: bool = False
    sees: Sees = Sees.ALL

    @property
    def layer(self) -> str:
        """Its name up to the first index, if it has one."""
        return re.sub(r"(\.[0-9]+)\..*", r"\1", self.name)

    @property
    def is_multiplied(self) -> bool:
        return self.role in (Role.MATRIX, Role.HEAD, Role.EXPERTS)

    @property
    def token_flops(self) -> float:
        return 2 * self.inputs * self.outputs * self.matrices * self.share * self.is_multiplied

    @property
    def token_values(self) -> float:
        """What goes into its products for one token, and comes out."""
        return (self.inputs + self.outputs) * self.matrices * self.share * self.is_multiplied

    def read_bytes(self, tokens: int) -> float:
        """By a call. Routing is taken to be even."""
        if self.role is Role.TABLE:
            return self.nbytes * min(1, tokens / self.outputs)
        return 0 if self.role is Role.IDLE else self.nbytes * (1 - (1 - self.share) ** tokens)


class Call(NamedTuple):
    tokens: int
    sequences: int
    """In training every token has an output, and so counts as one."""
    has_prompt: bool = True

    def rows(self, weight: Weight) -> int:
        if weight.sees is Sees.LAST:
            return self.sequences
        return self.tokens if self.has_prompt or weight.sees is Sees.ALL else 0

    def read_bytes(self, weights: Iterable[Weight]) -> float:
        return sum(weight.read_bytes(self.rows(weight)) for weight in weights)


class CacheLayer(NamedTuple):
    token_bytes: int
    window: int | None = None

    def tokens_kept(self, context: int) -> int:
        return min(context, self.window or context)


@dataclass(frozen=True, slots=True)
class Shape:
    kind: str
    dtype: str
    itemsize: int
    parameters: int
    weights: tuple[Weight, ...]
    """In the order of definition, which is the runtime's first guess at the order of use."""
    cache: tuple[CacheLayer, ...]
    layers: int
    routed_layers: int
    hidden: int
    attention_width: int
    """Of the queries."""
    vocabulary: int
    longest_context: int | None
    quantization: str | None = None
    kernels_reread: bool = False
    """Whether a quantized kernel reads its weight again for more rows, as a plain product does."""
    encoder_layers: int = 0
    """Of `layers`. They keep no cache."""
    notes: tuple[str, ...] = ()

    @property
    def generates(self) -> bool:
        return self.encoder_layers < self.layers

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @property
    def token_bytes(self) -> int:
        """Of the weights, what one token reads."""
        return int(Call(1, 1, has_prompt=not self.generates).read_bytes(self.weights))

    @property
    def body(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.role in (Role.MATRIX, Role.EXPERTS)]

    def attention_flops(self, context: int, new: int) -> float:
        """For the last `new` tokens of one sequence."""
        if self.encoder_layers:
            encoded = self.encoder_layers * new if new == context else 0
            return 4 * self.attention_width * context * (encoded + len(self.cache))

        def pairs(layer: CacheLayer, length: int) -> float:
            kept = layer.tokens_kept(length)
            return kept * (length - kept / 2)

        added = sum(pairs(layer, context) - pairs(layer, context - new) for layer in self.cache)
        return 4 * self.attention_width * added
