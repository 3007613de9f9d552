"""This package holds doctor's checks. A check is a pure function from facts to findings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from overspill.machine.facts import Facts, GpuFacts
from overspill.machine.live.xids import Severity

_BUNDLE = "a bundle from overspill doctor --save"


@dataclass(frozen=True, slots=True)
class DoctorFinding:
    id: str
    severity: Severity = field(kw_only=True)
    message: str
    remedy: str = ""

    @property
    def is_unknown(self) -> bool:
        return self.id.endswith(".unknown")


Findings = Iterator[DoctorFinding]
info = partial(DoctorFinding, severity="info")
warning = partial(DoctorFinding, severity="warning")
error = partial(DoctorFinding, severity="error")


def unknown(check: str, subject: str, reason: str | None, source: str = _BUNDLE) -> DoctorFinding:
    """Report a check that could not be made. With no `reason`, the files given lack `source`."""
    remedy = "" if reason else f"Add {source}."
    if reason and ("root" in reason or "ermi" in reason):  # It may say "Permission" or "permitted".
        remedy = "Run as root to check this."
    message = f"{subject}: unknown ({reason or 'not in the files given'})."
    return info(f"{check}.unknown", message, remedy)


def for_each_gpu(check: Callable[[GpuFacts, Facts], Findings]) -> Callable[[Facts], Findings]:
    """Run a check on every GPU, and report a finding that several GPUs share only once."""

    def check_all(facts: Facts) -> Findings:
        subjects: dict[DoctorFinding, list[str]] = {}
        for gpu in facts.gpus:
            for finding in check(gpu, facts):
                subjects.setdefault(finding, []).append(gpu.label)
        for finding, labels in subjects.items():
            if finding.severity != "info" or len(labels) < len(facts.gpus):
                finding = replace(finding, message=f"{', '.join(labels)}: {finding.message}")
            yield finding

    return check_all
