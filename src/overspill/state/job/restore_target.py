"""Where arriving bytes go: into the job's own tensors, where it has ones of the right shape."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from overspill._base.errors import ArgumentError
from overspill.state.job.adapters import Holder
from overspill.state.job.device_io import Buffer, Reach
from overspill.state.job.items import HostItem, Item, with_strides
from overspill.state.job.job import Job, module
from overspill.state.job.overlap import Claim, Footprint, clusters, latecomers
from overspill.state.job.schema import (
    GRADIENT,
    PLAIN,
    RANDOM,
    TORCH,
    MalformedError,
    Outline,
    Part,
    Spec,
    require,
    specs_in,
)


class Landing:
    def __init__(self, job: Job, *, may_skip: bool) -> None:
        """With `may_skip`, a model or the like for which the job has no place is passed over."""
        self._job, self._may_skip = job, may_skip
        self._outline: Outline = {}
        self._holders = job.holders
        self._fixed: list[Claim] | None = None
        """The job's tensors that cannot be replaced, and may share memory."""
        self._displaced: set[str] = set()
        """The names of those that can be, and do."""
        self._given: set[str] = set()
        """The names of the items that are the job's own."""
        self._twins: dict[str, Item] = {}
        """The job's own plain values under the further names of an item."""
        self.items: dict[str, Item] = {}
        """In the outline's order."""

    def check(self, outline: Outline) -> Outline:
        """Return what will land, or raise. It changes nothing."""
        holders, wanted = self._job.holders, {}
        for key, holder in holders.items():
            if key not in outline and holder.kind != RANDOM:
                kept = ", ".join(repr(k) for k, entry in outline.items() if entry.kind != RANDOM)
                raise ArgumentError(
                    f"No {key!r} was kept, but only {kept}. Use the same keys, and add any new "
                    "ones to the state afterwards."
                )
        for key, entry in outline.items():
            if (
                key not in holders
                and entry.kind != PLAIN
                and (self._may_skip or entry.kind == RANDOM)
            ):
                continue
            if (holder := holders.get(key) or Holder(None, key)).kind != entry.kind:
                raise ArgumentError(
                    f"{key!r} was kept as {entry.kind!r}. Give one like it under that key, to be "
                    "filled in."
                )
            try:
                holder.check([self._with_specs(holder, *each) for each in enumerate(entry.parts)])
            except (AttributeError, LookupError, TypeError):
                raise MalformedError(f"the values of {key!r:.80} cannot be right") from None
            if holder.kind == PLAIN and self._fixed is None:  # later it may hold what has landed
                self._job.require_kept(holder, entry.parts[0])
            wanted[key] = entry
        cast = {each for holder in holders.values() for each in holder.cast}
        for holder in holders.values():
            holder.cast = cast
        if self._fixed is None:
            self._survey()
        return wanted

    def in_turns(self, outline: Outline) -> list[Outline]:
        """What may yet be refused lands first, so that the rest is then still untouched."""
        holders = self._job.holders
        first = [key for key in outline if key in holders and holders[key].is_doubtful]
        rest = {key: entry for key, entry in outline.items() if key not in first}
        return [*({key: outline[key]} for key in first), rest]

    def require_agreement(
        self,
        outline: Outline,
        digest: Callable[[Spec], object],
        read: Callable[[Spec], Buffer] | None,
    ) -> None:
        """Raise if the job has one place for two things that differ.

        Without `read`, tensors that overlap only in part are the caller's to check.
        """
        if not self._fixed:
            return
        specs = {spec.name: spec for spec in specs_in(outline.values())}
        for entry in outline.values():
            for part in entry.parts:
                specs |= {alias: specs[name] for alias, name in part.aliases.items()}
        claims = (claim for claim in self._fixed if _fits(claim, specs.get(claim.name)))
        for group in clusters(claims):
            places: dict[object, Claim] = {}
            for claim in group:
                first = places.setdefault(claim.footprint, claim)
                if digest(specs[first.name]) != digest(specs[claim.name]):
                    raise _disagreement(first, claim)
            if read and len(places) > 1:
                origin = min(claim.footprint.start for claim in group)
                kept = [_as_kept(claim, specs[claim.name], origin) for claim in places.values()]
                _rehearse(kept, lambda name: read(specs[name]))

    def prepare(self, outline: Outline, reach: Reach) -> None:
        """For what `check` returned. An item that has landed before keeps its first bytes."""
        earlier, self.items, self._outline = self.items, {}, outline
        self._holders = {key: Holder(None, key) for key in outline} | self._job.holders
        for key, entry in outline.items():
            holder = self._holders[key]
            holder.extend(len(entry.parts))
            require(holder.count() == len(entry.parts), f"the parts of {key!r:.80}")
            for index, part in enumerate(entry.parts):
                self._prepare_part(holder, index, part, earlier, reach)

    def finish(self) -> dict[str, Any]:
        """Load it all, and return the state."""
        self._lay_out()
        self._fill_twins()
        for key, entry in self._outline.items():
            for index, part in enumerate(entry.parts):
                self._load(self._holders[key], index, part)
        return {key: each.held for key, each in self._holders.items() if each.kind != RANDOM}

    def _prepare_part(
        self, holder: Holder, index: int, part: Part, earlier: dict[str, Item], reach: Reach
    ) -> None:
        is_known = all(spec.name in earlier for spec in part.specs)
        own = {} if is_known else self._job.items_in(holder, index, holder.targets(index))[0]
        names = {spec.name: spec.name for spec in part.specs} | part.aliases
        copies = {names[name] for name in holder.from_copies(index, names)}
        alike = {s.name for s in part.specs if s.name in own and own[s.name].spec.is_like(s)}
        copies -= {name for name in alike if not own[name].can_be_copied}
        if holder.kind == PLAIN:
            self._twins |= {n: own[n] for n in (part.aliases.keys() & own.keys()) - self._displaced}
        large = holder.in_files([s for s in part.specs if s.name in copies and s.nbytes], own)
        in_files, has_new = {spec.name for spec in large if spec.library == TORCH}, False
        for spec in part.specs:
            item = before = earlier.pop(spec.name, None)
            if before is None and spec.name in alike and spec.name in copies:
                before = own[spec.name]  # so that pages which agree need not arrive
            elif before is None and spec.name in alike and spec.name not in self._displaced:
                item = own[spec.name]
                self._given.add(spec.name)
            if item is None or not (item.spec.is_like(spec) and item.can_be_written()):
                item = (
                    module("loading").MappedItem(spec)
                    if spec.name in in_files
                    else self._job.make(holder, spec)
                )
                require(item.spec.is_like(spec), f"the axes of {spec.name!r:.80}")
                self._given.discard(spec.name)
                has_new = True
                if before is not None:
                    reach.copy_start(item, before)
            self.items[spec.name] = item
        if has_new and holder.adopts:
            adopted = holder.adopt(index, self._values(holder, index, part))
            for name, item in self._job.items_in(holder, index, adopted)[0].items():
                if name in self.items and item.spec.is_like(self.items[name].spec):
                    self.items[name] = item

    def _survey(self) -> None:
        """Of tensors that share memory, the one that is worst to replace keeps it."""
        ranked: list[tuple[tuple[int, ...], Claim, Item]] = []  # an item keeps its memory in use
        for holder in self._job.holders.values():
            for index in range(holder.count()):
                items, aliases = self._job.items_in(holder, index, holder.targets(index))
                if is_fixed := holder.is_fixed(index):
                    items |= {alias: items[name] for alias, name in aliases.items()}
                for name, item in items.items():
                    is_trained = getattr(item.value, "requires_grad", False)
                    rank = (not is_fixed, not is_trained, holder.kind == PLAIN, -item.spec.nbytes)
                    if item.spec.nbytes:
                        ranked.append((rank, Claim(name, item.footprint()), item))
        ranked.sort(key=lambda each: each[0])
        fixed = [claim for rank, claim, _ in ranked if not rank[0]]
        self._fixed = [claim for group in clusters(fixed) for claim in group]
        self._displaced = set(latecomers(claim for _, claim, _ in ranked))
        self._displaced -= {claim.name for claim in fixed}

    def _lay_out(self) -> None:
        """Give the items the layouts that they were kept with."""
        storages: dict[str, list[tuple[Item, Spec]]] = {}
        for spec in specs_in(self._outline.values()):
            item = self.items[spec.name]
            is_right = item.spec.strides == spec.strides and not (spec.offset or spec.storage)
            if is_right or spec.strides is None or not spec.nbytes:
                continue
            if item.spec.library == spec.library == TORCH:
                storages.setdefault(spec.storage or spec.name, []).append((item, spec))
            elif isinstance(item.value, np.ndarray) and spec.name not in self._given:
                self.items[spec.name] = HostItem(with_strides(item.value, spec), spec.name)
        for group in storages.values():
            module("layouts").lay_out(group)
            for item, spec in group:
                self.items[spec.name] = module("tensors").TensorItem(item.value, spec.name, ())

    def _fill_twins(self) -> None:
        parts = (part for entry in self._outline.values() for part in entry.parts)
        pairs = [
            (twin, self.items[name])
            for part in parts
            for alias, name in part.aliases.items()
            if (twin := self._twins.get(alias)) and twin.spec.is_like(self.items[name].spec)
        ]
        if pairs:
            with Reach() as reach:
                for twin, item in pairs:
                    if twin.spec.nbytes and twin.can_be_written():
                        reach.copy_start(twin, item)

    def _load(self, holder: Holder, index: int, part: Part) -> None:
        names = [spec.name for spec in part.specs if spec.library == TORCH]
        with contextlib.ExitStack() as stack:
            if holder.is_fixed(index) and names:
                landed = (name for name in (*names, *part.aliases.values()) if name in self._given)
                stack.enter_context(module("loading").InPlace(self.items[n].value for n in landed))
            holder.load(index, self._values(holder, index, part))
        for name in names if holder.kind == PLAIN else ():
            if getattr(tensor := self.items[name].value, "is_leaf", False):
                gradient = f"{name}.{GRADIENT}"
                item = self.items.get(part.aliases.get(gradient, gradient))
                tensor.grad = item and item.value.to(tensor.device)

    def _values(self, holder: Holder, index: int, part: Part) -> Any:
        return self._job.decode(holder, index, part, lambda name: self.items[name].value)

    def _with_specs(self, holder: Holder, index: int, part: Part) -> Any:
        return self._job.decode(holder, index, part, {s.name: s for s in part.specs}.__getitem__)


