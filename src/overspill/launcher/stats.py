"""This module reads what a run spilled, for `--stats` and for the summary line at exit."""

import ctypes
import os
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from overspill._base.sizes import format_size
from overspill.memory.interposer import MAX_DEVICES, DeviceStats

# These are the kinds of `enum diagnostic` in run.h, in order, each with its text in the summary.
DIAGNOSTICS = {
    "managed": "{size} of managed memory passed through, outside the budget",
    "communication": "{size} for NCCL or the like stayed resident",
    "array": "{size} of CUDA arrays stayed resident",
    "graph_memory": "{size} that graphs allocate themselves stayed resident",
    "special_memory": "{size} of exportable, compressed or sparse memory stayed resident",
    "sharing_refused": "sharing paged memory (CUDA IPC) was refused {times}",
    "host_full": "host RAM or its limit ran out {times}",
    "cannot_page": "a GPU could not page",
    "ungated_call": "nothing could move: the driver has calls that this Overspill cannot gate",
    "move_failed": "a move failed {times}",
    "unknown_write": "copies of weights were dropped {times}, since a graph or a kernel from "
    "outside PyTorch could have written to them",
}
_CURRENT_VALUES = ("allocated_bytes", "spilled_bytes", "unpaged_bytes", "claimed_bytes")
_GPU_KEYS = [field[0] for field in DeviceStats._fields_ if field[0] not in _CURRENT_VALUES]


class SharedStats(ctypes.Structure):
    _fields_ = (
        ("diagnostics", ctypes.c_uint64 * 2 * len(DIAGNOSTICS)),
        ("devices", DeviceStats * MAX_DEVICES),
    )


class ProcessStats:
    """A ProcessStats reads one process's statistics from shared memory, even after `kill -9`."""

    def __init__(self, pid: int, fd: int) -> None:
        self._pid = pid
        self._fd = fd
        self._final: SharedStats | None = None
        self._lock = threading.Lock()

    def freeze(self) -> SharedStats:
        """Take the final reading, and close the descriptor, of which a long run has too many."""
        size = ctypes.sizeof(SharedStats)
        with self._lock:
            if self._final is None:
                data = os.pread(self._fd, size, 0).ljust(size, b"\0")
                self._final = SharedStats.from_buffer_copy(data)
                os.close(self._fd)
            return self._final

    def as_json(self) -> dict[str, Any]:
        shared = self.freeze()
        gpus = [
            {"ordinal": ordinal} | {key: getattr(device, key) for key in _GPU_KEYS}
            for ordinal, device in enumerate(shared.devices)
            if device.card_bytes
        ]
        diagnostics = [
            {"kind": kind, "count": count, "bytes": nbytes}
            for kind, (count, nbytes) in zip(DIAGNOSTICS, shared.diagnostics, strict=True)
            if count
        ]
        return {"pid": self._pid, "gpus": gpus, "remarks": diagnostics}


@dataclass(frozen=True, slots=True)
class RunStats:
    """These fields are the keys of `--stats`."""

    command: list[str]
    exit_code: int  # This is minus the signal, if one ended the program.
    driver_found: bool
    processes: list[dict[str, Any]]
    tenant: str | None

    def summary(self) -> str:
        if self.tenant is not None and not self.processes:
            return f"the tenant {self.tenant!r} has ended"
        if not self.driver_found:
            return "there is no NVIDIA driver here, so the program ran as it is"
        total: Counter[str] = Counter()  # Peaks are summed, though they need not have coincided.
        diagnostics: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for process in self.processes:
            for gpu in process["gpus"]:
                total.update(gpu)
            for each in process["remarks"]:
                diagnostics[each["kind"]].update(count=each["count"], bytes=each["bytes"])
        allocated, spilled = total["peak_allocated_bytes"], total["peak_spilled_bytes"]
        if spilled:
            parts = [f"{format_size(spilled)} of {format_size(allocated)} spilled to host RAM"]
        elif allocated:
            # What the program's own spaces spill is never GPU memory, so it is not seen from here.
            parts = [f"run itself spilled nothing, of {format_size(allocated)}"]
        else:
            parts = ["nothing spilled: no GPU memory was paged"]
        if allocated and len(self.processes) > 1:
            parts[0] += f", in {len(self.processes)} processes"
        if moved := total["promoted_bytes"] + total["demoted_bytes"]:
            parts.append(f"{format_size(moved)} moved")
        if staged := total["staged_bytes"]:
            parts.append(f"{format_size(staged)} staged")
        if dropped := total["dropped_moves"]:
            parts.append(f"a move was put off {_times(dropped)}")
        for kind, sums in diagnostics.items():
            size, times = format_size(sums["bytes"]), _times(sums["count"])
            parts.append(DIAGNOSTICS[kind].format(size=size, times=times))
        return "; ".join(parts)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"
