"""This module implements `overspill select`: it sets the order of the GPUs, or explains it."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from overspill._base.errors import UnsupportedError
from overspill._base.files import text_or_empty
from overspill.diagnostics.host import SelectFormat
from overspill.machine import coherency, quick_facts
from overspill.machine.facts import Facts, GpuFacts
from overspill.machine.quick_facts import MODALITY, STATION_ENVIRONMENT, STATION_SERVICE, VISIBLE
from overspill.machine.selection import profiles
from overspill.machine.selection.choice import GpuSelection, choose, is_ats

_CONTAINER_NOTE = (
    "A container inherits none of this machine's choice: neither variables nor profiles. Pass it "
    "UUIDs, with --format docker, podman or compose."
)
_ORDER, _CONTAINER = "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES"
_COMPOSE = """\
services:
  app:
    environment:
{variables}    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: {uuids}
              capabilities: [gpu]
"""
_SYSTEMD = """\
# Save as /etc/systemd/system/overspill-select.service, then: systemctl enable overspill-select
[Unit]
Description=Order the GPUs for every service that starts later
DefaultDependencies=no
After=sysinit.target
Before=basic.target
ConditionPathExists=!/{station}

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=systemctl set-environment {settings}
ExecStop=systemctl unset-environment {names}

[Install]
WantedBy=basic.target
"""


def select_gpus(
    facts: Facts, root: Path, form: SelectFormat, prefers_ats: bool | None, only: bool
) -> GpuSelection:
    """Return the selection. Unless the user states a wish, a DGX Station's own order stands."""
    selection = choose(facts, prefers_ats is not False, only)
    if prefers_ats is not None and is_ats(selection.gpus[0], facts) != prefers_ats:
        lack = f"There is no {'ATS' if prefers_ats else 'non-ATS'} GPU here."
        if only:
            raise UnsupportedError(f"{lack} Leave out --only, or prefer the other kind.")
        selection.notes.append(lack)
    if quick_facts.has_station_service(root):
        if form is SelectFormat.SYSTEMD:
            raise UnsupportedError(
                f"{STATION_SERVICE} already orders this DGX Station's GPUs at boot, and a second "
                "unit would compete with it. Use --format shell, or a container's, for one job."
            )
        selection.notes.append(f"{STATION_SERVICE} still orders the GPUs for logins.")
        if prefers_ats is None and not only:
            selection = _station_selection(facts, root) or selection
    if form in (SelectFormat.SHELL, SelectFormat.SYSTEMD) and len(facts.gpus) > 1:
        selection.notes.append(_CONTAINER_NOTE)
    return selection


def _station_selection(facts: Facts, root: Path) -> GpuSelection | None:
    """Return what a DGX Station's service chose, if its UUIDs can be told for certain."""
    given = _station_environment(root)
    order = DeviceOrder(facts, given, root, "")
    gpus = [replace(gpu, uuid=uuid, mig_uuids=[]) for gpu, uuid in order.devices]
    if not (VISIBLE in given and order.is_certain and gpus and all(gpu.uuid for gpu in gpus)):
        return None
    is_one_kind = coherency.is_mixed(facts) and not order.warnings
    notes = [f"This is the order that {STATION_SERVICE} chose.", *order.warnings]
    return GpuSelection(gpus, is_ats(gpus[0], facts), is_one_kind, notes)


def render(selection: GpuSelection, form: SelectFormat) -> str:
    """Return the text for a shell, a container or systemd. UUIDs need no quoting."""
    uuids, environment = selection.uuids, selection.environment
    settings = [f"{name}={value}" for name, value in environment.items()]
    # A container runtime passes devices in but loses their order, so the variables go in too.
    options = " ".join(f"-e {setting}" for setting in settings)
    match form:
        case SelectFormat.DOCKER:  # Docker reads the value as CSV, so it needs inner quotes.
            return f"""--gpus '"device={",".join(uuids)}"' {options}\n"""
        case SelectFormat.PODMAN:
            return "".join(f"--device nvidia.com/gpu={uuid} " for uuid in uuids) + f"{options}\n"
        case SelectFormat.COMPOSE:
            variables = "".join(f'      {name}: "{value}"\n' for name, value in environment.items())
            return _COMPOSE.format(variables=variables, uuids=json.dumps(uuids))
        case SelectFormat.SYSTEMD:
            names, joined = " ".join(environment), " ".join(settings)
            return _SYSTEMD.format(station=STATION_ENVIRONMENT, settings=joined, names=names)
    return "".join(f"export {setting}\n" for setting in settings)


