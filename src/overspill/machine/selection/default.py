"""This module makes the selection of GPUs that `run` and `offload` apply by themselves."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from overspill.machine import quick_facts
from overspill.machine.quick_facts import MODALITY, ROOT, VISIBLE

if TYPE_CHECKING:
    from overspill.machine.selection.choice import GpuSelection


def default_gpu_selection(
    environment: Mapping[str, str], program: str, root: Path = ROOT
) -> "GpuSelection | None":
    """Return a selection if coherent and PCIe GPUs are mixed, and nothing else has chosen."""
    if VISIBLE in environment or MODALITY in environment or quick_facts.has_one_gpu_model(root):
        return None
    if quick_facts.has_station_service(root):
        return None
    from overspill.machine.selection import choice  # It adds a tenth to the launcher's start.

    return choice.choose_if_mixed(environment, program, root)
