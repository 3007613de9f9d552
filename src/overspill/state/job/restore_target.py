"""This module decides where saved bytes go: into the job's own tensors, wherever those fit."""

import contextlib
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from overspill._base.errors import ArgumentError
from overspill.state.job import schema
from overspill.state.job.adapters import StateAdapter
from overspill.state.job.footprints import Footprint, NamedFootprint, overlapping_groups
from overspill.state.job.items import Buffer, Items, NumpyItem, StateItem
from overspill.state.job.job import JobState, adapter_for, capture_part, is_array, torch_module
from overspill.state.job.pages import DeviceIO
from overspill.state.job.schema import PLAIN, RANDOM, ItemSpec, Schema, StatePart, expect


class RestoreTarget:
    """A RestoreTarget is a job that a checkpoint or a migration is being loaded into.

    Call `check` and `prepare`, write the saved bytes to `items`, and call `finish`. A migration
    repeats these steps as the source's state changes.
    """

    def __init__(self, job: JobState, *, may_skip: bool) -> None:
        """With `may_skip`, a saved model or the like that the job lacks is not an error."""
        self.items: Items = {}  # They are in the schema's order.
        self._earlier: Items = {}  # While `prepare` runs, these are the items that there were.
        self._job, self._may_skip = job, may_skip
        self._parts: list[tuple[StateAdapter, int, StatePart]] = []  # They are to be loaded.
        self._adapters = job.adapters  # `prepare` adds those of plain values that the job lacks.
        self._tied: list[NamedFootprint] | None = None  # These share memory, and must stay.
        self._displaced: set[str] = set()  # These share memory, and so are replaced.
        self._own: set[str] = set()  # These items are the job's own tensors and arrays.
        self._duplicates: Items = {}  # The job has these under an item's aliases.

    def check(self, saved: Schema) -> Schema:
        """Return the entries that will be loaded, or raise. The job stays as it is."""
        adapters, wanted = self._job.adapters, {}
        for key in (key for key in adapters if key not in saved and adapters[key].kind != RANDOM):
            keys = ", ".join(repr(each) for each, entry in saved.items() if entry.kind != RANDOM)
            raise ArgumentError(
                f"No {key!r} was saved, but only {keys}. Use the same keys, and add any new ones "
                "to the state afterwards."
            )
        for key, entry in saved.items():
            is_optional = entry.kind == RANDOM or (self._may_skip and entry.kind != PLAIN)
            if key in adapters or not is_optional:
                self._check_entry(adapters.get(key) or StateAdapter(None, key), entry)
                wanted[key] = entry
        cast = {each for adapter in adapters.values() for each in adapter.cast}
        for adapter in adapters.values():
            adapter.cast = cast
        if self._tied is None:
            self._find_shared_memory()
        return wanted

    def require_ties_agree(
        self, saved: Schema, digest: Callable[[str], object], read: Callable[[str], Buffer] | None
    ) -> None:
        """Raise if the job has one piece of memory for two items that were saved with other bytes.

        Without `read`, the caller must check the tensors that overlap only in part.
        """
        specs = {spec.name: spec for spec in schema.specs_in(saved)}
        for part in (part for entry in saved.values() for part in entry.parts):
            specs |= {alias: specs[name] for alias, name in part.aliases.items()}
        tied = (each for each in self._tied or () if _fits(each[1], specs.get(each[0])))
        for group in overlapping_groups(tied):
            names: dict[Footprint, str] = {}
            for name, footprint in group:
                first = names.setdefault(footprint, name)
                if digest(specs[first].name) != digest(specs[name].name):
                    raise _tie_error(first, name)
            if read and len(names) > 1:
                _simulate_writes({name: place for place, name in names.items()}, specs, read)

    def prepare(self, wanted: Schema, io: DeviceIO) -> None:
        """Find or allocate the items. One that is allocated anew keeps the bytes that it had."""
        self._earlier, self.items, self._parts = self.items, {}, []
        self._adapters = {key: StateAdapter(None, key) for key in wanted} | self._job.adapters
        for key, entry in wanted.items():
            (adapter := self._adapters[key]).grow(len(entry.parts))
            expect(len(adapter.part_names()) == len(entry.parts), f"the parts of {key!r:.80}")
            self._parts += ((adapter, index, part) for index, part in enumerate(entry.parts))
        for adapter, index, part in self._parts:
            self._prepare_part(adapter, index, part, io)
        self._earlier = {}

    def finish(self, io: DeviceIO) -> dict[str, Any]:
        """Load the items, which now hold the saved bytes, into the job. Return its state."""
        self._restore_layouts()
        for alias, name in (pair for *_, part in self._parts for pair in part.aliases.items()):
            own, item = self._duplicates.get(alias), self.items[name]
            if own and own.spec.is_like(item.spec) and own.spec.nbytes and own.is_writable():
                io.copy_item(own, item)
        for adapter, index, part in self._parts:
            self._load(adapter, index, part)
        return {key: each.value for key, each in self._adapters.items() if each.kind != RANDOM}

    def _check_entry(self, adapter: StateAdapter, entry: schema.StateEntry) -> None:
        if adapter.kind != entry.kind:
            raise ArgumentError(
                f"{adapter.key!r} was saved as {entry.kind!r}. Give one like it under that key, to "
                "be filled in."
            )
        try:
            parts = [
                self._job.decode(adapter, index, part, {spec.name: spec for spec in part.items})
                for index, part in enumerate(entry.parts)
            ]
            adapter.check(parts)
        except (AttributeError, LookupError, TypeError):
            expect(False, f"the values of {adapter.key!r:.80}")
        if adapter.kind == PLAIN and self._tied is None:  # Later it may hold what has been loaded.
            _require_all_filled(adapter, parts[0])

    def _find_shared_memory(self) -> None:
        """Of tensors that share memory, let the one that is worst to replace keep it."""
        ranked = []  # It holds the items, so that no address is reused meanwhile.
        for adapter in self._job.adapters.values():
            for index in range(len(adapter.part_names())):
                items, aliases = _items_in(adapter, index, adapter.targets(index))
                if must_stay := adapter.loads_in_place and index == 0:
                    items |= {alias: items[name] for alias, name in aliases.items()}
                for name, item in items.items():
                    is_trained = getattr(item.value, "requires_grad", False)
                    rank = (not must_stay, not is_trained, adapter.kind == PLAIN, -item.spec.nbytes)
                    if item.spec.nbytes:
                        ranked.append((rank, (name, item.footprint()), item))
        ranked.sort(key=lambda each: each[0])
        staying = [named for rank, named, _ in ranked if not rank[0]]
        self._tied = [named for group in overlapping_groups(staying) for named in group]
        for group in overlapping_groups(named for _, named, _ in ranked):
            for index, (name, footprint) in enumerate(group):
                if any(footprint.overlaps(earlier) for _, earlier in group[:index]):
                    self._displaced.add(name)
        self._displaced -= {name for name, _ in staying}

    def _prepare_part(self, adapter: StateAdapter, n: int, part: StatePart, io: DeviceIO) -> None:
        is_known = all(spec.name in self._earlier for spec in part.items)
        own = {} if is_known else _items_in(adapter, n, adapter.targets(n))[0]
        names = {spec.name: spec.name for spec in part.items} | part.aliases
        alike = {s.name for s in part.items if s.name in own and own[s.name].spec.is_like(s)}
        copies = {names[name] for name in adapter.needs_copies(n, names)}
        copies -= {name for name in alike if not own[name].can_be_copied}
        if adapter.kind == PLAIN:
            for alias in (part.aliases.keys() & own.keys()) - self._displaced:
                self._duplicates[alias] = own[alias]
        large = adapter.file_backed([s for s in part.items if s.name in copies and s.nbytes], own)
        in_files, has_new = {spec.name for spec in large if spec.library == "torch"}, False
        for spec in part.items:
            item = before = self._earlier.pop(spec.name, None)
            if before is None and spec.name in alike and spec.name in copies:
                before = own[spec.name]  # The copy starts from this, so equal pages need not come.
            elif before is None and spec.name in alike and spec.name not in self._displaced:
                item = own[spec.name]
                self._own.add(spec.name)
            if item is None or not (item.spec.is_like(spec) and item.is_writable()):
                if spec.name in in_files:
                    item = torch_module("tensors").FileBackedItem(spec)
                else:
                    item = self._job.allocate(adapter, spec)
                expect(item.spec.is_like(spec), f"the axes of {spec.name!r:.80}")
                self._own.discard(spec.name)
                has_new = True
                if before is not None:
                    io.copy_item(item, before)
            self.items[spec.name] = item
        if has_new and adapter.keeps_tensors:
            kept = adapter.take_over(n, self._decode(adapter, n, part))
            for name, item in _items_in(adapter, n, kept)[0].items():
                if name in self.items and item.spec.is_like(self.items[name].spec):
                    self.items[name] = item

    def _restore_layouts(self) -> None:
        storages: dict[str, list[tuple[StateItem, ItemSpec]]] = {}
        for spec in (spec for *_, part in self._parts for spec in part.items):
            item = self.items[spec.name]
            is_right = item.spec.strides == spec.strides and not (spec.offset or spec.storage)
            if is_right or spec.strides is None or not spec.nbytes:
                continue
            if item.spec.library == spec.library == "torch":
                storages.setdefault(spec.storage or spec.name, []).append((item, spec))
            elif isinstance(item, NumpyItem) and spec.name not in self._own:
                self.items[spec.name] = item.with_strides(spec)
        for group in storages.values():
            torch_module("tensors").restore_layouts(group)
            for item, spec in group:
                self.items[spec.name] = torch_module("tensors").TensorItem(item.value, spec.name)

    def _load(self, adapter: StateAdapter, index: int, part: StatePart) -> None:
        names = [spec.name for spec in part.items if spec.library == "torch"]
        with contextlib.ExitStack() as stack:
            if adapter.loads_in_place and index == 0 and names:
                own = (name for name in (*names, *part.aliases.values()) if name in self._own)
                filled = (self.items[name].value for name in own)
                stack.enter_context(torch_module("tensors").InPlaceLoadMode(filled))
            adapter.load(index, self._decode(adapter, index, part))
        for name in names if adapter.kind == PLAIN else ():
            if getattr(tensor := self.items[name].value, "is_leaf", False):
                gradient = f"{name}.{schema.GRADIENT}"
                item = self.items.get(part.aliases.get(gradient, gradient))
                tensor.grad = item and item.value.to(tensor.device)

    def _decode(self, adapter: StateAdapter, index: int, part: StatePart) -> Any:
        arrays = {spec.name: self.items[spec.name].value for spec in part.items}
        return self._job.decode(adapter, index, part, arrays)


