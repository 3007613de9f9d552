"""`overspill doctor`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from overspill._base.errors import ArgumentError
from overspill._base.sizes import counted, format_size
from overspill.cli.machine import From, Json, MoreFiles, saved_files, show
from overspill.cli.output import STANDARD_INPUT
from overspill.cli.paths import expanded
from overspill.cli.terminal import say, stream

if TYPE_CHECKING:
    from overspill.diagnostics.host.checks.finding import Finding
    from overspill.machine.facts import Facts, Gpu

_MARGIN = 13


def doctor(
    more: MoreFiles = None,
    sources: From = None,
    save: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write a bundle for --from, with no serial or host name."
        ),
    ] = None,
    as_json: Json = False,
    wait: Annotated[
        float,
        typer.Option(metavar="SECONDS", min=0, max=3600, help="How long to wait for the driver."),
    ] = 1.4,
) -> None:
    """Say how this machine's GPU memory is wired, and what is wrong. It changes nothing."""
    from overspill.diagnostics.host import saved
    from overspill.diagnostics.host.checks import judge

    files = saved_files(sources, more)
    facts = saved.read_saved(files) if files else _read_live(wait)
    findings = judge(facts)
    if save is not None:
        _save(facts, expanded(save), files)
    if as_json:
        stream(json.dumps(_as_object(facts, findings), indent=2) + "\n")
    else:
        _show_wiring(facts)
        _show_findings(findings)
    raise typer.Exit(any(finding.severity == "error" for finding in findings))


def _read_live(seconds: float) -> Facts:
    from overspill.machine import live
    from overspill.machine.live.deadline import Deadline
    from overspill.memory.probe import Probe

    deadline = Deadline(seconds)
    probe = Probe(deadline)
    facts = live.read_machine(deadline)
    probe.add_to(facts)
    return facts


def _save(facts: Facts, path: Path, inputs: list[Path]) -> None:
    from overspill.diagnostics.host import bundle

    try:
        if path.is_file() and path.stat().st_size and not bundle.is_bundle(path):
            raise ArgumentError(f"{path} exists, and is not a bundle. Give --save another name.")
        text = bundle.to_bundle(facts)
        sources = (STANDARD_INPUT if str(each) == "-" else each for each in inputs)
        if not (path.is_file() and any(map(path.samefile, sources))):
            path.write_text(text)
        elif path.read_bytes() != text.encode():
            raise ArgumentError(
                f"--from reads {path}, which would change. Give --save another name."
            )
    except OSError as error:
        raise ArgumentError(
            f"Cannot write the bundle to {path}: {error.strerror}. Name a file that you can write."
        ) from None
    say(f"overspill: saved {path}")


def _as_object(facts: Facts, findings: list[Finding]) -> dict[str, object]:
    from overspill.machine import wiring

    gpus = [
        {
            "name": gpu.name,
            "uuid": gpu.uuid,
            "pci_address": gpu.address,
            "addressing_mode": gpu.addressing,
            "coherent": wiring.is_coherent(gpu, facts),
            "integrated": wiring.is_integrated(gpu) or (False if gpu.has_own_memory else None),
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
        "memory_mode": wiring.mode_in_force(facts).mode,
        "requested_memory_mode": wiring.mode_asked_for(facts).mode,
        "mem_total_bytes": facts.ram_bytes,
        "gpu_bytes_in_mem_total": wiring.gpu_bytes_in_ram(facts),
        "findings": [dataclasses.asdict(finding) for finding in findings],
    }


def describe(gpu: Gpu) -> str:
    addressing = {"ats": "ATS", "hmm": "HMM"}.get(gpu.addressing or "", gpu.addressing or "unknown")
    size = format_size(gpu.memory_bytes) if gpu.memory_bytes else None
    parts = (gpu.name or "name unknown", gpu.address, size, f"addressing mode {addressing}")
    return ", ".join(filter(None, parts))


def _show_wiring(facts: Facts) -> None:
    from overspill.diagnostics.host.checks.memory_mode import NAMES
    from overspill.machine import wiring

    for gpu in facts.gpus:
        show(describe(gpu), "GPU" if gpu.index is None else f"GPU {gpu.index}", _MARGIN)
    if facts.driver:
        modules = {True: ", open modules", False: ", proprietary modules", None: ""}
        show(facts.driver + modules[facts.has_open_modules], "Driver", _MARGIN)
    if facts.kernel or facts.processor:
        show(" on ".join(filter(None, (facts.kernel, facts.processor))), "Linux", _MARGIN)
    asked, actual = wiring.mode_asked_for(facts), wiring.mode_in_force(facts)
    show(f"{NAMES[actual.mode]} ({actual.reason})", "Memory mode", _MARGIN)
    if actual.mode != "not_applicable":
        show(f"{NAMES[asked.mode]} ({asked.reason})", "Asked for", _MARGIN)
    if facts.ram_bytes:
        share = wiring.gpu_bytes_in_ram(facts)
        part = "an unknown part" if share is None else format_size(share) if share else "none"
        if share and wiring.some_nodes_are_missing(facts):
            part = f"at least {part}"
        show(f"{format_size(facts.ram_bytes)}, of which {part} is GPU memory", "MemTotal", _MARGIN)


def _show_findings(findings: list[Finding]) -> None:
    last = None
    for finding in findings:
        label = "unknown" if finding.is_unknown else finding.severity
        if label != last:
            show()
        last = label
        message = finding.message.replace(": unknown (", " (", finding.is_unknown)
        if finding.severity == "info":
            show(f"{message} {finding.remedy}", label, _MARGIN)
        else:
            show(message, label, _MARGIN)
            show(f"Remedy: {finding.remedy}", "", _MARGIN)
    errors, warnings = (sum(f.severity == kind for f in findings) for kind in ("error", "warning"))
    unknown = sum(finding.is_unknown for finding in findings)
    show()
    show(f"{counted(errors, 'error')}, {counted(warnings, 'warning')}, {unknown} unknown.")
