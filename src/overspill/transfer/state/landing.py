"""Where arriving bytes go: into the job's own tensors, where it has ones of the right shape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from overspill._errors import ArgumentError
from overspill.transfer.state.holders import Holder
from overspill.transfer.state.items import Item
from overspill.transfer.state.job import Job
from overspill.transfer.state.outline import (
    PLAIN,
    RANDOM,
    MalformedError,
    Outline,
    Part,
    Spec,
    require,
    specs_in,
)
from overspill.transfer.state.overlap import Claim, clusters, latecomers
from overspill.transfer.state.reach import Buffer, Reach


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
        self.items: dict[str, Item] = {}
        """In the outline's order."""

    def check(self, outline: Outline) -> Outline:
        """Return what will land, or raise. It changes nothing."""
        holders, wanted = self._job.holders, {}
        for key, holder in holders.items():
            if key not in outline and holder.kind not in (PLAIN, RANDOM):
                kept = ", ".join(repr(k) for k, entry in outline.items() if entry.kind != RANDOM)
                raise ArgumentError(f"No {key!r} was kept, but only {kept}. Use the same keys.")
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
            parts = [self._with_specs(holder, part) for part in entry.parts]
            try:
                holder.check(parts)
            except (AttributeError, LookupError, TypeError):
                raise MalformedError(f"the values of {key!r:.80} cannot be right") from None
            wanted[key] = entry
        if self._fixed is None:
            self._survey(outline)
        return wanted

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
                _rehearse(list(places.values()), lambda name: read(specs[name]))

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
        for key, entry in self._outline.items():
            for index, part in enumerate(entry.parts):
                self._load(self._holders[key], index, part)
        return {key: each.held for key, each in self._holders.items() if each.kind != RANDOM}

    def _prepare_part(
        self, holder: Holder, index: int, part: Part, earlier: dict[str, Item], reach: Reach
    ) -> None:
        is_known = all(spec.name in earlier for spec in part.specs)
        own, has_new = {} if is_known else self._own(holder, index), False
        for spec in part.specs:
            before = earlier.pop(spec.name, None)
            item = before or (None if spec.name in self._displaced else own.get(spec.name))
            if item is None or not (item.spec.is_like(spec) and item.can_be_written()):
                item, has_new = self._job.make(holder, spec), True
                require(item.spec.is_like(spec), f"the axes of {spec.name!r:.80}")
                if before is not None:
                    reach.copy_start(item, before)
            self.items[spec.name] = item
        if has_new and holder.adopts:
            self._load(holder, index, part)
            for name, item in self._own(holder, index).items():
                if name in self.items and item.spec.is_like(self.items[name].spec):
                    self.items[name] = item

    def _own(self, holder: Holder, index: int) -> dict[str, Item]:
        return self._job.items_in(holder, index)[0]

    def _survey(self, outline: Outline) -> None:
        """Of tensors that share memory, the one that is worst to replace keeps it."""
        ranked: list[tuple[tuple[bool, ...], Claim, Item]] = []  # an item keeps its memory in use
        for key, holder in self._job.holders.items():
            for index in range(holder.count()):
                items, aliases = self._job.items_in(holder, index)
                if is_fixed := holder.is_fixed(index):
                    items |= {alias: items[name] for alias, name in aliases.items()}
                for name, item in items.items():
                    is_trained = getattr(item.value, "requires_grad", False)
                    rank = (not is_fixed, not is_trained, holder.kind == PLAIN, key in outline)
                    if item.spec.nbytes:
                        ranked.append((rank, Claim(name, item.footprint()), item))
        ranked.sort(key=lambda each: each[0])
        fixed = [claim for rank, claim, _ in ranked if not rank[0]]
        self._fixed = [claim for group in clusters(fixed) for claim in group]
        self._displaced = set(latecomers(claim for _, claim, _ in ranked))
        self._displaced -= {claim.name for claim in fixed}

    def _load(self, holder: Holder, index: int, part: Part) -> None:
        holder.load(index, self._job.decode(holder, part.values, lambda n: self.items[n].value))

    def _with_specs(self, holder: Holder, part: Part) -> Any:
        return self._job.decode(holder, part.values, {s.name: s for s in part.specs}.__getitem__)


def _fits(claim: Claim, spec: Spec | None) -> bool:
    ours = claim.footprint
    return spec is not None and (ours.itemsize, ours.shape) == (spec.itemsize, spec.shape)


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
