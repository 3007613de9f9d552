"""Python values as JSON, with tensors and arrays by name. Decoding runs no code of the data's."""

from __future__ import annotations

import base64
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from overspill._base.errors import ArgumentError
from overspill.state.job.schema import MalformedError

Foreign = Callable[[Any, str], Any]
"""Takes a value that JSON has no form for and its name, and returns its encoding or None."""

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_DEFAULTS = {kind.__name__: kind for kind in (int, float, list, set, dict)}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_CONTAINERS = frozenset({list, defaultdict, *_TAGS})  # a subclass would come back as its base
_ATOMS = frozenset({type(None), bool, str})
_LONGEST_INT = 64  # in bits; Python refuses to write very long ones in decimal
_DEEPEST = 64


def encode(value: Any, name: str, foreign: Foreign, depth: int = 0) -> Any:
    if (kind := type(value)) in _ATOMS:
        return value
    if kind is int:
        return value if value.bit_length() <= _LONGEST_INT else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.generic) and value.dtype.kind in "biufc":
        return {"scalar": [value.dtype.name, value.tobytes().hex()]}
    if kind in _CONTAINERS:
        encoded = _container(value, name, foreign, depth)
    else:
        encoded = foreign(value, name)
    if encoded is None:
        raise ArgumentError(
            f"Cannot keep {name!r}, which is a {kind.__name__}: nothing is pickled. Use numbers, "
            "text, tensors, arrays, and plain lists, tuples, sets and dictionaries of those. A "
            "model, an optimizer or a cache needs a key of its own in the state."
        )
    return encoded


def _container(value: Any, name: str, foreign: Foreign, depth: int) -> Any:
    if depth > _DEEPEST:
        raise ArgumentError(f"{name!r:.80} is nested without end, or too deeply. Flatten it.")

    def inner(key: object, each: Any) -> Any:
        if (kind := type(each)) in _ATOMS or (kind is int and each.bit_length() <= _LONGEST_INT):
            return each
        return encode(each, f"{name}.{key}" if name else str(key), foreign, depth + 1)

    if not isinstance(value, dict):
        members = [inner(index, each) for index, each in enumerate(value)]
        return members if type(value) is list else {_TAGS[type(value)]: members}
    pairs = [[inner("(key)", key), inner(key, each)] for key, each in value.items()]
    if type(value) is OrderedDict:
        foreign(value, name)  # it may have metadata
    if not isinstance(value, defaultdict):
        return {_TAGS[type(value)]: pairs}
    defaults = (tag for tag, kind in _DEFAULTS.items() if value.default_factory is kind)
    return next(({"defaultdict": [tag, pairs]} for tag in defaults), None)


def state_dicts_in(value: Any, name: str) -> Iterator[tuple[str, OrderedDict[Any, Any]]]:
    """With the names that `encode` gives them."""
    if type(value) is OrderedDict:
        yield name, value
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        if type(each) in _CONTAINERS:
            yield from state_dicts_in(each, f"{name}.{key}" if name else str(key))


def names_in(value: Any, name: str) -> Iterator[str]:
    """Yield the names that `encode` gives to a value and to all that is in it."""
    yield name
    if type(value) in _CONTAINERS:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from names_in(each, f"{name}.{key}" if name else str(key))


def decode(encoded: Any, foreign: Mapping[str, Callable[[Any], Any]]) -> Any:
    """`foreign` has a function for each further tag."""
    try:
        return _decode(encoded, foreign)
    except (AttributeError, IndexError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise MalformedError(f"a value cannot be read ({error!r:.80})") from None


def _decode(encoded: Any, foreign: Mapping[str, Callable[[Any], Any]]) -> Any:
    if isinstance(encoded, list):
        return [_decode(each, foreign) for each in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((tag, body),) = encoded.items()
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](_decode(body, foreign))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(_decode(body, foreign)))
    match tag:
        case "defaultdict":
            return defaultdict(_DEFAULTS[body[0]], _decode(body[1], foreign))
        case "int":
            return int(body, 16)
        case "float":
            return float(body)
        case "bytes":
            return base64.b64decode(body)
        case "scalar":
            return np.frombuffer(bytes.fromhex(body[1]), body[0])[0]
    return foreign[tag](body)
