"""This module decides which GPUs a process should see, and in what order."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from overspill._base.errors import UnsupportedError
from overspill.machine import coherency, live
from overspill.machine.facts import Facts, GpuFacts
from overspill.machine.live.deadline import Deadline
from overspill.machine.quick_facts import MODALITY, VISIBLE
from overspill.machine.selection.profiles import read_profiles

_log = logging.getLogger(__name__)
_NVML_SECONDS = 10.0  # NVML is slow to start without the persistence daemon.


@dataclass(frozen=True, slots=True)
class GpuSelection:
    gpus: list[GpuFacts]
    prefers_ats: bool
    leaves_out_a_kind: bool
    notes: list[str]

    @property
    def uuids(self) -> list[str]:
        """Return the UUIDs in order. A GPU in MIG mode is reached only through its instances."""
        return [uuid for gpu in self.gpus for uuid in gpu.mig_uuids or [gpu.uuid or ""]]

    @property
    def environment(self) -> dict[str, str]:
        modality = {MODALITY: "ATS" if self.prefers_ats else "NONATS"}
        return {VISIBLE: ",".join(self.uuids)} | (modality if self.leaves_out_a_kind else {})


def is_ats(gpu: GpuFacts, facts: Facts) -> bool:
    return gpu.addressing == "ats" or bool(coherency.is_coherent(gpu, facts))


def choose(facts: Facts, prefers_ats: bool = True, only: bool = False) -> GpuSelection:
    """Put the preferred kind first, and each kind in PCI bus order, which survives a reboot."""
    usable = sorted((gpu for gpu in facts.gpus if gpu.uuid), key=lambda gpu: gpu.place)
    if not usable:
        raise UnsupportedError(
            f"No GPU's UUID is known: {facts.unread.get('gpus', 'none is listed')}. Run this where "
            "nvidia-smi -L lists the GPUs, or give the output of nvidia-smi -q to --from."
        )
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
    if preferred and others:
        if only:
            return GpuSelection(preferred, prefers_ats, True, notes)
        if facts.driver_predates(coherency.FIRST_TO_MIX):
            notes.append(
                f"Only the preferred kind is listed: with driver {facts.driver}, a process must "
                "not see both ATS and non-ATS GPUs."
            )
            return GpuSelection(preferred, prefers_ats, True, notes)
        notes.append(
            "One process will see both ATS and non-ATS GPUs. That needs driver 610, and libraries "
            "that expect it. --only leaves out the other kind."
        )
    return GpuSelection(preferred + others, prefers_ats, False, notes)


def choose_if_mixed(
    environment: Mapping[str, str], program: str, root: Path
) -> GpuSelection | None:
    """Return a selection if the kinds are mixed, unless an application profile chooses."""
    facts = live.read_gpus(Deadline(_NVML_SECONDS))
    if not coherency.is_mixed(facts) or not all(gpu.uuid for gpu in facts.gpus):
        return None
    rules, _ = read_profiles(root, environment, facts.driver)
    if rule := next((rule for rule in rules if rule.matches(program)), None):
        _log.info("The GPUs are of mixed kinds, but %s chooses for %s.", rule.file, program)
        return None
    selection = choose(facts)
    _log.info("The GPUs are of mixed kinds, so the coherent ones go first: %s.", selection.uuids)
    return selection
