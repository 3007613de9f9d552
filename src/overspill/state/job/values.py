"""This module encodes Python values for JSON. Nothing is pickled, so decoding runs no code."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from overspill._base.errors import ArgumentError
from overspill.state.job.schema import MalformedError

# An Encoder takes a value of another type and its name, and returns its encoding or None.
Encoder = Callable[[Any, str], Any]
Decoders = Mapping[str, Callable[[Any], Any]]

_TAGS: dict[type, str] = {kind: kind.__name__ for kind in (tuple, set, frozenset, dict)}
_TAGS |= {OrderedDict: "ordered", Counter: "counter"}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}
_CONTAINERS = frozenset({list, defaultdict, *_TAGS})  # A subclass would come back as its base.
_ATOMS = frozenset({type(None), bool, str})
_MAX_INT_BITS = 64  # Python refuses to write very long integers in decimal.
_MAX_DEPTH = 64
_DECODERS: Decoders = {
    **{tag: kind for kind, tag in _TAGS.items()},
    "counter": lambda pairs: Counter(dict(pairs)),
    "defaultdict": lambda body: defaultdict(_FACTORIES[body[0]], body[1]),
    "int": lambda digits: int(digits, 16),
    "float": float,
    "bytes": base64.b64decode,
    "scalar": lambda body: np.frombuffer(bytes.fromhex(body[1]), body[0])[0],
}


def encode(value: Any, name: str, encode_other: Encoder, depth: int = 0) -> Any:
    """Return what `json` can write. Each OrderedDict is also shown to `encode_other`."""
    if (kind := type(value)) in _ATOMS:
        return value
    if kind is int:
        return value if value.bit_length() <= _MAX_INT_BITS else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.generic) and value.dtype.kind in "biufc":
        return {"scalar": [value.dtype.name, value.tobytes().hex()]}
    if kind in _CONTAINERS and getattr(value, "default_factory", int) in _FACTORIES.values():
        return _encode_container(value, name, encode_other, depth)
    if (encoded := encode_other(value, name)) is None:
        raise ArgumentError(
            f"Cannot save {name!r}, which is a {kind.__name__}: nothing is pickled. Use numbers, "
            "text, tensors, arrays, and plain lists, tuples, sets and dictionaries of those. A "
            "model, an optimizer or a cache needs a key of its own in the state."
        )
    return encoded


def _encode_container(value: Any, name: str, encode_other: Encoder, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise ArgumentError(f"{name!r:.80} is nested without end, or too deeply. Flatten it.")

    def member(key: object, each: Any) -> Any:
        if (kind := type(each)) in _ATOMS or (kind is int and each.bit_length() <= _MAX_INT_BITS):
            return each  # This fast path spares the commonest members the building of a name.
        return encode(each, f"{name}.{key}" if name else str(key), encode_other, depth + 1)

    if not isinstance(value, dict):
        members = [member(index, each) for index, each in enumerate(value)]
        return members if type(value) is list else {_TAGS[type(value)]: members}
    pairs = [[member("(key)", key), member(key, each)] for key, each in value.items()]
    if type(value) is OrderedDict:
        encode_other(value, name)
    if isinstance(value, defaultdict) and value.default_factory:
        return {"defaultdict": [value.default_factory.__name__, pairs]}
    return {_TAGS[type(value)]: pairs}


def walk(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield a value and all that it contains, each with the name that `encode` gives it."""
    yield name, value
    if type(value) in _CONTAINERS:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(each, f"{name}.{key}" if name else str(key))


def decode(encoded: Any, other_decoders: Decoders) -> Any:
    """Undo `encode`. `other_decoders` has a function for each tag that `encode_other` wrote."""
    try:
        return _decode(encoded, {**_DECODERS, **other_decoders})
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise MalformedError(f"a value cannot be read ({error!r:.80})") from None


def _decode(encoded: Any, decoders: Decoders) -> Any:
    if isinstance(encoded, list):
        return [_decode(each, decoders) for each in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((tag, body),) = encoded.items()
    return decoders[tag](_decode(body, decoders))
