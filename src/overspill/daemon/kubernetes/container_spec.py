"""This module says what a container starts with: variables and mounts, or a CDI device of them."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from overspill._base import ram
from overspill.daemon.kubernetes.api import v1beta1
from overspill.daemon.kubernetes.state_folder import (
    BUNDLE_MOUNT,
    PACKAGE,
    PRELOAD,
    ContainerAllocation,
    StateFolder,
    publish,
)
from overspill.daemon.kubernetes.units import DOMAIN, RESOURCE
from overspill.launcher import injection
from overspill.launcher.settings import POD_ROOT, PREFIX, ram_reserve
from overspill.machine.quick_facts import VISIBLE
from overspill.quota.tenancy import gpu_environment

AGENT_SOCKET, PLACEMENT_SOCKET = "agent", "heat"

_TENANT_MOUNT = PurePosixPath("/opt/overspill/tenant")
_TOOLKIT_DEVICES = "NVIDIA_VISIBLE_DEVICES"


def cdi_spec_path(folder: Path, allocation: ContainerAllocation) -> Path:
    return folder / f"{DOMAIN}-{allocation.id}.json"


def prepare_container(
    allocation: ContainerAllocation, pool: int, state: StateFolder, cdi: Path | None
) -> Any:
    """Write the files that a container needs, and return its `ContainerAllocateResponse`."""
    bundle, sockets = state.bundles / allocation.bundle, state.tenants / allocation.id
    variables = _variables(allocation, pool)
    # native/interposer/process.c reads this file in a process that has lost its environment.
    publish(sockets / "settings", "".join(f"{name}={value}\0" for name, value in variables.items()))
    mounts = {
        str(BUNDLE_MOUNT): str(bundle),
        str(_TENANT_MOUNT): str(sockets),
        # LD_PRELOAD would replace the image's own, and give way to the pod's. This file does not.
        f"/etc/{PRELOAD}": str(bundle / PRELOAD),
    }
    if cdi is None:
        return v1beta1.ContainerAllocateResponse(
            envs=variables | {_TOOLKIT_DEVICES: allocation.gpu},
            mounts=[
                v1beta1.Mount(container_path=inside, host_path=on_host, read_only=True)
                for inside, on_host in mounts.items()
            ],
        )
    # The GPU itself then comes from NVIDIA's CDI spec, and its runtime must add no other.
    variables[_TOOLKIT_DEVICES] = "void"
    name, options = f"tenant-{allocation.id}", ["bind", "ro", "nosuid", "nodev"]
    edits = {
        "env": [f"{variable}={value}" for variable, value in variables.items()],
        "mounts": [
            {"containerPath": inside, "hostPath": on_host, "options": options}
            for inside, on_host in mounts.items()
        ],
    }
    devices = [{"name": name, "containerEdits": edits}]
    spec = {"cdiVersion": "0.5.0", "kind": RESOURCE, "devices": devices}
    publish(cdi_spec_path(cdi, allocation), json.dumps(spec, indent=2) + "\n")
    names = (f"nvidia.com/gpu={allocation.gpu}", f"{RESOURCE}={name}")
    return v1beta1.ContainerAllocateResponse(cdi_devices=[v1beta1.CDIDevice(name=n) for n in names])


def _variables(allocation: ContainerAllocation, pool: int) -> dict[str, str]:
    package, agent = BUNDLE_MOUNT / PACKAGE, str(_TENANT_MOUNT / AGENT_SOCKET)
    variables = gpu_environment(allocation.gpu, agent, pool, allocation.quota)
    del variables[VISIBLE]  # The runtime shows one GPU anyway, and vLLM takes this for a number.
    return {
        **variables,
        **injection.GROW_AS_NEEDED,
        POD_ROOT: "/",
        PREFIX + "LAUNCHER": str(_TENANT_MOUNT / PLACEMENT_SOCKET),
        PREFIX + "MEMINFO": f"/{ram.MEMINFO}",
        PREFIX + "RAM_RESERVE": str(ram_reserve(ram.machine_total())),
        PREFIX + "PACK": "1",
        PREFIX + "PYTHONPATH": str(BUNDLE_MOUNT),
        PREFIX + "PACKAGE": f"{package / '__init__.py'}\n{package}",
    }
