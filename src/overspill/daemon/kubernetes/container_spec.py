"""What a container is started with: variables and mounts, or the same as a CDI device."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from overspill._base import ram
from overspill.daemon.kubernetes import bundle
from overspill.daemon.kubernetes.files import publish
from overspill.daemon.kubernetes.records import Allocation
from overspill.daemon.kubernetes.units import DOMAIN, RESOURCE
from overspill.launcher import injection
from overspill.launcher.settings import POD_ROOT, PREFIX, ram_reserve
from overspill.machine.quick_facts import VISIBLE
from overspill.quota.tenancy import gpu_environment

AGENT, HEAT = "agent", "heat"
"""The sockets in an allocation's folder."""

_SETTINGS = "settings"  # native/interposer/state.c has its whole path
_SOCKETS = PurePosixPath("/opt/overspill/tenant")
_TOOLKIT_DEVICES = "NVIDIA_VISIBLE_DEVICES"
_TOOLKIT_KIND = "nvidia.com/gpu"
_CDI_VERSION = "0.5.0"


@dataclass(frozen=True, slots=True)
class Supply:
    variables: dict[str, str] = field(default_factory=dict)
    mounts: dict[str, str] = field(default_factory=dict)
    """From the path inside to that on the host. All are read-only."""
    cdi_devices: list[str] = field(default_factory=list)


def supply_for(allocation: Allocation, pool: int, kit_folder: Path, sockets: Path) -> Supply:
    """LD_PRELOAD would replace the image's own, and give way to the pod's. The file does not."""
    package = bundle.INSIDE / bundle.PACKAGE
    variables = gpu_environment(allocation.gpu, str(_SOCKETS / AGENT), pool, allocation.quota)
    del variables[VISIBLE]  # the runtime shows one GPU anyway, and vLLM takes this for a number
    variables |= injection.GROW_AS_NEEDED | {
        _TOOLKIT_DEVICES: allocation.gpu,
        POD_ROOT: "/",
        PREFIX + "LAUNCHER": str(_SOCKETS / HEAT),
        PREFIX + "MEMINFO": f"/{ram.MEMINFO}",
        PREFIX + "RAM_RESERVE": str(ram_reserve(ram.machine_total())),
        PREFIX + "PACK": "1",
        PREFIX + "PYTHONPATH": str(bundle.INSIDE),
        PREFIX + "PACKAGE": f"{package / '__init__.py'}\n{package}",
    }
    mounts = {
        str(bundle.INSIDE): str(kit_folder),
        str(_SOCKETS): str(sockets),
        f"/etc/{bundle.PRELOAD}": str(kit_folder / bundle.PRELOAD),
    }
    return Supply(variables, mounts)


def leave_settings(supply: Supply, sockets: Path) -> None:
    """For a process that has lost its environment."""
    ours = {name: value for name, value in supply.variables.items() if name != _TOOLKIT_DEVICES}
    publish(sockets / _SETTINGS, "".join(f"{name}={value}\0" for name, value in ours.items()))


class CdiSpecs:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder

    def wrap(self, allocation: Allocation, supply: Supply) -> Supply:
        """The GPU itself then comes from NVIDIA's spec, and its runtime must add no other."""
        name, variables = f"tenant-{allocation.id}", supply.variables | {_TOOLKIT_DEVICES: "void"}
        options = ["bind", "ro", "nosuid", "nodev"]
        edits = {
            "env": [f"{variable}={value}" for variable, value in variables.items()],
            "mounts": [
                {"containerPath": inside, "hostPath": on_host, "options": options}
                for inside, on_host in supply.mounts.items()
            ],
        }
        devices = [{"name": name, "containerEdits": edits}]
        spec = {"cdiVersion": _CDI_VERSION, "kind": RESOURCE, "devices": devices}
        publish(self._path(allocation), json.dumps(spec, indent=2) + "\n")
        return Supply(cdi_devices=[f"{_TOOLKIT_KIND}={allocation.gpu}", f"{RESOURCE}={name}"])

    def remove(self, allocation: Allocation) -> None:
        self._path(allocation).unlink(missing_ok=True)

    def _path(self, allocation: Allocation) -> Path:
        return self._folder / f"{DOMAIN}-{allocation.id}.json"
