"""What every `overspill run` must know of the machine. It takes no time to import, or to ask."""

import contextlib
import os
import re
from pathlib import Path

ROOT = Path("/")
VISIBLE, MODALITY = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_MODALITY"


def has_one_gpu_model(root: Path) -> bool:
    """It wakes no GPU."""
    models = set()
    with contextlib.suppress(OSError):
        for folder in (root / "proc/driver/nvidia/gpus").iterdir():
            models.add(_model_in(folder / "information"))
    return len(models) == 1


def is_container(root: Path) -> bool:
    marks = (root / ".dockerenv", root / "run/.containerenv")
    return any(map(Path.exists, marks)) or "NVIDIA_VISIBLE_DEVICES" in os.environ


def _model_in(information: Path) -> bytes | None:
    try:
        line = re.search(rb"(?m)^Model:.*", information.read_bytes())
    except OSError:
        return None
    return line[0] if line else None