def _items_in(adapter: StateAdapter, n: int, state: Any) -> tuple[Items, dict[str, str]]:
    """Return the items of a part's state that might be filled in, and their aliases."""
    items: Items = {}
    try:
        return items, capture_part(adapter, adapter.part_names()[n], state, items).aliases
    except ArgumentError:
        if adapter.loads_in_place and n == 0:  # Any other part is simply replaced.
            raise
        return items, {}


def _require_all_filled(adapter: StateAdapter, saved: Any) -> None:
    """Raise if a plain value that was given holds something that would be left unfilled."""
    items: Items = {}
    try:
        capture_part(adapter, adapter.key, adapter.value, items)
    except ArgumentError as error:
        if not _holds_state(adapter.value, set()):
            return
        raise ArgumentError(
            f"Cannot fill in {adapter.key!r}. Leave it out, and load it from the state that is "
            f"returned. It has something that cannot have been saved. {error}"
        ) from None
    saved_names = {name for name, _ in schema.walk_value(saved, adapter.key)} if items else ()
    for name, item in items.items():
        key = name.rpartition(".")[2]
        is_trained = getattr(item.value, "requires_grad", False) and item.value.is_leaf
        # A gradient may be dropped. So may a number in a series, such as a loss that is a tensor.
        is_number = key.isdigit() and not item.spec.shape and not is_trained
        if not (name in saved_names or key == schema.GRADIENT or is_number):
            raise ArgumentError(
                f"No {name!r} was saved, so it would not be filled in. Give only what was saved, "
                f"or leave {adapter.key!r} out and take it from the state that is returned."
            )