def _fits(claim: Claim, spec: Spec | None) -> bool:
    """A tensor of another dtype does, since it is cast."""
    if spec is None or claim.footprint.shape != spec.shape:
        return False
    return spec.library == TORCH or claim.footprint.itemsize == spec.itemsize


def _as_kept(claim: Claim, spec: Spec, origin: int) -> Claim:
    """Return where it would lie, counted from `origin`, if its elements had the kept size."""
    address, size, shape, strides = claim.footprint
    start, *steps = (each * spec.itemsize // size for each in (address - origin, *strides))
    return Claim(claim.name, Footprint(start, spec.itemsize, shape, tuple(steps)))


def _rehearse(group: list[Claim], read: Callable[[str], Buffer]) -> None:
    """Write them all to a stand-in for their memory, and see that each is still there."""
    origin = min(claim.footprint.start for claim in group)
    memory = np.empty(max(claim.footprint.end for claim in group) - origin, np.uint8)
    views = [claim.footprint.within(memory, origin) for claim in group]
    for claim, view in zip(group, views, strict=True):
        view[...] = read(claim.name).view(view.dtype).reshape(view.shape)
    for claim, view in zip(group, views, strict=True):
        if not np.array_equal(view.ravel().view(np.uint8), read(claim.name)):
            others = (each for each in reversed(group) if each.footprint.meets(claim.footprint))
            raise _disagreement(claim, next(others))


def _disagreement(one: Claim, other: Claim) -> ArgumentError:
    return ArgumentError(
        f"{one.name!r} and {other.name!r} share memory here, and were kept with different "
        "contents. Give each its own, as it had then."
    )
