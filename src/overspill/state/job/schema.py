"""All that is stored or sent about a state apart from its items' bytes. What is read is checked."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from overspill.memory.hashing import page_count
from overspill.state.job.overlap import Footprint

TORCH, NUMPY, ARRAY = "torch", "numpy", "array"
PLAIN, RANDOM = "value", "random"
RANDOM_KEY, GRADIENT = "(random)", "(grad)"

_LARGEST, _MOST_AXES = 1 << 48, 64
_LAYOUT = ("strides", "offset", "storage")


class MalformedError(Exception):
    """What was read is not what Overspill writes."""


class Spec(NamedTuple):
    """An item is one tensor or array. Its bytes are its elements in row-major order."""

    name: str
    library: str
    dtype: Any
    """A name, or the encoded description of one of NumPy's structured types."""
    itemsize: int
    shape: tuple[int, ...]
    on_gpu: bool
    axes: tuple[int, ...] = ()
    """If there are any, the item is the tensor permuted by them."""
    page_size: int = 0
    """Of an array of a space."""
    requires_grad: bool = False
    is_parameter: bool = False
    """These two are set only where no model or optimizer knows them."""
    strides: tuple[int, ...] | None = None
    """In bytes, if they were kept."""
    offset: int = 0
    """Of its first element, from an aligned place in its storage."""
    storage: str = ""
    """The first of the items with which it overlaps."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def pages(self) -> int:
        return page_count(self.nbytes)

    @property
    def natural_shape(self) -> tuple[int, ...]:
        if not self.axes:
            return self.shape
        return tuple(self.shape[self.axes.index(axis)] for axis in range(len(self.axes)))

    def is_like(self, other: Spec) -> bool:
        return (self.dtype, self.itemsize, self.shape) == (other.dtype, other.itemsize, other.shape)

    def describe(self) -> str:
        return f"{self.dtype if isinstance(self.dtype, str) else 'records'} {self.natural_shape}"


class Part(NamedTuple):
    """Some values that are loaded together."""

    values: Any
    """As `values.encode` gives them."""
    specs: list[Spec]
    aliases: dict[str, str]
    """Further names under which the part has an item, such as a tied weight, with the item's."""
    metadata: dict[str, Any]
    """The encoded `_metadata` of each `state_dict` among the values, by its name."""


class Entry(NamedTuple):
    kind: str
    parts: list[Part]


Outline = dict[str, Entry]


def specs_in(entries: Iterable[Entry]) -> list[Spec]:
    return [spec for entry in entries for part in entry.parts for spec in part.specs]


def footprint_of(spec: Spec) -> Footprint:
    """In the storage that it was kept from."""
    strides = spec.strides or row_major(spec.shape, spec.itemsize)
    return Footprint(spec.offset, spec.itemsize, spec.shape, strides)


@functools.lru_cache(1024)
def row_major(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def to_json(outline: Outline) -> Any:
    def part(part: Part) -> Any:
        items = [dict(zip(Spec._fields[: -len(_LAYOUT)], s, strict=False)) for s in part.specs]
        layouts = {
            spec.name: spec[-len(_LAYOUT) :]
            for spec in part.specs
            if spec[-len(_LAYOUT) :] != (row_major(spec.shape, spec.itemsize), 0, "")
        }
        fields = {"values": part.values, "items": items, "aliases": part.aliases}
        return fields | {"layouts": layouts, "metadata": part.metadata}

    return {
        key: {"kind": kind, "parts": [*map(part, parts)]} for key, (kind, parts) in outline.items()
    }


def from_json(given: Any) -> Outline:
    try:
        outline = {
            key: Entry(each["kind"], [*map(_part, each["parts"])]) for key, each in given.items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise MalformedError("its outline lacks a field") from None
    names = [spec.name for spec in specs_in(outline.values())]
    require(all(isinstance(kind, str) and parts for kind, parts in outline.values()), "an entry")
    require(len(set(names)) == len(names), "the items' names")
    return outline


def require(condition: object, what: str) -> None:
    if not condition:
        raise MalformedError(f"{what} cannot be right")


def is_count(value: object, most: int = _LARGEST) -> bool:
    return type(value) is int and 0 <= value <= most


def _part(given: Any) -> Part:
    specs, aliases = [_spec(Spec(**item)) for item in given["items"]], given["aliases"]
    require(set(aliases.values()) <= {spec.name for spec in specs}, "an item's other name")
    if "layouts" in given:
        specs = [_laid_out(spec, given["layouts"].get(spec.name)) for spec in specs]
    return Part(given["values"], specs, aliases, {**given.get("metadata", {})})


def _laid_out(spec: Spec, layout: Any) -> Spec:
    if layout is None:
        return spec._replace(strides=row_major(spec.shape, spec.itemsize))
    strides, offset, storage = layout
    if strides is None:
        return spec
    spec = spec._replace(strides=tuple(strides), offset=offset, storage=storage)
    is_right = len(strides) == len(spec.shape) and isinstance(storage, str) and not spec.axes
    is_right = is_right and all(type(each) is int for each in (offset, *strides))
    if is_right and spec.library == TORCH:
        is_right = all(each >= 0 and each % spec.itemsize == 0 for each in (offset, *strides))
    place = footprint_of(spec)
    is_right = is_right and max(map(abs, (place.start, place.end, *strides))) <= _LARGEST
    require(
        is_right and (spec.library == TORCH or not storage), f"the strides of {spec.name!r:.80}"
    )
    return spec


def _spec(given: Spec) -> Spec:
    require(given[-len(_LAYOUT) :] == (None, 0, ""), "an item")
    spec = given._replace(shape=tuple(given.shape), axes=tuple(given.axes))
    require(isinstance(spec.name, str) and spec.library in (TORCH, NUMPY, ARRAY), "an item")
    sizes = (spec.itemsize, *spec.shape)
    is_sized = len(spec.shape) <= _MOST_AXES and all(map(is_count, (*sizes, spec.page_size)))
    is_sized = is_sized and spec.itemsize > 0 and math.prod(filter(None, sizes)) <= _LARGEST
    require(is_sized, f"the size of {spec.name!r:.80}")
    is_order = all(map(is_count, spec.axes)) and sorted(spec.axes) == list(range(len(spec.shape)))
    require(not spec.axes or (is_order and spec.library == TORCH), f"the axes of {spec.name!r:.80}")
    return spec
