"""The choice of GPUs that `run` and `offload` make by themselves."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from overspill.machine import quick_facts
from overspill.machine.quick_facts import MODALITY, ROOT, VISIBLE
from overspill.machine.selection import station

if TYPE_CHECKING:
    from overspill.machine.selection.choice import Choice


def default_choice(
    environment: Mapping[str, str], program: str, root: Path = ROOT
) -> Choice | None:
    """None unless the kinds are mixed and nobody else has chosen."""
    if VISIBLE in environment or MODALITY in environment or quick_facts.has_one_gpu_model(root):
        return None
    if station.has_station_service(root):
        return None
    from overspill.machine.selection.choice import choose_if_mixed  # a tenth of a launcher's start

    return choose_if_mixed(environment, program, root)