def _holds_state(value: Any, seen: set[int]) -> bool:
    """Return whether a value is, or contains, a tensor, an array, a model or the like."""
    if is_array(value) or adapter_for(value, "").kind != PLAIN:
        return True
    seen.add(id(value))
    if not isinstance(value, list | tuple | set | frozenset | deque):
        value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    return any(id(each) not in seen and _holds_state(each, seen) for each in value)


def _fits(footprint: Footprint, spec: ItemSpec | None) -> bool:
    """Return whether the item can be loaded there. A tensor of another dtype can, by a cast."""
    if spec is None or footprint.shape != spec.shape:
        return False
    return spec.library == "torch" or footprint.itemsize == spec.itemsize


def _simulate_writes(
    group: Mapping[str, Footprint], specs: Mapping[str, ItemSpec], read: Callable[[str], Buffer]
) -> None:
    """Write overlapping items to a scratch buffer, and raise unless each is still there after."""
    origin, places = min(footprint.start for footprint in group.values()), {}
    for name, (address, size, shape, strides) in group.items():  # They take the saved itemsize.
        start, *steps = (n * specs[name].itemsize // size for n in (address - origin, *strides))
        places[name] = Footprint(start, specs[name].itemsize, shape, tuple(steps))
    origin = min(place.start for place in places.values())
    memory = np.empty(max(place.end for place in places.values()) - origin, np.uint8)
    views = {name: place.view_in(memory, origin) for name, place in places.items()}
    for name, view in views.items():
        view[...] = read(specs[name].name).view(view.dtype).reshape(view.shape)
    for name, view in views.items():
        if not np.array_equal(view.ravel().view(np.uint8), read(specs[name].name)):
            others = (other for other in reversed(places) if places[other].overlaps(places[name]))
            raise _tie_error(name, next(others))


def _tie_error(one: str, other: str) -> ArgumentError:
    return ArgumentError(
        f"{one!r} and {other!r} share memory here, and were saved with different contents. Give "
        "each its own, as it had then."
    )
