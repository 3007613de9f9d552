"""A trace, cut into pages."""

from dataclasses import dataclass
from functools import cached_property

MOST_REQUESTS = 10_000_000
"""In one simulation, of all tenants together."""


@dataclass(frozen=True)
class Workload:
    name: str
    steps: list[int]
    """A page's number asks for it. The complement of that, `~page`, frees it."""
    request_bytes: float
    """How much of its page a request touches, on average."""
    notes: tuple[str, ...] = ()
    """What the trace leaves uncertain."""

    @cached_property
    def requests(self) -> list[int]:
        return [step for step in self.steps if step >= 0]

    @cached_property
    def pages(self) -> set[int]:
        return set(self.requests)
