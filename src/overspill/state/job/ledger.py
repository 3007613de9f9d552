"""What another place holds, page by page."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from overspill.memory.hashing import DIGEST_WORDS, PAGE, Digests, differing, page_count
from overspill.state.job.device_io import Run, runs_of
from overspill.state.job.schema import Spec


def changed(now: Digests, nbytes: int, before: Digests, nbytes_before: int) -> NDArray[np.bool_]:
    common = _comparable(nbytes, nbytes_before)
    is_changed = np.ones(len(now), bool)
    is_changed[:common] = differing(now[:common], before[:common])
    return is_changed


def divided(table: NDArray[np.uint64], specs: Iterable[Spec]) -> dict[str, NDArray[np.uint64]]:
    """The rows of each item, of a table that has one for each page."""
    rows, first = {}, 0
    for spec in specs:
        rows[spec.name], first = table[first : first + spec.pages], first + spec.pages
    return rows


def joined(digests: Mapping[str, Digests]) -> Digests:
    return np.concatenate([np.empty((0, DIGEST_WORDS), np.uint64), *digests.values()])


class Ledger:
    """All items' pages are rows of one table, since a call into NumPy for each is slow."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[int, int]] = {}
        """Each item's first row and its size."""
        self._digests = joined({})
        self._is_stale = np.empty(0, bool)

    def renew(self, specs: Iterable[Spec], digests: Mapping[str, Digests]) -> list[Run]:
        """The other place takes these sizes, and keeps what it can. Return what it then lacks."""
        places, first = {}, 0
        kept: list[list[int]] = []  # stretches of rows: where they start and end, and how far back
        for spec in specs:
            places[spec.name] = first, (nbytes := spec.nbytes)
            was_first, nbytes_before = self._places.get(spec.name, (0, 0))
            end = first + _comparable(nbytes, nbytes_before)
            if kept and kept[-1][1:] == [first, first - was_first]:
                kept[-1][1] = end
            else:
                kept.append([first, end, first - was_first])
            first += page_count(nbytes)
        now, is_stale = joined({name: digests[name] for name in places}), np.ones(first, bool)
        for first, end, back in kept:
            was = slice(first - back, end - back)
            is_stale[first:end] = self._is_stale[was] | differing(
                now[first:end], self._digests[was]
            )
        self._places, self._digests, self._is_stale = places, now, is_stale
        return self._lacking()

    def note(self, run: Run, digests: Digests) -> None:
        """It has these now."""
        first = self._places[run.name][0] + run.first
        rows = slice(first, first + len(digests))
        self._digests[rows], self._is_stale[rows] = digests, False

    def compare(self, held: Mapping[str, Digests]) -> list[Run]:
        """It says that it has these. Return what it lacks."""
        self._is_stale = differing(self._digests, joined({n: held[n] for n in self._places}))
        return self._lacking()

    def _lacking(self) -> list[Run]:
        runs: list[Run] = []
        for name, (first, nbytes) in self._places.items():
            runs += runs_of(name, nbytes, self._is_stale[first : first + page_count(nbytes)])
        return runs


def _comparable(nbytes: int, nbytes_before: int) -> int:
    """Digests say nothing of two pages that differ in size."""
    return page_count(nbytes) if nbytes == nbytes_before else min(nbytes, nbytes_before) // PAGE
