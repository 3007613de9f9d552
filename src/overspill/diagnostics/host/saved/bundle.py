"""This module reads and writes the bundle of `doctor --save`.

A bundle holds facts and no raw output, so it cannot leak a serial number, host or process name.
"""

import dataclasses
import json
import re
from pathlib import Path

from overspill._base.errors import ArgumentError
from overspill.machine.facts import ADDRESS, UUID, Facts

_KEY, _VERSION = "overspill_bundle", 1
_START = re.compile(rf'\{{\s*"{_KEY}"')


def to_bundle(facts: Facts) -> str:
    return json.dumps({_KEY: _VERSION, "facts": dataclasses.asdict(facts)}, indent=1) + "\n"


def save_bundle(facts: Facts, path: Path, inputs: list[Path]) -> None:
    """Write the bundle. It replaces only an earlier bundle, and changes none of the `inputs`."""
    text, another = to_bundle(facts), "Give --save another name."
    sources = ("/proc/self/fd/0" if str(each) == "-" else each for each in inputs)
    try:
        if path.is_file():
            with path.open(errors="replace") as file:
                if (head := file.read(100)) and not _START.match(head):
                    raise ArgumentError(f"{path} exists, and is not a bundle. {another}")
        if not (path.is_file() and any(map(path.samefile, sources))):
            path.write_text(text)
        elif path.read_bytes() != text.encode():
            raise ArgumentError(f"--from reads {path}, which would change. {another}")
    except OSError as error:
        raise ArgumentError(
            f"Cannot write the bundle to {path}: {error.strerror}. Name a file that you can write."
        ) from None


def parse_bundle(text: str) -> Facts | None:
    """Return the facts of the first bundle in `text`, which may have other text around it."""
    if _KEY not in text or not (start := _START.search(text)):
        return None
    import msgspec  # It is slow to load, and only a bundle needs it.

    decoder = json.JSONDecoder(parse_int=_bounded, parse_float=_bounded, parse_constant=_bounded)
    try:
        bundle, _ = decoder.raw_decode(text, start.start())
        if bundle[_KEY] == _VERSION:
            return _checked(msgspec.convert(bundle["facts"], Facts))
    except (ValueError, KeyError, RecursionError, msgspec.ValidationError) as error:
        raise ArgumentError(
            f"is a bundle that was cut short or changed ({error}). Save and send it again."
        ) from None
    raise ArgumentError("is a bundle from a later Overspill. Upgrade Overspill to read it.")


def _bounded(digits: str) -> object:
    """Parse a number, and refuse one that the checks could not compute with."""
    if not abs(number := json.loads(digits)) < 1 << 64:
        raise ValueError(f"{digits[:40]} is out of range")
    return number


def _checked(facts: Facts) -> Facts:
    """Refuse malformed UUIDs and addresses, since they are printed in commands that users run."""
    if not all(UUID.fullmatch(uuid) for gpu in facts.gpus for uuid in gpu.all_uuids):
        raise ValueError("a UUID is malformed")
    addresses = [fault.address for fault in facts.faults or ()] + [g.address for g in facts.gpus]
    if not all(re.fullmatch(ADDRESS, address) for address in addresses if address):
        raise ValueError("a PCI address is malformed")
    return facts
