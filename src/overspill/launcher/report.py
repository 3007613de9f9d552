"""What a run spilled. These classes' fields are the keys of `--stats`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields

from overspill.launcher.server import Process
from overspill.memory.interposer import REMARKS, Account


@dataclass(frozen=True, slots=True)
class Gpu:
    ordinal: int
    card_bytes: int
    budget_bytes: int
    peak_allocated_bytes: int
    peak_fast_bytes: int
    peak_spilled_bytes: int
    peak_unpaged_bytes: int
    promoted_bytes: int
    demoted_bytes: int
    staged_bytes: int
    moved_pages: int
    dropped_moves: int

    @classmethod
    def of(cls, ordinal: int, account: Account) -> Gpu:
        return cls(ordinal, *(getattr(account, field.name) for field in fields(cls)[1:]))


@dataclass(frozen=True, slots=True)
class Remark:
    kind: str
    count: int
    bytes: int


@dataclass(frozen=True, slots=True)
class ProcessReport:
    pid: int
    gpus: list[Gpu]
    remarks: list[Remark]

    @classmethod
    def of(cls, process: Process) -> ProcessReport:
        ledger = process.ledger()
        remarks = zip(REMARKS, ledger.remarks, strict=True)
        return cls(
            process.pid,
            [Gpu.of(n, account) for n, account in enumerate(ledger.accounts) if account.card_bytes],
            [Remark(kind, remark.count, remark.bytes) for kind, remark in remarks if remark.count],
        )


@dataclass(frozen=True, slots=True)
class Report:
    command: list[str]
    exit_code: int
    """Minus the signal, if one ended the program."""
    driver_found: bool
    processes: list[ProcessReport]
    tenant: str | None = None

    @classmethod
    def of(
        cls, command: Sequence[str], exit_code: int, driver_found: bool, seen: Iterable[Process]
    ) -> Report:
        return cls(list(command), exit_code, driver_found, list(map(ProcessReport.of, seen)))

    def total(self, figure: str) -> int:
        """Over every process and GPU. Peaks are summed, though they need not have coincided."""
        return sum(getattr(gpu, figure) for process in self.processes for gpu in process.gpus)
