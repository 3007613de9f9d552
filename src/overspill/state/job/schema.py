"""A schema describes all of a state except the bytes of its tensors and arrays.

Checkpoints and migrations carry it as JSON, in the form that docs/checkpoints.md gives. The `json`
module reads and writes the text, because msgspec refuses the lone surrogates that a Python string
may hold. msgspec then checks the types.
"""

import functools
import json
import math
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from overspill.memory.hashing import SEED_BYTES
from overspill.state.job.footprints import Footprint

PLAIN, RANDOM = "value", "random"  # These kinds of entry need no object to be loaded into.
RANDOM_KEY, GRADIENT = "(random)", "(grad)"

_LARGEST = 1 << 48

Count = Annotated[int, Meta(ge=0, le=_LARGEST)]
Distance = Annotated[int, Meta(ge=-_LARGEST, le=_LARGEST)]
HexSeed = Annotated[str, Meta(pattern=f"^[0-9a-fA-F]{{{2 * SEED_BYTES}}}$")]
Decoded = TypeVar("Decoded")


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

    values: Any  # They are as `values.encode` returns them.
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
        raise MalformedError(f"{what} cannot be right")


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
