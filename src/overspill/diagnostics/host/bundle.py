"""The file that `doctor --save` writes. It holds facts and no raw output, so it has no serial
number, host name or process name to leak."""

import dataclasses
import json
import re
import types
import typing
from pathlib import Path
from typing import Any, Literal

from overspill._base.errors import ArgumentError
from overspill.machine.facts import ADDRESS, UUID, Facts

_KEY, _VERSION = "overspill_bundle", 1
_START = re.compile(rf'\{{\s*"{_KEY}"')
_LARGEST_NUMBER = 1 << 64


def to_bundle(facts: Facts) -> str:
    return json.dumps({_KEY: _VERSION, "facts": dataclasses.asdict(facts)}, indent=1) + "\n"


def is_bundle(path: Path) -> bool:
    with path.open(errors="replace") as file:
        return bool(_START.match(file.read(100)))


def parse_bundle(text: str) -> Facts | None:
    if _KEY not in text or not (start := _START.search(text)):
        return None
    try:
        bundle, _ = json.JSONDecoder().raw_decode(text, start.start())
        if bundle[_KEY] != _VERSION:
            raise ArgumentError("is a bundle from a later Overspill. Upgrade Overspill to read it.")
        facts: Facts = _load(Facts, bundle["facts"])
        _check_names(facts)
    except ArgumentError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ArgumentError(
            f"is a bundle that was cut short or changed ({error}). Save and send it again."
        ) from None
    return facts


def _check_names(facts: Facts) -> None:
    """These go into commands."""
    if not all(UUID.fullmatch(uuid) for gpu in facts.gpus for uuid in gpu.all_uuids):
        raise ValueError("a UUID is malformed")
    addresses = [fault.address for fault in facts.faults or ()] + [g.address for g in facts.gpus]
    if not all(re.fullmatch(ADDRESS, address) for address in addresses if address):
        raise ValueError("a PCI address is malformed")


def _load(kind: Any, value: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _load(parts[0], value)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        return kind(**{name: _load(hints[name], value[name]) for name in hints.keys() & value})
    if origin is list and isinstance(value, list):
        return [_load(parts[0], item) for item in value]
    if origin is dict and isinstance(value, dict):
        return {name: _load(parts[1], item) for name, item in value.items()}
    if origin is Literal and value in parts:
        return value
    if type(value) is kind and (kind is str or abs(value) < _LARGEST_NUMBER):
        return value
    raise ValueError(f"{str(value)[:40]!r} is out of place")