def render_profile(prefers_ats: bool, program: str | None) -> str:
    """Return an application profile. It names a kind of GPU, and no UUID."""
    name = "OverspillPrefersATS" if prefers_ats else "OverspillPrefersNonATS"
    setting = {"key": profiles.SETTING, "value": profiles.ATS if prefers_ats else profiles.NON_ATS}
    pattern = {"feature": "procname" if program else "true", "matches": program or ""}
    rule, profile = {"pattern": pattern, "profile": name}, {"name": name, "settings": [setting]}
    return json.dumps({"rules": [rule], "profiles": [profile]}, indent=4) + "\n"


class VisibleDevice(NamedTuple):
    gpu: GpuFacts
    uuid: str | None  # This is the GPU's UUID, or a MIG instance's.


class DeviceOrder:
    """A DeviceOrder applies CUDA's rules in turn, and records what each one did in `reasons`."""

    def __init__(self, facts: Facts, environment: Mapping[str, str], root: Path, program: str):
        self._facts, self._environment, self._root = facts, environment, root
        self.reasons: list[tuple[str, str]] = []
        meaning = "not set"
        if (value := environment.get(_CONTAINER)) is not None:
            meaning = f"{value!r}: a container runtime reads it, to pass GPUs in. CUDA never does"
        self.reasons.append((_CONTAINER, meaning))
        self.devices, self.is_certain = self._enumerate(environment.get(_ORDER))
        self._keep_visible(environment.get(VISIBLE))
        self._keep_kind(environment.get(MODALITY), program)
        if quick_facts.has_station_service(root):
            self._note_station()

    @property
    def warnings(self) -> list[str]:
        if len({is_ats(gpu, self._facts) for gpu, _ in self.devices if gpu.uuid}) < 2:
            return []
        return [
            "One process sees both ATS and non-ATS GPUs. Before driver 610 CUDA fails on that, and "
            "libraries may still. overspill select --only shows it one kind."
        ]

    def _enumerate(self, value: str | None) -> tuple[list[VisibleDevice], bool]:
        """Return the GPUs as CUDA numbers them, and whether that order is certain."""
        gpus = sorted(self._facts.gpus, key=lambda gpu: gpu.place)
        is_certain = value == "PCI_BUS_ID" or len({gpu.name or id(gpu) for gpu in gpus}) < 2
        meaning = f"{'not set' if value is None else repr(value)}: CUDA puts the fastest first"
        if value == "PCI_BUS_ID":
            meaning = "PCI_BUS_ID: indices follow the bus, as nvidia-smi's do"
        elif not is_certain:
            meaning += ", by its own guess, so an index need not be nvidia-smi's"
            gpus.sort(key=lambda gpu: (not is_ats(gpu, self._facts), -(gpu.memory_bytes or 0)))
        self.reasons.append((_ORDER, meaning))
        return [VisibleDevice(gpu, next(iter(gpu.mig_uuids), gpu.uuid)) for gpu in gpus], is_certain

    def _keep_visible(self, value: str | None) -> None:
        if value is None:
            self.reasons.append((VISIBLE, "not set: every GPU is visible"))
            return
        numbered, self.devices, uses_index = self.devices, [], False
        named = [VisibleDevice(gpu, uuid) for gpu in self._facts.gpus for uuid in gpu.all_uuids]
        meaning = f"{value!r} lists them in order" if value else "empty: no GPU is visible"
        for entry in map(str.strip, value.split(",") if value else ()):
            if re.fullmatch("[0-9]{1,9}", entry):
                found = numbered[int(entry) :][:1]
                uses_index |= bool(found)
            else:
                found = [device for device in named if _is_prefix(entry, device.uuid or "")]
            if len(found) != 1:
                meaning += f", but {entry!r} names no one GPU, which drops it and all after it"
                break
            if found[0] in self.devices:
                meaning += f", but {entry!r} comes twice, and then CUDA does not start"
                self.devices = []
                break
            self.devices += found
        self.is_certain |= not uses_index
        self.reasons.append((VISIBLE, meaning))

    def _keep_kind(self, value: str | None, program: str) -> None:
        facts, is_mixed = self._facts, coherency.is_mixed(self._facts)
        wants_ats = {"ATS": True, "NONATS": False}.get(value or "")
        meaning = f"{value}{': only that kind' if is_mixed else ', but the kinds are not mixed'}"
        if wants_ats is None:
            meaning = "not set" if value is None else f"{value!r} is neither ATS nor NONATS"
        self.reasons.append((MODALITY, meaning))
        wants_ats = self._apply_profiles(program, wants_ats)
        lists_all = VISIBLE not in self._environment
        cannot_mix = is_mixed and facts.driver_predates(coherency.FIRST_TO_MIX)
        if cannot_mix and wants_ats is None and lists_all:
            wants_ats = True
            self.reasons.append(("Driver", f"{facts.driver} shows only the ATS kind by default"))
        if is_mixed and wants_ats is not None:
            self.devices = [each for each in self.devices if is_ats(each.gpu, facts) == wants_ats]
            self.is_certain |= lists_all and len({gpu.name for gpu, _ in self.devices}) == 1

    def _apply_profiles(self, program: str, wants_ats: bool | None) -> bool | None:
        """Return whether the ATS kind is wanted. A profile decides only if the variable has not."""
        rules, problems = profiles.read_profiles(self._root, self._environment, self._facts.driver)
        winner = None if wants_ats is None else MODALITY
        for rule in rules:
            if (matches := rule.matches(program)) is False:
                outcome = f"not {program}"
            elif winner:
                outcome = f"loses to {winner}"
            elif matches:
                wants_ats, winner = rule.prefers_ats, "an earlier rule"
                outcome = f"wins for {program}"
            else:
                outcome = "only the running program can tell"
            kind = "ATS" if rule.prefers_ats else "non-ATS"
            self.reasons.append(("Profile", f"{rule.file}: {kind} if {rule.condition} ({outcome})"))
        self.reasons += (("Profile", problem) for problem in problems)
        if not (rules or problems):
            self.reasons.append(("Profile", "no rule selects a GPU"))
        return wants_ats

    def _note_station(self) -> None:
        given = _station_environment(self._root)
        settings = " ".join(f"{name}={value}" for name, value in given.items()) or "nothing yet"
        meaning = f"{STATION_SERVICE} gives logins {settings}, in /{STATION_ENVIRONMENT}"
        if given:
            is_followed = given.items() <= self._environment.items()
            meaning += f". This environment {'has that' if is_followed else 'differs'}"
        self.reasons.append(("DGX Station", meaning))


