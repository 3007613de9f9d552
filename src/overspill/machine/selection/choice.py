"""Which GPUs a process should see, and in what order."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from overspill._base.errors import UnsupportedError
from overspill.machine import live, wiring
from overspill.machine.facts import Facts, Gpu, release_of
from overspill.machine.live.deadline import Deadline
from overspill.machine.quick_facts import MODALITY, VISIBLE
from overspill.machine.selection.profiles import read_profiles

_PATIENCE = 10.0  # seconds: NVML is slow to start without the persistence daemon


@dataclass(frozen=True, slots=True)
class Choice:
    gpus: list[Gpu]
    prefers_ats: bool
    leaves_out_a_kind: bool
    notes: list[str]

    @property
    def uuids(self) -> list[str]:
        """A GPU in MIG mode is reached only through its instances."""
        return [uuid for gpu in self.gpus for uuid in gpu.mig_uuids or [gpu.uuid or ""]]

    @property
    def environment(self) -> dict[str, str]:
        modality = {MODALITY: "ATS" if self.prefers_ats else "NONATS"}
        return {VISIBLE: ",".join(self.uuids)} | (modality if self.leaves_out_a_kind else {})


def is_ats(gpu: Gpu, facts: Facts) -> bool:
    return gpu.addressing == "ats" or bool(wiring.is_coherent(gpu, facts))


def choose(facts: Facts, prefers_ats: bool = True, only: bool = False) -> Choice:
    """The preferred kind first, and each kind in the order of the bus, which reboots keep."""
    usable = [gpu for gpu in facts.gpus if gpu.uuid]
    if not usable:
        cause = facts.unread.get("gpus", "none is listed")
        raise UnsupportedError(
            f"No GPU's UUID is known: {cause}. Run this where nvidia-smi -L lists the GPUs, or "
            "give the output of nvidia-smi -q to --from."
        )
    usable.sort(key=lambda gpu: gpu.place)
    preferred = [gpu for gpu in usable if is_ats(gpu, facts) == prefers_ats]
    others = [gpu for gpu in usable if is_ats(gpu, facts) != prefers_ats]
    notes = [f"{gpu.label} is left out: its UUID is unknown." for gpu in facts.gpus if not gpu.uuid]
    if any(gpu.has_mig for gpu in usable):
        notes.append(
            "MIG is on. A process sees one instance before driver 570, and instances get new UUIDs "
            "when they are made again."
        )
    if any(gpu.has_mig and not gpu.mig_uuids for gpu in usable):
        notes.append(
            "No MIG instance is known, so the GPU's own UUID is listed, which CUDA may refuse. "
            "Create one, or add the output of nvidia-smi -L to --from."
        )
    if not (preferred and others):
        return Choice(preferred + others, prefers_ats, False, notes)
    release = release_of(facts.driver)
    cannot_mix = release is not None and release < wiring.FIRST_TO_MIX
    if cannot_mix and not only:
        notes.append(
            f"Only the preferred kind is listed: with driver {facts.driver}, a process must not "
            "see both ATS and non-ATS GPUs."
        )
    if cannot_mix or only:
        return Choice(preferred, prefers_ats, True, notes)
    notes.append(
        "One process will see both ATS and non-ATS GPUs. That needs driver 610, and libraries that "
        "expect it. --only leaves out the other kind."
    )
    return Choice(preferred + others, prefers_ats, False, notes)


def choose_if_mixed(environment: Mapping[str, str], program: str, root: Path) -> Choice | None:
    """Unless an application profile chooses for the program."""
    facts = live.read_gpus(Deadline(_PATIENCE))
    if not wiring.is_mixed(facts) or not all(gpu.uuid for gpu in facts.gpus):
        return None
    rules = read_profiles(root, home_in(environment, root), facts.driver).rules
    return None if any(rule.matches(program) for rule in rules) else choose(facts)


def home_in(environment: Mapping[str, str], root: Path) -> Path | None:
    """As the driver finds it: with HOME unset, there is none."""
    home = environment.get("HOME")
    return root / home.lstrip(os.sep) if home else None
