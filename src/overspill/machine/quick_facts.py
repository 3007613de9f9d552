"""This module holds the few checks that every `overspill run` makes. It must stay quick to load."""

import os
import re
from pathlib import Path

from overspill._base.files import text_or_empty

ROOT = Path("/")
VISIBLE, MODALITY = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_MODALITY"
STATION_SERVICE = "mixed-coherency-gpu-select.service"
STATION_ENVIRONMENT = "etc/mixed-coherency-gpu-select/env"
_UNIT_FOLDERS = ("etc/systemd/system", "usr/lib/systemd/system", "lib/systemd/system")


def has_one_gpu_model(root: Path) -> bool:
    """Return whether all GPUs are of one model. Unlike NVML, this wakes no GPU."""
    texts = (text_or_empty(gpu / "information") for gpu in root.glob("proc/driver/nvidia/gpus/*"))
    return len({tuple(re.findall(r"(?m)^Model:.*", text)) for text in texts}) == 1


def is_container(root: Path) -> bool:
    marks = (root / ".dockerenv", root / "run/.containerenv")
    return any(map(Path.exists, marks)) or "NVIDIA_VISIBLE_DEVICES" in os.environ


def has_station_service(root: Path) -> bool:
    """Return whether a DGX Station's own service orders the GPUs at boot. Its order wins."""
    units = [root / folder / STATION_SERVICE for folder in _UNIT_FOLDERS]
    is_masked = os.path.realpath(units[0]) == os.devnull
    return not is_masked and any(map(os.path.exists, [*units, root / STATION_ENVIRONMENT]))
