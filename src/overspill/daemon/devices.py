"""The devices that the daemon serves. It knows GPUs through NVML alone, and opens no context."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from overspill._base.errors import ArgumentError
from overspill._base.ram import read_ram
from overspill._base.sizes import format_size, parse_size
from overspill.daemon.config import Config
from overspill.machine import live, wiring
from overspill.machine.live.deadline import Deadline
from overspill.machine.pcie import link_of
from overspill.policy.quotas.pool import Card, Pool
from overspill.policy.quotas.time_slices import Speeds
from overspill.policy.weights.cost import Machine
from overspill.quota.protocol import CPU

_NVML_PATIENCE = 20.0
_LINK_EFFICIENCY = 0.7  # of the bus's rate, for large copies
_USUAL_LINK, _USUAL_DISK = 32e9, 1e9
_CPU_SPEEDS = Speeds.of(Machine.cpu(_USUAL_DISK))


@dataclass(frozen=True, slots=True)
class Hardware:
    id: str
    """A GPU's UUID, or `CPU`."""
    index: int | None
    name: str
    total: int
    speeds: Speeds
    read_used: Callable[[], int | None] | None = None

    @property
    def label(self) -> str:
        return "the CPU" if self.id == CPU else f"GPU {self.index}"

    def answers_to(self, word: str) -> bool:
        """As in CUDA_VISIBLE_DEVICES, the start of a UUID will do."""
        word = word.strip().lower()
        is_uuid = word.startswith("gpu-") and self.id.lower().startswith(word)
        return is_uuid or word == (CPU if self.id == CPU else str(self.index))


@dataclass(slots=True, eq=False)
class Device:
    hardware: Hardware
    pool: Pool
    left_at: float = -1e9
    """When a tenant last ended on its card."""


def find_gpus(note: Callable[[str], None]) -> list[Hardware]:
    facts, found = live.read_gpus(Deadline(_NVML_PATIENCE)), []
    for gpu in facts.gpus:
        if gpu.has_mig or wiring.is_integrated(gpu) or not (gpu.uuid and gpu.memory_bytes):
            reason = "it is in MIG mode" if gpu.has_mig else "NVML gives no memory of its own"
            note(f"{gpu.label} is not served: {reason}")
            continue
        link = link_of(gpu, facts)
        rate = link.bytes_per_second if link else _USUAL_LINK
        speeds = Speeds.of(Machine.gpu(rate * _LINK_EFFICIENCY))
        read_used = partial(_used_bytes, _handle(gpu.uuid))
        found.append(
            Hardware(gpu.uuid, gpu.index, gpu.name or "GPU", gpu.memory_bytes, speeds, read_used)
        )
    return found


def _handle(uuid: str) -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)


def _used_bytes(handle: Any) -> int | None:
    """With what the driver reserves for itself."""
    import pynvml

    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError:
        return None
    return int(memory.total - memory.free)


def open_devices(gpus: Sequence[Hardware], chosen: Sequence[str], config: Config) -> list[Device]:
    """The pool's size is for each GPU or, where none is served, for the CPU."""
    present = [*gpus, Hardware(CPU, None, "CPU", read_ram().total, _CPU_SPEEDS)]
    words = [word for each in chosen for word in each.split(",")]
    for word in words:
        if not any(hardware.answers_to(word) for hardware in present):
            known = ", ".join([*(str(gpu.index) for gpu in gpus), CPU])
            raise ArgumentError(f"There is no device {word!r:.60} to serve. Choose among: {known}.")
    served = [each for each in present if not words or any(map(each.answers_to, words))]
    return [_open(each, config, each.id != CPU or len(served) == 1) for each in served]


def _open(hardware: Hardware, config: Config, takes_pool: bool) -> Device:
    total, is_cpu = hardware.total, hardware.id == CPU
    size = total // 2 if is_cpu else total
    if takes_pool and config.pool is not None:
        size = parse_size(config.pool, name="pool", whole=total)
    if not 0 < size <= total:
        raise config.mistake(
            "pool",
            f"A pool of {format_size(size)} cannot be had on {hardware.label}. Give more than "
            f"nothing and at most its {format_size(total)}, or a percentage.",
        )
    card = None if is_cpu else Card(total, parse_size(config.context, name="context", whole=total))
    pool = Pool(size, config.policy, hardware.speeds, card)
    if takes_pool:
        default = parse_size(config.default_quota or 0, name="default quota", whole=size)
        cap = parse_size(config.user_cap or size, name="cap", whole=size)
        if default > min(size, cap):
            limit = f"{hardware.label}'s pool" if size <= cap else "user_cap"
            problem = f"The default quota is more than {limit}, {format_size(min(size, cap))}."
            raise config.mistake("default_quota", f"{problem} Lower it.")
    if hardware.read_used:
        pool.others = hardware.read_used() or 0
    return Device(hardware, pool)
