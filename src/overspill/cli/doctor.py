"""This module parses and prints `overspill doctor`."""

import itertools
import json
from pathlib import Path
from typing import Annotated

import typer

from overspill._base.sizes import counted, format_size
from overspill.cli.common import From, Json, MoreFiles, saved_files, show
from overspill.cli.paths import expanded
from overspill.cli.terminal import say, stream
from overspill.diagnostics.host.checks import DoctorFinding
from overspill.diagnostics.host.checks.memory_mode import NAMES
from overspill.diagnostics.host.doctor import json_report, read_live, run_checks
from overspill.diagnostics.host.saved import bundle, read_saved
from overspill.machine import coherency
from overspill.machine.facts import Facts, GpuFacts
from overspill.machine.live.deadline import Deadline

_MARGIN = 13
_SAVE = typer.Option(metavar="FILE", help="Write a bundle for --from, with no serial or host name.")
_WAIT = typer.Option(metavar="SECONDS", min=0, max=3600, help="How long to wait for the driver.")


def doctor(
    more: MoreFiles = None,
    sources: From = None,
    save: Annotated[Path | None, _SAVE] = None,
    as_json: Json = False,
    wait: Annotated[float, _WAIT] = 1.4,
) -> None:
    """Say how this machine's GPU memory is wired, and what is wrong. It changes nothing."""
    files = saved_files(sources, more)
    facts = read_saved(files) if files else read_live(Deadline(wait))
    findings = run_checks(facts)
    if save is not None:
        bundle.save_bundle(facts, expanded(save), files)
        say(f"overspill: saved {expanded(save)}")
    if as_json:
        stream(json.dumps(json_report(facts, findings), indent=2) + "\n")
    else:
        _show_machine(facts)
        _show_findings(findings)
    raise typer.Exit(any(finding.severity == "error" for finding in findings))


def describe(gpu: GpuFacts) -> str:
    addressing = {"ats": "ATS", "hmm": "HMM"}.get(gpu.addressing or "", gpu.addressing or "unknown")
    size = format_size(gpu.memory_bytes) if gpu.memory_bytes else None
    parts = (gpu.name or "name unknown", gpu.address, size, f"addressing mode {addressing}")
    return ", ".join(filter(None, parts))


def _show_machine(facts: Facts) -> None:
    for gpu in facts.gpus:
        show(describe(gpu), "GPU" if gpu.index is None else f"GPU {gpu.index}", _MARGIN)
    if facts.driver:
        modules = {True: ", open modules", False: ", proprietary modules", None: ""}
        show(facts.driver + modules[facts.has_open_modules], "Driver", _MARGIN)
    if facts.kernel or facts.processor:
        show(" on ".join(filter(None, (facts.kernel, facts.processor))), "Linux", _MARGIN)
    requested, active = coherency.requested_mode(facts), coherency.mode_in_force(facts)
    show(f"{NAMES[active.mode]} ({active.reason})", "Memory mode", _MARGIN)
    if active.mode != "not_applicable":
        show(f"{NAMES[requested.mode]} ({requested.reason})", "Asked for", _MARGIN)
    if facts.ram_bytes:
        share = coherency.gpu_bytes_in_ram(facts)
        part = "an unknown part" if share is None else format_size(share) if share else "none"
        if share and coherency.some_nodes_are_missing(facts):
            part = f"at least {part}"
        show(f"{format_size(facts.ram_bytes)}, of which {part} is GPU memory", "MemTotal", _MARGIN)


def _show_findings(findings: list[DoctorFinding]) -> None:
    labels = ["unknown" if finding.is_unknown else finding.severity for finding in findings]
    for finding, (previous, label) in zip(findings, itertools.pairwise(["", *labels]), strict=True):
        if label != previous:
            show()
        message = finding.message.replace(": unknown (", " (", finding.is_unknown)
        if finding.severity == "info":
            show(f"{message} {finding.remedy}", label, _MARGIN)
        else:
            show(message, label, _MARGIN)
            show(f"Remedy: {finding.remedy}", "", _MARGIN)
    errors, warnings = (counted(labels.count(label), label) for label in ("error", "warning"))
    show()
    show(f"{errors}, {warnings}, {labels.count('unknown')} unknown.")
