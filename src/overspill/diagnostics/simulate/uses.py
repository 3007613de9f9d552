"""Traces that `--trace` recorded, as requests for pages of any size."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from overspill._base.errors import ArgumentError
from overspill._base.sizes import GRANULE, format_size, round_up
from overspill.diagnostics.simulate.workload import MOST_REQUESTS, Workload
from overspill.diagnostics.trace.model import How, Space, Trace, Use, hows_with

_BY_CPU, _GUESSED = hows_with(How.BY_CPU), hows_with(How.GUESSED)


def workloads(trace: Trace, name: str, page_bytes: int) -> Iterator[Workload]:
    """One for each space that was used. What the CPU does to a GPU's array is no request."""
    used = [
        (space, uses)
        for space in trace.spaces
        if (uses := [use for use in space.uses if use.size and use.flags not in _BY_CPU])
    ]
    for space, uses in used:
        requests = sum((use.offset % page_bytes + use.size - 1) // page_bytes + 1 for use in uses)
        if requests > MOST_REQUESTS:
            raise ArgumentError(
                f"{name} makes {requests:,} requests for pages of {format_size(page_bytes)}, and "
                f"the most is {MOST_REQUESTS:,}. Give a larger --page-size, or record less."
            )
        yield Workload(
            name if len(used) == 1 else f"{name} ({space.title})",
            _steps(space, uses, page_bytes),
            sum(use.size for use in uses) / requests,
            tuple(_notes(trace, uses, name)),
        )


def _steps(space: Space, uses: list[Use], page_bytes: int) -> list[int]:
    """Buffers lie end to end, so that no page is mistaken for one that had its address before."""
    alignment = max(page_bytes, GRANULE)
    starts = [0, *accumulate(round_up(buffer.size, alignment) for buffer in space.buffers)]
    ends = ((buffer.freed_ns, index) for index, buffer in enumerate(space.buffers))
    frees = sorted(((time, index) for time, index in ends if time is not None), reverse=True)
    touched: defaultdict[int, set[int]] = defaultdict(set)
    steps: list[int] = []
    for use in uses:
        while frees and frees[-1][0] < use.time_ns:
            steps.extend(~page for page in touched.pop(frees.pop()[1], ()))
        start = starts[use.buffer] + use.offset
        first, last = start // page_bytes, (start + use.size - 1) // page_bytes
        if first == last:
            steps.append(first)
        else:
            steps.extend(range(first, last + 1))
        if frees:
            touched[use.buffer].update(range(first, last + 1))
    return steps


def _notes(trace: Trace, uses: list[Use], name: str) -> Iterator[str]:
    if trace.truncated:
        yield f"{name} ends before its program did."
    if any(use.flags in _GUESSED for use in uses):
        yield f"{name} has uses that were guessed from kernels' arguments, so counts are rough."
