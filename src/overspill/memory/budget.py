"""A budget is one limit on fast memory, with the counters of the clients that share it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass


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
    expert_reads: float = 0
    expert_hits: float = 0


class Tally:
    """A tally sums live charges. It takes no lock, since those end in finalizers."""

    __slots__ = ("total",)

    def __init__(self) -> None:
        self.total = 0


class Charge:
    """A charge adds its bytes to some tallies for as long as it lives."""

    __slots__ = ("_nbytes", "_tallies")

    def __init__(self, nbytes: int, *tallies: Tally) -> None:
        self._nbytes, self._tallies = nbytes, tallies
        for tally in tallies:
            tally.total += nbytes

    def __del__(self) -> None:
        for tally in self._tallies:
            tally.total -= self._nbytes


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
        self._resident_bytes = resident_bytes
        self._resident = 0

    def room(self) -> int:
        """Return how much of the limit is unused."""
        self._resident = self._resident_bytes()
        return max(0, self.limit - self._resident - self.unpaged.total)

    def note_peak(self) -> None:
        """Update the peak. Pages count as `room` last saw them, which spares a call of the core."""
        self.peak = max(self.peak, self._resident + self.unpaged.total)
