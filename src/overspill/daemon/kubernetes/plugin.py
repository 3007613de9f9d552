"""Setting the device plugin up, and running its parts."""

from __future__ import annotations

import asyncio
import fcntl
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from overspill._base.errors import ArgumentError, OverspillError, UnsupportedError
from overspill.daemon.devices import Device
from overspill.daemon.kubernetes import kubelet, labels, units
from overspill.daemon.kubernetes.bundle import Kits
from overspill.daemon.kubernetes.container_spec import AGENT, CdiSpecs
from overspill.daemon.kubernetes.files import publish
from overspill.daemon.kubernetes.node import ID_DIGITS, Node
from overspill.daemon.kubernetes.records import Records
from overspill.daemon.requests import REJOINING_SECONDS
from overspill.daemon.service import Service
from overspill.launcher import injection
from overspill.machine import live
from overspill.machine.live import xids
from overspill.machine.live.deadline import Deadline
from overspill.quota.client import LONGEST_PATH
from overspill.quota.protocol import CPU

_TICK = 0.1
_NVML_PATIENCE = 20.0
_TENANTS = "tenants"


@dataclass(frozen=True, slots=True)
class Folders:
    kubelet: Path
    state: Path
    """Containers mount parts of it, so its path must be the host's."""
    cdi: Path | None
    features: Path | None


class Plugin:
    def __init__(
        self, devices: Sequence[Device], folders: Folders, note: Callable[[str], None]
    ) -> None:
        """All that is slow happens here, before an earlier daemon's tenants are waited for."""
        self._folders, self._note = folders, note
        counts = {
            device.hardware.id: len(units.units_of(device.hardware.id, device.pool))
            for device in devices
            if device.hardware.id != CPU
        }
        _check_paths(folders)
        driver = injection.find_driver(os.environ) if counts else None
        if driver is None:
            raise UnsupportedError(
                "--kubernetes needs a GPU to serve, and its driver's libcuda.so.1. Keep the daemon "
                "to nodes that have one, and start its container with NVIDIA's runtime."
            )
        if not any(counts.values()):
            raise ArgumentError("No GPU's pool holds 1 GiB, the least that a pod asks. Raise it.")
        facts = live.read_machine(Deadline(_NVML_PATIENCE))
        self._troubles = {gpu: xids.trouble_of(facts.gpu_with(gpu)) for gpu in counts}
        try:
            _lock(folders.state)
            self._records = Records(folders.state / _TENANTS)
            self._kits = Kits(folders.state / "kits", driver)
            self._cdi = CdiSpecs(folders.cdi) if folders.cdi else None
            if folders.features:
                features = labels.feature_file(facts, max(counts.values()))
                publish(folders.features / "overspill", features)
        except OSError as error:
            raise ArgumentError(
                f"Cannot write {error.filename}: {error.strerror}. --state-dir, --cdi-dir and "
                "--feature-dir each take a folder that this user can write to."
            ) from None
        if advice := labels.overreporting(facts):
            note(advice)

    async def run(self, service: Service) -> None:
        node = Node(service, self._records, self._kits, self._cdi, self._note)
        for gpu, trouble in self._troubles.items():
            if trouble:
                node.condemn(gpu, trouble)
            else:
                arguments = (gpu, node, service.loop)
                threading.Thread(target=self._watch_gpu, args=arguments, daemon=True).start()
        await asyncio.sleep(REJOINING_SECONDS / 2)  # for processes to call, and say what they hold
        link = kubelet.Kubelet(self._folders.kubelet, node, self._note)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_keep_settled(node))
                tasks.create_task(link.follow_pods())
                await asyncio.sleep(REJOINING_SECONDS)
                tasks.create_task(link.stay_registered())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def _watch_gpu(self, gpu: str, node: Node, loop: asyncio.AbstractEventLoop) -> None:
        try:
            loop.call_soon_threadsafe(node.condemn, gpu, xids.wait_for_fatal(gpu))
        except UnsupportedError as error:
            self._note(f"{error} It is taken to be healthy.")


async def _keep_settled(node: Node) -> None:
    while True:
        node.settle()
        await asyncio.sleep(_TICK)


def _check_paths(folders: Folders) -> None:
    if not (folders.kubelet / kubelet.SOCKET).parent.is_dir():
        raise ArgumentError(
            f"There is no {(folders.kubelet / kubelet.SOCKET).parent}. Run this on a Kubernetes "
            "node, or name the kubelet's folder with --kubelet-dir."
        )
    sockets = {
        "--kubelet-dir": folders.kubelet / kubelet.SOCKET,
        "--state-dir": folders.state / _TENANTS / ("0" * ID_DIGITS) / AGENT,
    }
    for option, path in sockets.items():
        if (excess := len(bytes(path)) - LONGEST_PATH) > 0:
            raise ArgumentError(
                f"{option} is {excess} bytes too long for the sockets in it. Choose a shorter path."
            )


def _lock(folder: Path) -> None:
    """For the life of the process."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OverspillError(f"Another daemon has its pods in {folder}. Stop it first.") from None
