"""Fast memory under paging on demand: every miss brings its page in."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from overspill.diagnostics.simulate.scenario import Policy
from overspill.policy.paging.eviction import Belady, Clock, Eviction, Fifo, Lru, Reuse


@dataclass(slots=True)
class Tally:
    requests: int = 0
    misses: int = 0
    migrations: int = 0
    """Pages brought in."""
    evictions: int = 0


class Frames:
    def __init__(self, count: int, policy: Policy, future: Sequence[int] = ()) -> None:
        """They start empty. Only Belady's policy looks at the requests to come."""
        self.count = count
        self.tally = Tally()
        self._resident: set[int] = set()
        self._eviction = _eviction(policy, future)

    @property
    def filled(self) -> int:
        return len(self._resident)

    def resize(self, count: int) -> None:
        self.count = count
        while self.filled > count:
            self._evict()

    def serve(self, steps: Iterable[int]) -> list[int]:
        """Take the next steps of a workload, and return the requests that missed."""
        resident, eviction = self._resident, self._eviction
        hits, missed = 0, []
        for page in steps:
            if page in resident:
                hits += 1
            elif page < 0:
                self._free(~page)
                continue
            else:
                missed.append(page)
                if is_full := len(resident) >= self.count:
                    self._evict()
                resident.add(page)
                eviction.admit(page, is_full)
            eviction.use(page)
        self.tally.requests += hits + len(missed)
        self.tally.misses += len(missed)
        self.tally.migrations += len(missed)
        return missed

    def _evict(self) -> None:
        victim = next(self._eviction.victims())
        self._resident.remove(victim)
        self._eviction.remove(victim)
        self.tally.evictions += 1

    def _free(self, page: int) -> None:
        if page in self._resident:
            self._resident.remove(page)
            self._eviction.remove(page)


def _eviction(policy: Policy, future: Sequence[int]) -> Eviction[int]:
    match policy:
        case Policy.REUSE:
            return Reuse()
        case Policy.LRU:
            return Lru()
        case Policy.CLOCK:
            return Clock()
        case Policy.FIFO:
            return Fifo()
        case Policy.BELADY:
            return Belady(future)
