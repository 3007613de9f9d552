"""Putting together what several sources say of one machine. The first to know a fact wins."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from overspill.machine.facts import Facts, Fault, Gpu

_Item = TypeVar("_Item")
_IDENTITIES = ("address", "uuid", "index")


def merge(sources: Iterable[Facts]) -> Facts:
    whole = Facts()
    parts = list(sources)
    for part in parts:
        _fill(whole, part, skip=("gpus", "pci", "nodes", "faults", "profile_choices"))
        _join(whole.pci, part.pci, lambda device: device.address)
        _join(whole.nodes, part.nodes, lambda node: node.number)
        if part.faults is not None:
            whole.faults = _most_of(whole.faults or [], part.faults)
        if part.profile_choices is not None:
            whole.profile_choices = (whole.profile_choices or []) + part.profile_choices
    # A source that knows a GPU by several names links those that know only one.
    for part in sorted(parts, key=_identities_known, reverse=True):
        _join_gpus(whole.gpus, part.gpus)
    whole.gpus.sort(key=lambda gpu: gpu.place)
    return whole


def _fill(whole: Any, part: Any, skip: Iterable[str] = ()) -> None:
    for name in {field.name for field in dataclasses.fields(whole)} - {*skip}:
        known, value = getattr(whole, name), getattr(part, name)
        if name == "unread":
            whole.unread = value | known
        elif known is None or (value and known in ([], {})):
            setattr(whole, name, value)


def _join(whole: list[_Item], part: list[_Item], key: Callable[[_Item], Hashable]) -> None:
    known = {key(item): item for item in whole}
    for item in part:
        if (twin := known.setdefault(key(item), item)) is item:
            whole.append(item)
        else:
            _fill(twin, item)


def _most_of(one: list[Fault], other: list[Fault]) -> list[Fault]:
    """dmesg and the journal tell of the same events, so counts are not added."""
    faults: dict[Hashable, Fault] = {}
    for fault in one + other:
        key = fault.kind, fault.address, fault.code
        faults[key] = max(faults.get(key, fault), fault, key=lambda each: each.count)
    return list(faults.values())


def _identities_known(facts: Facts) -> int:
    return sum(any(getattr(gpu, name) is not None for gpu in facts.gpus) for name in _IDENTITIES)


def _join_gpus(whole: list[Gpu], part: list[Gpu]) -> None:
    """Where nothing identifies them, both lists are in the order of the bus. One may be cut."""
    unmatched, in_step = list(whole), list(whole)
    for position, gpu in enumerate(part):
        twins = [other for other in unmatched if _is_same(gpu, other)]
        neighbour = in_step[position] if position < len(in_step) else None
        twins += (
            other for other in unmatched if other is neighbour and _is_same(gpu, other) is None
        )
        if twins:
            _fill(twins[0], gpu)
            unmatched = [other for other in unmatched if other is not twins[0]]
        else:
            whole.append(gpu)


def _is_same(one: Gpu, other: Gpu) -> bool | None:
    for name in _IDENTITIES:
        ours, theirs = getattr(one, name), getattr(other, name)
        if ours is not None and theirs is not None:
            return bool(ours == theirs)
    return None
