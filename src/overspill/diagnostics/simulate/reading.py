"""From the names of files to tenants' workloads."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from overspill._base.errors import ArgumentError
from overspill.diagnostics.simulate import text, uses
from overspill.diagnostics.simulate.scenario import Scenario
from overspill.diagnostics.simulate.workload import MOST_REQUESTS, Workload
from overspill.diagnostics.trace.file import is_trace, many_objects, read

_STANDARD_INPUT = Path("-")


@many_objects()
def read_tenants(paths: Sequence[Path], copies: int, scenario: Scenario) -> list[Workload]:
    scenario.check_tenants(len(paths) * copies)
    tenants: list[Workload] = []
    for path in paths:
        before = len(tenants)
        for workload in _workloads(path, scenario.page_bytes):
            tenants += [workload] * copies
            scenario.check_tenants(len(tenants))
            if sum(len(tenant.requests) for tenant in tenants) > MOST_REQUESTS:
                raise ArgumentError(
                    f"The tenants make more than {MOST_REQUESTS:,} requests in all. "
                    "Give fewer of them, or shorter traces."
                )
        if len(tenants) == before:
            raise ArgumentError(
                f"{_name(path)} has no requests. Give a file of one page number a line, or a trace "
                "that `overspill run --trace FILE` recorded while something was used."
            )
    return tenants


def _workloads(path: Path, page_bytes: int) -> Iterable[Workload]:
    if path != _STANDARD_INPUT and is_trace(path):
        return uses.workloads(read(path), _name(path), page_bytes)
    pages = text.page_numbers(_contents(path), _name(path))
    return [Workload(_name(path), pages, page_bytes)] if pages else []


def _name(path: Path) -> str:
    return "Standard input" if path == _STANDARD_INPUT else str(path)


def _contents(path: Path) -> bytes:
    """At most one byte too many, for a pipe may never end."""
    try:
        if path == _STANDARD_INPUT:
            return sys.stdin.buffer.read(text.LARGEST_FILE + 1) if sys.stdin else b""
        with path.open("rb") as file:
            return file.read(text.LARGEST_FILE + 1)
    except OSError as error:
        raise ArgumentError(
            f"Cannot read {_name(path)}: {error.strerror}. Name a file that you can read."
        ) from None
