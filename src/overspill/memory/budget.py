"""A budget divides one limit on fast memory among its clients, and owns their counters."""

import logging
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from overspill.policy.budget import Demand, Shares, divide, is_worth_moving

_log = logging.getLogger(__name__)


class BudgetClient(Protocol):
    """The clients are the weights, the KV caches and training."""

    def demand(self) -> Demand:
        """Return the client's own needs, with the other fields left at 0."""

    def resize(self, shares: Shares) -> bool:
        """Adopt the client's share. Return whether `place` must evict pages to keep within it."""

    def place(self) -> bool:
        """Evict or promote pages to match the share. Return False if that was put off."""


@dataclass(slots=True)
class ClientCounters:
    """These are the bytes that the clients count. `Stats` says what each field means."""

    packed_bytes: int = 0
    disk_bytes: int = 0
    disk_read_bytes: int = 0
    cache_bytes: int = 0
    optimizer_bytes: int = 0
    sent_bytes: int = 0
    returned_bytes: int = 0
    scratch_bytes: int = 0
    chunk_bytes: int = 0
    """The chunks of arrays that were fetched into slots outside the ring."""
    replayed_bytes: int = 0
    """Replays of CUDA graphs fetched these into the ring."""
    zero_copy: Counter[str] = field(default_factory=Counter)
    expert_reads: float = 0
    expert_hits: float = 0


@dataclass(slots=True)
class Tally:
    """A tally sums live charges. It takes no lock, since those end in finalizers."""

    total: int = 0


class Charge:
    """A charge adds its bytes to some tallies for as long as it lives."""

    __slots__ = ("_tallies", "nbytes")

    def __init__(self, nbytes: int, *tallies: Tally) -> None:
        self.nbytes, self._tallies = nbytes, tallies
        for tally in tallies:
            tally.total += nbytes

    def __del__(self) -> None:
        for tally in self._tallies:
            tally.total -= self.nbytes


class Budget:
    def __init__(self, limit: int, host_limit: int, resident_bytes: Callable[[], int]) -> None:
        """`resident_bytes` gives the size of the resident pages and the ring."""
        self.limit = limit
        self.host_limit = host_limit
        self.counters = ClientCounters()
        self.unpaged = Tally()
        """This is PyTorch's own memory that counts against the limit, such as activations."""
        self.peak = 0
        self.exposed: Callable[[], Mapping[str, int]] = dict
        """It gives the size, by name, of what is not prefetched since its address was taken."""
        self.clients = weakref.WeakValueDictionary[str, BudgetClient]()
        self._placed: Shares | None = None
        self._resident_bytes = resident_bytes
        self._resident = 0

    def rebalance(self, may_move: Callable[[], bool], *, force: bool) -> bool:
        """Divide the limit anew between passes, and return whether pages were moved to match.

        A small change moves nothing without `force`. Clients that are over their share go first.
        """
        clients = list(self.clients.values())
        demand = Demand(*map(sum, zip(*(client.demand() for client in clients), strict=True)))
        shares, placed = divide(self.limit, demand), None if force else self._placed
        over = [client for client in clients if client.resize(shares)]
        if (placed and not is_worth_moving(placed, shares, demand, self.limit)) or not may_move():
            return False
        _log.info("The budget of %d bytes is divided into %s for %s.", self.limit, shares, demand)
        is_placed = {client: client.place() for client in (*over, *clients)}
        self._placed = shares if all(is_placed.values()) else placed
        return self._placed is shares

    def room(self) -> int:
        """Return how much of the limit is unused."""
        self._resident = self._resident_bytes()
        return max(0, self.limit - self._resident - self.unpaged.total)

    def note_peak(self) -> None:
        """Update the peak. Pages count as `room` last saw them, which spares a call of the core."""
        self.peak = max(self.peak, self._resident + self.unpaged.total)
