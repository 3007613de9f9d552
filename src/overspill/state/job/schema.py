"""A schema describes all of a state except the bytes of its tensors and arrays.

Checkpoints and migrations carry it as JSON, in the form that docs/checkpoints.md gives. The `json`
module reads and writes the text, because msgspec refuses the lone surrogates that a Python string
may hold. msgspec then checks the types. Nothing is pickled, so decoding runs no code.
"""

import base64
import functools
import json
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from overspill._base.errors import ArgumentError
from overspill.memory.hashing import SEED_BYTES
from overspill.state.job.footprints import Footprint

PLAIN, RANDOM = "value", "random"  # These kinds of entry need no object to be loaded into.
RANDOM_KEY, GRADIENT = "(random)", "(grad)"

_LARGEST = 1 << 48
_TAGS: dict[type, str] = {kind: kind.__name__ for kind in (tuple, set, frozenset, dict)}
_TAGS |= {OrderedDict: "ordered", Counter: "counter"}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}
_CONTAINERS = frozenset({list, defaultdict, *_TAGS})  # A subclass would come back as its base.
_ATOMS = frozenset({type(None), bool, str})
_MAX_INT_BITS = 64  # Python refuses to write very long integers in decimal.
_MAX_DEPTH = 64
_DECODERS: "Decoders" = {
    **{tag: kind for kind, tag in _TAGS.items()},
    "counter": lambda pairs: Counter(dict(pairs)),
    "defaultdict": lambda body: defaultdict(_FACTORIES[body[0]], body[1]),
    "int": lambda digits: int(digits, 16),
    "float": float,
    "bytes": base64.b64decode,
    "scalar": lambda body: np.frombuffer(bytes.fromhex(body[1]), body[0])[0],
}

Count = Annotated[int, Meta(ge=0, le=_LARGEST)]
Distance = Annotated[int, Meta(ge=-_LARGEST, le=_LARGEST)]
HexSeed = Annotated[str, Meta(pattern=f"^[0-9a-fA-F]{{{2 * SEED_BYTES}}}$")]
Decoded = TypeVar("Decoded")
Encoder = Callable[[Any, str], Any]  # It takes a value and its name, and returns JSON or None.
Decoders = Mapping[str, Callable[[Any], Any]]


class MalformedError(Exception):
    """What was read is not what Overspill writes."""


class ItemSpec(Struct, forbid_unknown_fields=True):
    """An ItemSpec describes an item: one tensor or array, saved in row-major order."""

    name: str
    library: Literal["torch", "numpy", "array"]
    dtype: Any  # This is a name, or the encoded description of a structured NumPy dtype.
    itemsize: Annotated[int, Meta(ge=1, le=_LARGEST)]
    shape: Annotated[tuple[Count, ...], Meta(max_length=64)]
    on_gpu: bool
    axes: tuple[Count, ...] = ()  # If there are any, the item is the tensor permuted by them.
    page_size: Count = 0  # Only an array of a space has one.
    requires_grad: bool = False
    is_parameter: bool = False
    strides: tuple[int, ...] | None = None  # They are in bytes, and None if they were not saved.
    offset: int = 0  # The first element lies so many bytes after an aligned address.
    storage: str = ""  # This names the first of the items with which it overlaps.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def dtype_name(self) -> str:
        return self.dtype if isinstance(self.dtype, str) else "records"

    @property
    def unpermuted_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[self.axes.index(axis)] for axis in sorted(self.axes)) or self.shape

    def is_like(self, other: Self) -> bool:
        return (self.dtype, self.itemsize, self.shape) == (other.dtype, other.itemsize, other.shape)

    def describe(self) -> str:
        return f"{self.dtype_name} {self.unpermuted_shape}"

    def footprint(self) -> Footprint:
        """Return where the elements lay in the storage that they were saved from."""
        strides = self.strides or row_major(self.shape, self.itemsize)
        return Footprint(self.offset, self.itemsize, self.shape, strides)


class StatePart(Struct):
    """A StatePart holds values that are loaded together, such as one `state_dict`."""

    values: Any  # They are as `encode_value` returns them.
    items: list[ItemSpec]
    aliases: dict[str, str]  # This maps further names, such as a tied weight's, to an item's name.
    # JSON has the items' last three fields here, unless they are those of a row-major array.
    layouts: dict[str, tuple[tuple[Distance, ...] | None, Distance, str]] | None = None
    metadata: dict[str, dict[str, Any]] = {}  # This has the module versions of each `state_dict`.


class StateEntry(Struct):
    kind: str  # This is the `kind` of the state adapter that saved it.
    parts: Annotated[list[StatePart], Meta(min_length=1)]


Schema = dict[str, StateEntry]


def specs_in(schema: Schema) -> list[ItemSpec]:
    return [spec for entry in schema.values() for part in entry.parts for spec in part.items]


