"""This module works out which GPU is cuda:0, and why, for `overspill select --explain`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from overspill.machine import coherency, quick_facts
from overspill.machine.facts import Facts, GpuFacts
from overspill.machine.quick_facts import MODALITY, STATION_ENVIRONMENT, STATION_SERVICE, VISIBLE
from overspill.machine.selection.choice import is_ats
from overspill.machine.selection.profiles import read_profiles

_ORDER, _CONTAINER = "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES"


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

    def overrule(self, uuids: list[str]) -> None:
        """Replace the result with CUDA's own answer."""
        gpus = [(self._facts.gpu_with(uuid) or GpuFacts(), uuid) for uuid in uuids]
        self.devices = [VisibleDevice(gpu, gpu.matching_uuid(uuid) or uuid) for gpu, uuid in gpus]
        self.is_certain = True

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
        meaning = (
            f"{value}: only that kind" if is_mixed else f"{value}, but the kinds are not mixed"
        )
        if wants_ats is None:
            meaning = "not set" if value is None else f"{value!r} is neither ATS nor NONATS"
        self.reasons.append((MODALITY, meaning))
        wants_ats = self._apply_profiles(program, wants_ats)
        lists_all = VISIBLE not in self._environment
        if (
            is_mixed
            and wants_ats is None
            and lists_all
            and facts.driver_predates(coherency.FIRST_TO_MIX)
        ):
            wants_ats = True
            self.reasons.append(("Driver", f"{facts.driver} shows only the ATS kind by default"))
        if is_mixed and wants_ats is not None:
            self.devices = [each for each in self.devices if is_ats(each.gpu, facts) == wants_ats]
            self.is_certain |= lists_all and len({gpu.name for gpu, _ in self.devices}) == 1

    def _apply_profiles(self, program: str, wants_ats: bool | None) -> bool | None:
        """Return whether the ATS kind is wanted. A profile decides only if the variable has not."""
        rules, problems = read_profiles(self._root, self._environment, self._facts.driver)
        winner = None if wants_ats is None else MODALITY
        for rule in rules:
            if (matches := rule.matches(program)) is False:
                outcome = f"not {program}"
            elif winner:
                outcome = f"loses to {winner}"
            elif matches:
                wants_ats, winner, outcome = (
                    rule.prefers_ats,
                    "an earlier rule",
                    f"wins for {program}",
                )
            else:
                outcome = "only the running program can tell"
            kind = "ATS" if rule.prefers_ats else "non-ATS"
            self.reasons.append(("Profile", f"{rule.file}: {kind} if {rule.condition} ({outcome})"))
        self.reasons += (("Profile", problem) for problem in problems)
        if not (rules or problems):
            self.reasons.append(("Profile", "no rule selects a GPU"))
        return wants_ats

    def _note_station(self) -> None:
        given = station_environment(self._root)
        settings = " ".join(f"{name}={value}" for name, value in given.items()) or "nothing yet"
        meaning = f"{STATION_SERVICE} gives logins {settings}, in /{STATION_ENVIRONMENT}"
        if given:
            is_followed = given.items() <= self._environment.items()
            meaning += f". This environment {'has that' if is_followed else 'differs'}"
        self.reasons.append(("DGX Station", meaning))


def station_environment(root: Path) -> dict[str, str]:
    """Return the variables that a DGX Station's service sets for logins."""
    text = quick_facts.text_or_empty(root / STATION_ENVIRONMENT)
    return dict(re.findall(r"""(?m)^\s*(?:export\s+)?(CUDA_\w+)=["']?([^\s"';]*)""", text))


def _is_prefix(entry: str, uuid: str) -> bool:
    return len(entry) > 4 and uuid[:4] == entry[:4] and uuid.lower().startswith(entry.lower())
