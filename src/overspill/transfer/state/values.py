"""Python values as JSON, with tensors and arrays by name. Decoding runs no code of the data's."""

from __future__ import annotations

import base64
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from overspill._errors import ArgumentError
from overspill.transfer.state.outline import MalformedError

Foreign = Callable[[Any, str], Any]
"""Takes a value that JSON has no form for and its name, and returns its encoding or None."""

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_ATOMS = frozenset({type(None), bool, int, str})
_LISTED = (list, *_SEQUENCES.values())
_DEEPEST = 64


def encode(value: Any, name: str, foreign: Foreign, depth: int = 0) -> Any:
    if type(value) in _ATOMS:
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if type(value) is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.generic) and value.dtype.kind in "biufc":
        return {"scalar": [value.dtype.name, value.tobytes().hex()]}
    if depth > _DEEPEST:
        raise ArgumentError(f"{name!r:.80} is nested without end, or too deeply. Flatten it.")

    def inner(key: object, each: Any) -> Any:
        if type(each) in _ATOMS:
            return each
        return encode(each, f"{name}.{key}" if name else str(key), foreign, depth + 1)

    if isinstance(value, _LISTED):
        members = [inner(index, each) for index, each in enumerate(value)]
        tags = (tag for tag, kind in _SEQUENCES.items() if isinstance(value, kind))
        return next(({tag: members} for tag in tags), members)
    if isinstance(value, Mapping):
        tag = next((tag for tag, kind in _MAPPINGS.items() if type(value) is kind), "dict")
        is_of_lists = isinstance(value, defaultdict) and value.default_factory is list
        pairs = [[inner("(key)", key), inner(key, each)] for key, each in value.items()]
        return {"lists" if is_of_lists else tag: pairs}
    if (encoded := foreign(value, name)) is None:
        raise ArgumentError(
            f"Cannot keep {name!r}, which is a {type(value).__name__}: nothing is pickled. Use "
            "numbers, text, tensors, arrays and containers of those. A model, an optimizer or a "
            "cache needs a key of its own in the state."
        )
    return encoded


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
        case "lists":
            return defaultdict(list, _decode(body, foreign))
        case "float":
            return float(body)
        case "bytes":
            return base64.b64decode(body)
        case "scalar":
            return np.frombuffer(bytes.fromhex(body[1]), body[0])[0]
    return foreign[tag](body)