def explain_order(
    facts: Facts, root: Path, program: str, cuda_uuids: list[str] | None
) -> Iterator[tuple[str, str]]:
    """Yield each paragraph's label and text. CUDA's own answer, if any, overrules the rules."""
    order = DeviceOrder(facts, os.environ, root, program)
    if cuda_uuids is not None:
        gpus = [(facts.gpu_with(uuid) or GpuFacts(), uuid) for uuid in cuda_uuids]
        order.devices = [VisibleDevice(gpu, gpu.matching_uuid(uuid) or uuid) for gpu, uuid in gpus]
    if not order.devices:
        yield "cuda:0", "no GPU: CUDA sees none"
    doubt = "" if order.is_certain or cuda_uuids is not None else "probably "
    for ordinal, (gpu, uuid) in enumerate(order.devices):
        yield f"cuda:{ordinal}", f"{doubt}{gpu.description}, {uuid or 'UUID unknown'}"
    yield "Source", "worked out from the rules below" if cuda_uuids is None else "CUDA's own answer"
    yield from (("", ""), *order.reasons, ("", ""))
    failure = [f"CUDA does not start: {facts.cuda_failure}."] if facts.cuda_failure else []
    yield from (("warning", warning) for warning in (*order.warnings, *failure, _CONTAINER_NOTE))


def _station_environment(root: Path) -> dict[str, str]:
    """Return the variables that a DGX Station's service sets for logins."""
    text = text_or_empty(root / STATION_ENVIRONMENT)
    return dict(re.findall(r"""(?m)^\s*(?:export\s+)?(CUDA_\w+)=["']?([^\s"';]*)""", text))


def _is_prefix(entry: str, uuid: str) -> bool:
    return len(entry) > 4 and uuid[:4] == entry[:4] and uuid.lower().startswith(entry.lower())
