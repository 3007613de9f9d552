"""This module sets the device plugin up, and runs its parts."""

import asyncio
import logging
import os
import threading
from collections.abc import Sequence
from pathlib import Path

from overspill._base.errors import ArgumentError, UnsupportedError
from overspill.daemon.devices import NVML_TIMEOUT_SECONDS, ServedDevice
from overspill.daemon.kubernetes import labels, units
from overspill.daemon.kubernetes.container_spec import AGENT_SOCKET
from overspill.daemon.kubernetes.kubelet import PLUGIN_SOCKET, KubeletLink
from overspill.daemon.kubernetes.node import ID_DIGITS, NodeAllocator
from overspill.daemon.kubernetes.state_folder import TENANTS, StateFolder, lock_for_life, publish
from overspill.daemon.requests import REJOIN_SECONDS
from overspill.daemon.service import DaemonService
from overspill.launcher import injection
from overspill.machine import live
from overspill.machine.live import xids
from overspill.machine.live.deadline import Deadline
from overspill.quota.client import LONGEST_PATH
from overspill.quota.protocol import CPU

_log = logging.getLogger(__name__)


class DevicePlugin:
    def __init__(
        self,
        devices: Sequence[ServedDevice],
        kubelet: Path,
        state: Path,
        cdi: Path | None,
        features: Path | None,
    ) -> None:
        """Do all that is slow, before the wait for an earlier daemon's tenants begins.

        Containers mount parts of `state`, so its path must be the host's.
        """
        self._kubelet, self._cdi = kubelet, cdi
        counts = {d.id: len(units.units_of(d.id, d.pool)) for d in devices if d.id != CPU}
        _check_socket_paths(kubelet, state)
        if not counts or (driver := injection.find_driver(os.environ)) is None:
            raise UnsupportedError(
                "--kubernetes needs a GPU to serve, and its driver's libcuda.so.1. Keep the daemon "
                "to nodes that have one, and start its container with NVIDIA's runtime."
            )
        if not (largest := max(counts.values())):
            raise ArgumentError("No GPU's pool holds 1 GiB, the least that a pod asks. Raise it.")
        facts = live.read_machine(Deadline(NVML_TIMEOUT_SECONDS))
        self._faults = {gpu: xids.unhealthy_reason(facts.gpu_with(gpu)) for gpu in counts}
        try:
            lock_for_life(state)
            self._state = StateFolder(state, driver)
            if cdi:
                cdi.mkdir(parents=True, exist_ok=True)
            if features:
                publish(features / "overspill", labels.feature_file(facts, largest))
        except OSError as error:
            raise ArgumentError(
                f"Cannot write {error.filename}: {error.strerror}. --state-dir, --cdi-dir and "
                "--feature-dir each take a folder that this user can write to."
            ) from None
        if advice := labels.overreporting(facts):
            _log.warning(advice)

    async def run(self, service: DaemonService) -> None:
        node = NodeAllocator(service, self._state, self._cdi)

        def watch(gpu: str) -> None:
            try:
                fault = xids.wait_for_fatal(gpu)
                service.loop.call_soon_threadsafe(node.mark_unhealthy, gpu, fault)
            except UnsupportedError as error:
                _log.warning("%s It is taken to be healthy.", error)

        for gpu, fault in self._faults.items():
            if fault:
                node.mark_unhealthy(gpu, fault)
            else:
                threading.Thread(target=watch, args=(gpu,), daemon=True).start()
        await asyncio.sleep(REJOIN_SECONDS / 2)  # Processes reconnect, and report what they hold.
        link = KubeletLink(self._kubelet, node)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(node.keep_reconciled())
                tasks.create_task(link.follow_pods())
                await asyncio.sleep(REJOIN_SECONDS)
                tasks.create_task(link.stay_registered())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


def _check_socket_paths(kubelet: Path, state: Path) -> None:
    plugin, agent = kubelet / PLUGIN_SOCKET, state / TENANTS / ("0" * ID_DIGITS) / AGENT_SOCKET
    if not plugin.parent.is_dir():
        raise ArgumentError(
            f"There is no {plugin.parent}. Run this on a Kubernetes node, or name the kubelet's "
            "folder with --kubelet-dir."
        )
    for option, path in (("--kubelet-dir", plugin), ("--state-dir", agent)):
        if (excess := len(bytes(path)) - LONGEST_PATH) > 0:
            raise ArgumentError(
                f"{option} is {excess} bytes too long for the sockets in it. Choose a shorter path."
            )
