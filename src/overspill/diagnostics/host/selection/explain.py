"""Which GPU is cuda:0, and why."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from overspill.machine import wiring
from overspill.machine.facts import Facts, Gpu, release_of
from overspill.machine.quick_facts import MODALITY, VISIBLE
from overspill.machine.selection import station
from overspill.machine.selection.choice import Choice, home_in, is_ats
from overspill.machine.selection.profiles import Rule, read_profiles

_ORDER, _CONTAINER = "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES"


@dataclass(frozen=True, slots=True)
class Device:
    gpu: Gpu
    uuid: str | None
    """The GPU's, or a MIG instance's."""


@dataclass(slots=True)
class Explanation:
    devices: list[Device] = field(default_factory=list)
    """By CUDA ordinal."""
    is_certain: bool = True
    is_from_the_driver: bool = False
    reasons: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def explain(
    facts: Facts,
    environment: Mapping[str, str],
    root: Path,
    program: str,
    seen_by_cuda: Sequence[str] | None = None,
) -> Explanation:
    """`seen_by_cuda` is the driver's own answer, in UUIDs. It overrules what the rules suggest."""
    result = Explanation()
    _container(environment.get(_CONTAINER), result)
    is_ordered = _order(facts, environment.get(_ORDER), result)
    _visible(facts, environment.get(VISIBLE), is_ordered, result)
    _kind(facts, environment, root, program, result)
    _station(root, environment, result)
    if seen_by_cuda is not None:
        result.devices = [_device_with(uuid, facts) for uuid in seen_by_cuda]
        result.is_certain = result.is_from_the_driver = True
    if len({is_ats(device.gpu, facts) for device in result.devices if device.gpu.uuid}) > 1:
        result.warnings.append(
            "One process sees both ATS and non-ATS GPUs. Before driver 610 CUDA fails on that, and "
            "libraries may still. overspill select --only shows it one kind."
        )
    return result


def stations_choice(facts: Facts, root: Path) -> Choice | None:
    """What a DGX Station's service chose, by UUID, if that can be told for sure."""
    given = station.station_environment(root)
    result = explain(facts, given, root, "")
    if not (VISIBLE in given and result.is_certain and result.devices):
        return None
    gpus = [replace(device.gpu, uuid=device.uuid, mig_uuids=[]) for device in result.devices]
    prefers_ats = is_ats(gpus[0], facts)
    is_one_kind = wiring.is_mixed(facts) and not result.warnings
    notes = [f"This is the order that {station.SERVICE} chose.", *result.warnings]
    return Choice(gpus, prefers_ats, is_one_kind, notes) if all(g.uuid for g in gpus) else None


def _device_with(uuid: str, facts: Facts) -> Device:
    gpu = facts.gpu_with(uuid) or Gpu()
    return Device(gpu, gpu.own_uuid(uuid) or uuid)


def _container(value: str | None, result: Explanation) -> None:
    meaning = "not set"
    if value is not None:
        meaning = f"{value!r}: a container runtime reads it, to pass GPUs in. CUDA never does"
    result.reasons.append((_CONTAINER, meaning))


def _order(facts: Facts, value: str | None, result: Explanation) -> bool:
    """Number the GPUs as CUDA does, and return whether that is sure."""
    gpus = sorted(facts.gpus, key=lambda gpu: gpu.place)
    is_sure = value == "PCI_BUS_ID" or len({gpu.name or id(gpu) for gpu in gpus}) < 2
    if value == "PCI_BUS_ID":
        meaning = "PCI_BUS_ID: indices follow the bus, as nvidia-smi's do"
    else:
        meaning = f"{'not set' if value is None else repr(value)}: CUDA puts the fastest first"
        if not is_sure:
            meaning += ", by its own guess, so an index need not be nvidia-smi's"
            gpus.sort(key=lambda gpu: (not is_ats(gpu, facts), -(gpu.memory_bytes or 0)))
    result.reasons.append((_ORDER, meaning))
    result.devices = [Device(gpu, next(iter(gpu.mig_uuids), gpu.uuid)) for gpu in gpus]
    return is_sure