@functools.lru_cache(1024)
def row_major(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def to_json(value: object) -> bytes:
    return json.dumps(value, default=_stored_fields).encode()


def from_json(text: bytes, kind: type[Decoded]) -> Decoded:
    """Return the text as a `kind`. A schema within it must still go through `validated`."""
    try:
        return msgspec.convert(json.loads(text), kind)
    except (msgspec.ValidationError, RecursionError, ValueError) as error:
        raise MalformedError(f"its JSON cannot be read ({error!s:.200})") from None


def validated(schema: Schema) -> Schema:
    """Give the items of a decoded schema their layouts, and check what types cannot express."""
    specs = specs_in(schema)
    expect(len({spec.name for spec in specs}) == len(specs), "the items' names")
    for part in (part for entry in schema.values() for part in entry.parts):
        expect({*part.aliases.values()} <= {spec.name for spec in part.items}, "an item's alias")
        for spec in part.items:
            usual = (None if part.layouts is None else row_major(spec.shape, spec.itemsize), 0, "")
            spec.strides, spec.offset, spec.storage = (part.layouts or {}).get(spec.name, usual)
            _validate_item(spec)
    return schema


def expect(condition: object, what: str) -> None:
    if not condition:
        raise MalformedError(f"{what} cannot be right") from None


def _validate_item(spec: ItemSpec) -> None:
    name, is_tensor = f"{spec.name!r:.80}", spec.library == "torch"
    expect(spec.itemsize * math.prod(filter(None, spec.shape)) <= _LARGEST, f"the size of {name}")
    is_permutation = is_tensor and sorted(spec.axes) == list(range(len(spec.shape)))
    expect(is_permutation or not spec.axes, f"the axes of {name}")
    if spec.strides is not None:
        expect(len(spec.strides) == len(spec.shape), f"the strides of {name}")
        footprint = spec.footprint()
        is_in_range = max(abs(footprint.start), abs(footprint.end)) <= _LARGEST
        fits_torch = all(n >= 0 and n % spec.itemsize == 0 for n in (spec.offset, *spec.strides))
        fits_library = fits_torch if is_tensor else not spec.storage
        expect(is_in_range and fits_library and not spec.axes, f"the strides of {name}")


def _stored_fields(value: Struct) -> dict[str, Any]:
    fields = msgspec.structs.asdict(value)
    if isinstance(value, StatePart):
        fields |= {"items": [*map(msgspec.structs.asdict, value.items)], "layouts": {}}
        for item in fields["items"]:
            layout = item.pop("strides"), item.pop("offset"), item.pop("storage")
            if layout != (row_major(item["shape"], item["itemsize"]), 0, ""):
                fields["layouts"][item["name"]] = layout
    return fields


def encode_value(value: Any, name: str, fallback: Encoder, depth: int = 0) -> Any:
    """Return what `json` can write. Each OrderedDict is also shown to `fallback`."""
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
        return _encode_container(value, name, fallback, depth)
    if (encoded := fallback(value, name)) is None:
        raise ArgumentError(
            f"Cannot save {name!r}, which is a {kind.__name__}: nothing is pickled. Use numbers, "
            "text, tensors, arrays, and plain lists, tuples, sets and dictionaries of those. A "
            "model, an optimizer or a cache needs a key of its own in the state."
        )
    return encoded


def _encode_container(value: Any, name: str, fallback: Encoder, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise ArgumentError(f"{name!r:.80} is nested without end, or too deeply. Flatten it.")

    def member(key: object, each: Any) -> Any:
        if (kind := type(each)) in _ATOMS or (kind is int and each.bit_length() <= _MAX_INT_BITS):
            return each  # This fast path spares the commonest members the building of a name.
        return encode_value(each, f"{name}.{key}" if name else str(key), fallback, depth + 1)

    if not isinstance(value, dict):
        members = [member(index, each) for index, each in enumerate(value)]
        return members if type(value) is list else {_TAGS[type(value)]: members}
    pairs = [[member("(key)", key), member(key, each)] for key, each in value.items()]
    if type(value) is OrderedDict:
        fallback(value, name)
    if isinstance(value, defaultdict) and value.default_factory:
        return {"defaultdict": [value.default_factory.__name__, pairs]}
    return {_TAGS[type(value)]: pairs}


def walk_value(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield a value and all that it contains, each with the name that `encode_value` gives it."""
    yield name, value
    if type(value) in _CONTAINERS:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk_value(each, f"{name}.{key}" if name else str(key))


def decode_value(encoded: Any, fallbacks: Decoders) -> Any:
    """Undo `encode_value`. `fallbacks` has a function for each tag that `fallback` wrote."""
    try:
        return _decode(encoded, {**_DECODERS, **fallbacks})
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise MalformedError(f"a value cannot be read ({error!r:.80})") from None


def _decode(encoded: Any, decoders: Decoders) -> Any:
    if isinstance(encoded, list):
        return [_decode(each, decoders) for each in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((tag, body),) = encoded.items()
    return decoders[tag](_decode(body, decoders))
