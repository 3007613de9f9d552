"""This module finds the devices to serve. It reads GPUs through NVML, and opens no context."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pynvml

from overspill._base.errors import ArgumentError
from overspill._base.ram import read_ram
from overspill._base.sizes import format_size, parse_size
from overspill.daemon.config import DaemonConfig
from overspill.machine import coherency, live
from overspill.machine.live.deadline import Deadline
from overspill.machine.pcie import link_of
from overspill.policy.quotas.division import QuotaPool
from overspill.policy.quotas.time_slices import Bandwidths
from overspill.policy.weights.cost import CostModel
from overspill.quota.protocol import CPU

NVML_TIMEOUT_SECONDS = 20.0
_LINK_EFFICIENCY = 0.7  # Large copies reach this share of the bus's rate.
_USUAL_LINK, _USUAL_DISK = 32e9, 1e9

_log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class ServedDevice:
    """A ServedDevice is a GPU, whose id is its UUID, or the CPU. `open_devices` adds its pool."""

    id: str
    index: int | None
    name: str
    total: int
    speeds: Bandwidths
    read_used: Callable[[], int | None] | None = None
    pool: QuotaPool = field(init=False)
    left_at: float = -1e9  # A tenant last ended on this GPU then.

    @property
    def label(self) -> str:
        return "the CPU" if self.id == CPU else f"GPU {self.index}"

    def matches(self, word: str) -> bool:
        """Return whether `word` names it. As in CUDA_VISIBLE_DEVICES, a UUID's start will do."""
        word = word.strip().lower()
        is_uuid = word.startswith("gpu-") and self.id.lower().startswith(word)
        return is_uuid or word == (CPU if self.id == CPU else str(self.index))

    def status(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "index": self.index,
            "name": self.name,
            "pool_bytes": self.pool.size,
            "capacity_bytes": max(0, self.pool.capacity()),
            "reserved_bytes": self.pool.reserved,
            "resident_bytes": sum(tenant.usage.resident for tenant in self.pool.tenants),
            "other_bytes": self.pool.others,
        }


def find_gpus() -> list[ServedDevice]:
    facts, found = live.read_gpus(Deadline(NVML_TIMEOUT_SECONDS)), []
    for gpu in facts.gpus:
        if gpu.has_mig or coherency.is_integrated(gpu) or not (gpu.uuid and gpu.memory_bytes):
            reason = "it is in MIG mode" if gpu.has_mig else "NVML gives no memory of its own"
            _log.warning("%s is not served: %s", gpu.label, reason)
            continue
        rate = link.bytes_per_second if (link := link_of(gpu, facts)) else _USUAL_LINK
        speeds = _speeds(CostModel.gpu(rate * _LINK_EFFICIENCY))
        pynvml.nvmlInit()
        read_used = partial(_used_bytes, pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid))
        name = gpu.name or "GPU"
        found.append(ServedDevice(gpu.uuid, gpu.index, name, gpu.memory_bytes, speeds, read_used))
    return found


def open_devices(chosen: list[str], config: DaemonConfig) -> list[ServedDevice]:
    """Give each chosen device its pool. The size set is for each GPU, or for the CPU if alone."""
    gpus = [] if chosen == [CPU] else find_gpus()
    cpu = ServedDevice(CPU, None, "CPU", read_ram().total, _speeds(CostModel.cpu(_USUAL_DISK)))
    words = [word for each in chosen for word in each.split(",")]
    for word in words:
        if not any(device.matches(word) for device in (*gpus, cpu)):
            known = ", ".join([*(str(gpu.index) for gpu in gpus), CPU])
            raise ArgumentError(f"There is no device {word!r:.60} to serve. Choose among: {known}.")
    served = [device for device in (*gpus, cpu) if not words or any(map(device.matches, words))]
    for device in served:
        is_configured = device is not cpu or len(served) == 1
        size = _pool_size(device, config) if is_configured else device.total // 2
        context = parse_size(config.context, name="context", whole=device.total)
        card = () if device is cpu else (device.total, context)
        device.pool = QuotaPool(size, config.policy, device.speeds, *card)
        if device.read_used:
            device.pool.others = device.read_used() or 0
    return served


def _pool_size(device: ServedDevice, config: DaemonConfig) -> int:
    size = device.total // 2 if device.id == CPU else device.total
    if config.pool is not None:
        size = parse_size(config.pool, name="pool", whole=device.total)
    if not 0 < size <= device.total:
        raise config.error_in(
            "pool",
            f"A pool of {format_size(size)} is not possible on {device.label}. Give more than "
            f"nothing and at most its {format_size(device.total)}, or a percentage.",
        )
    cap = parse_size(config.user_cap or size, name="cap", whole=size)
    if parse_size(config.default_quota or 0, name="default quota", whole=size) > min(size, cap):
        limit = f"{device.label}'s pool" if size <= cap else "user_cap"
        problem = f"The default quota is more than {limit}, {format_size(min(size, cap))}."
        raise config.error_in("default_quota", f"{problem} Lower it.")
    return size


def _speeds(machine: CostModel) -> Bandwidths:
    return Bandwidths(machine.fast_bytes_per_second, machine.link_bytes_per_second)


def _used_bytes(handle: Any) -> int | None:
    """Return the card's memory in use, including what the driver reserves for itself."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError:
        return None
    return int(memory.total - memory.free)