def _visible(facts: Facts, value: str | None, is_ordered: bool, result: Explanation) -> None:
    if value is None:
        result.is_certain = is_ordered
        result.reasons.append((VISIBLE, "not set: every GPU is visible"))
        return
    numbered, result.devices = result.devices, []
    meaning = f"{value!r} lists them in order" if value else "empty: no GPU is visible"
    for entry in value.split(",") if value else ():
        entry = entry.strip()
        if re.fullmatch("[0-9]{1,9}", entry):
            found = numbered[int(entry) :][:1]
            result.is_certain &= is_ordered or not found
        else:
            found = [
                Device(gpu, uuid)
                for gpu in facts.gpus
                for uuid in gpu.all_uuids
                if len(entry) > 4
                and uuid[:4] == entry[:4]
                and uuid.lower().startswith(entry.lower())
            ]
        if len(found) != 1:
            meaning += f", but {entry!r} names no one GPU, which drops it and all after it"
            break
        if found[0] in result.devices:
            meaning += f", but {entry!r} comes twice, and then CUDA does not start"
            result.devices = []
            break
        result.devices += found
    result.reasons.append((VISIBLE, meaning))


def _kind(
    facts: Facts, environment: Mapping[str, str], root: Path, program: str, result: Explanation
) -> None:
    value, is_mixed = environment.get(MODALITY), wiring.is_mixed(facts)
    wants_ats = {"ATS": True, "NONATS": False}.get(value or "")
    if value is None:
        meaning = "not set"
    elif wants_ats is None:
        meaning = f"{value!r} is neither ATS nor NONATS"
    else:
        meaning = (
            f"{value}: only that kind" if is_mixed else f"{value}, but the kinds are not mixed"
        )
    result.reasons.append((MODALITY, meaning))
    winner = _profiles(facts, environment, root, program, wants_ats is not None, result)
    if wants_ats is None and winner:
        wants_ats = winner.prefers_ats
    if not is_mixed:
        return
    release = release_of(facts.driver)
    if (
        wants_ats is None
        and VISIBLE not in environment
        and release
        and release < wiring.FIRST_TO_MIX
    ):
        wants_ats = True
        result.reasons.append(("Driver", f"{facts.driver} shows a process the ATS kind by default"))
    if wants_ats is not None:
        result.devices = [d for d in result.devices if is_ats(d.gpu, facts) == wants_ats]
        if VISIBLE not in environment and len({d.gpu.name for d in result.devices}) == 1:
            result.is_certain = True


def _profiles(
    facts: Facts,
    environment: Mapping[str, str],
    root: Path,
    program: str,
    is_overruled: bool,
    result: Explanation,
) -> Rule | None:
    profiles = read_profiles(root, home_in(environment, root), facts.driver)
    winner = None
    for rule in profiles.rules:
        matches = rule.matches(program)
        if matches is False:
            fate = f"not {program}"
        elif is_overruled or winner:
            fate = f"loses to {MODALITY if is_overruled else 'an earlier rule'}"
        elif matches:
            winner, fate = rule, f"wins for {program}"
        else:
            fate = "only the running program can tell"
        kind = "ATS" if rule.prefers_ats else "non-ATS"
        result.reasons.append(("Profile", f"{rule.file}: {kind} if {rule.condition} ({fate})"))
    result.reasons += (("Profile", problem) for problem in profiles.problems)
    if not (profiles.rules or profiles.problems):
        result.reasons.append(("Profile", "no rule selects a GPU"))
    return winner


def _station(root: Path, environment: Mapping[str, str], result: Explanation) -> None:
    if not station.has_station_service(root):
        return
    given = station.station_environment(root)
    settings = " ".join(f"{name}={value}" for name, value in given.items()) or "nothing yet"
    is_followed = all(environment.get(name) == value for name, value in given.items())
    here = "This environment " + ("has that" if is_followed else "differs") if given else ""
    meaning = f"{station.SERVICE} gives logins {settings}, in /{station.ENVIRONMENT}. {here}"
    result.reasons.append(("DGX Station", meaning.strip(". ")))
