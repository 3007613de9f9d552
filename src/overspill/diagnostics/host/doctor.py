"""This module reads a machine for `overspill doctor`, runs the checks, and builds the report."""

from dataclasses import asdict
from typing import get_args

from overspill.diagnostics.host.checks import DoctorFinding, bus, memory_mode, system
from overspill.diagnostics.host.checks.gpu import HEALTH_CHECKS, SETUP_CHECKS
from overspill.machine import coherency, live
from overspill.machine.facts import Facts
from overspill.machine.live.deadline import Deadline
from overspill.machine.live.xids import Severity
from overspill.memory.probe import CudaProbe

_CHECKS = (*SETUP_CHECKS, *memory_mode.CHECKS, *HEALTH_CHECKS, *bus.CHECKS, *system.CHECKS)


def read_live(deadline: Deadline) -> Facts:
    probe = CudaProbe(deadline)  # CUDA starts in another process while the rest is read.
    facts = live.read_machine(deadline)
    probe.add_to(facts)
    return facts


def run_checks(facts: Facts) -> list[DoctorFinding]:
    """Return the findings, with the most severe first and the unknown last."""
    findings, order = [finding for check in _CHECKS for finding in check(facts)], get_args(Severity)
    return sorted(findings, key=lambda each: (order.index(each.severity), each.is_unknown))


def json_report(facts: Facts, findings: list[DoctorFinding]) -> dict[str, object]:
    gpus = [
        {
            "name": gpu.name,
            "uuid": gpu.uuid,
            "pci_address": gpu.address,
            "addressing_mode": gpu.addressing,
            "coherent": coherency.is_coherent(gpu, facts),
            "integrated": coherency.is_integrated(gpu) or (False if gpu.has_own_memory else None),
            "memory_bytes": gpu.memory_bytes,
            "mig_uuids": gpu.mig_uuids,
            "can_page": gpu.can_page,
        }
        for gpu in facts.gpus
    ]
    return {
        "gpus": gpus,
        "driver": facts.driver,
        "open_modules": facts.has_open_modules,
        "memory_mode": coherency.mode_in_force(facts).mode,
        "requested_memory_mode": coherency.requested_mode(facts).mode,
        "mem_total_bytes": facts.ram_bytes,
        "gpu_bytes_in_mem_total": coherency.gpu_bytes_in_ram(facts),
        "findings": [asdict(finding) for finding in findings],
    }
