"""A DGX Station's own service, which orders its GPUs at boot. Where it is, it decides."""

import os
import re
from pathlib import Path

SERVICE = "mixed-coherency-gpu-select.service"
ENVIRONMENT = "etc/mixed-coherency-gpu-select/env"
_UNIT_FOLDERS = ("etc/systemd/system", "usr/lib/systemd/system", "lib/systemd/system")


def has_station_service(root: Path) -> bool:
    units = [root / folder / SERVICE for folder in _UNIT_FOLDERS]
    if os.path.realpath(units[0]) == os.devnull:  # it is masked
        return False
    return any(map(os.path.exists, [*units, root / ENVIRONMENT]))


def station_environment(root: Path) -> dict[str, str]:
    """What the service gives to logins."""
    try:
        text = (root / ENVIRONMENT).read_text(errors="replace")
    except OSError:
        return {}
    return dict(re.findall(r"""(?m)^\s*(?:export\s+)?(CUDA_\w+)=["']?([^\s"';]*)""", text))
