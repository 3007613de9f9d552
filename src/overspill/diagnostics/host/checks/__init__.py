"""Judging a machine. Each check is a function of the facts."""

from overspill.diagnostics.host.checks import addressing, bus, faults, health, memory_mode, system
from overspill.diagnostics.host.checks.finding import Finding
from overspill.machine.facts import Facts

_MODULES = (addressing, memory_mode, health, faults, bus, system)
_ORDER = ("error", "warning", "info")


def judge(facts: Facts) -> list[Finding]:
    """The gravest first, and the unknown last."""
    findings = [
        finding for module in _MODULES for check in module.CHECKS for finding in check(facts)
    ]
    return sorted(
        findings, key=lambda finding: (_ORDER.index(finding.severity), finding.is_unknown)
    )
