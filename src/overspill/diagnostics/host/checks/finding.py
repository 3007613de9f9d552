"""What a check says."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from overspill.machine.facts import Facts, Gpu

Severity = Literal["error", "warning", "info"]
UNKNOWN = ".unknown"


@dataclass(frozen=True, slots=True)
class Finding:
    id: str
    severity: Severity
    message: str
    remedy: str = ""

    @property
    def is_unknown(self) -> bool:
        return self.id.endswith(UNKNOWN)


Findings = Iterator[Finding]
Check = Callable[[Facts], Iterable[Finding]]


def unknown(check: str, subject: str, reason: str | None, source: str = "") -> Finding:
    """`reason` is from `unread`. With none, the fact was in no file, and `source` would have it."""
    message = f"{subject}: unknown ({reason or 'not in the files given'})."
    if reason and ("root" in reason or "ermi" in reason):  # permission, permitted
        return Finding(check + UNKNOWN, "info", message, "Run as root to check this.")
    source = source or "a bundle from overspill doctor --save"
    return Finding(check + UNKNOWN, "info", message, "" if reason else f"Add {source}.")


def why(facts: Facts, gpu: Gpu, fact: str) -> str | None:
    return gpu.unread.get(fact) or gpu.unread.get("gpu") or facts.unread.get("gpus")


def for_each_gpu(check: Callable[[Gpu, Facts], Iterable[Finding]]) -> Check:
    """What several GPUs have in common is said once."""

    @functools.wraps(check)
    def check_all(facts: Facts) -> Findings:
        subjects: dict[Finding, list[str]] = {}
        for gpu in facts.gpus:
            for finding in check(gpu, facts):
                subjects.setdefault(finding, []).append(gpu.label)
        for finding, labels in subjects.items():
            if finding.severity != "info" or len(labels) < len(facts.gpus):
                finding = replace(finding, message=f"{', '.join(labels)}: {finding.message}")
            yield finding

    return check_all
