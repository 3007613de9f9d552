"""This module describes the device that `load` would use, and measures it if that is harmless."""

import os
import shutil
import statistics
import time
import timeit
from dataclasses import replace

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from overspill._base.errors import OverspillError, UnsupportedError
from overspill._base.ram import read_ram
from overspill._base.sizes import MIB
from overspill.diagnostics.plan.config import Config
from overspill.diagnostics.plan.meta_model import shape_of
from overspill.machine import coherency, live, pcie
from overspill.machine.facts import Facts, GpuFacts
from overspill.machine.live.deadline import Deadline
from overspill.machine.live.pytorch import why_gpu_is_unused
from overspill.machine.quick_facts import VISIBLE
from overspill.machine.selection.choice import is_ats
from overspill.memory import spill
from overspill.policy.platforms import (
    PLATFORMS,
    REACHED_SHARE,
    THIS_MACHINE,
    USUAL_CARD,
    Platform,
    known_platform,
)
from overspill.torch.backends import Backend, CpuBackend, CudaBackend, backend_for
from overspill.torch.loading.settings import choose_device

_DRIVER_TIMEOUT = 10.0
_PROBE_BYTES = 32 * MIB
# Each gives a weight's side, the rows, and how many GEMMs to queue so that the wait is negligible.
_GPU_GEMMS, _CPU_GEMMS = (8192, 4096, 8), (4096, 64, 1)
_CONTEXT_BYTES = 512 * MIB  # A CUDA context takes about this much of an idle card.
_TINY = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
_TINY_LAYERS, _TINY_TOKENS = 16, 15
_DENSE = {"model_type": "llama", "num_hidden_layers": _TINY_LAYERS, "num_key_value_heads": 1}
_ROUTED = _DENSE | {"model_type": "mixtral", "num_local_experts": 8}
_SECONDS_ON_A_GPU_HOST = 2  # Its speed drifts from one second to the next.
_ATTENTION_WITH_NO_PLANNING = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
_GIVE_A_PLATFORM = "Give --platform with a card's name, such as rtx4090, or --gpu-memory"


class _RatedGpu(CudaBackend):
    """A _RatedGpu is an idle card that is known only by its size."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes

    def total_bytes(self) -> int:
        return self._nbytes

    def free_bytes(self) -> int:
        return self._nbytes - _CONTEXT_BYTES


def default_budget(platform: Platform) -> int:
    """Return the budget that `offload` would choose."""
    backend: Backend = _RatedGpu(platform.fast_bytes)
    if (platform.name, platform.source) == (THIS_MACHINE, "measured"):
        backend = backend_for(_device(), None)
    free = backend.free_bytes()
    return free - backend.activation_room(free)


def _device() -> torch.device:
    """Return the device that `load` would use, without its warning that a model runs on the CPU."""
    return choose_device(None if torch.cuda.is_available() else "cpu")


class LocalMachine:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self._facts = live.read_gpus(Deadline(_DRIVER_TIMEOUT))  # Later, our own use looks busy.
        self._device = _device()
        self.gpu = self._find_gpu()

    def platform(
        self, dtype: str, *, has_experts: bool = False, even_if_busy: bool = False
    ) -> Platform:
        if self.gpu is None:
            self.notes.append(
                "There is no GPU here, so this plan pages between RAM and the disk, and its speeds "
                f"may be off by a factor of two or more. {_GIVE_A_PLATFORM}, to plan for a GPU."
            )
            return _measured_cpu(getattr(torch, dtype), has_experts)
        if coherency.is_integrated(self.gpu):
            raise UnsupportedError(
                f"The {self.gpu.name} shares the CPU's memory, so there is nothing to page to, "
                f"and a model runs if it fits the RAM. {_GIVE_A_PLATFORM}, to plan for another."
            )
        (rated, like), remedy = _from_datasheets(self.gpu, self._facts), ""
        if self._device.type != "cuda":
            why = "This PyTorch cannot use the GPU"
            remedy = f" Until it can, a model runs on the CPU. {why_gpu_is_unused()}"
        elif self.gpu.is_idle is False and not even_if_busy:
            why = "The GPU is busy"
        else:
            try:
                return _measured(
                    rated, backend_for(self._device, None), torch.bfloat16, has_experts
                )
            except (OverspillError, RuntimeError) as error:
                why = f"The GPU could not be measured ({str(error).splitlines()[0]})"
        self.notes.append(f"{why}, so its arithmetic and memory speed are those of {like}.{remedy}")
        return rated

    def _find_gpu(self) -> GpuFacts | None:
        if (device := self._device).type == "cuda":
            seen = torch.cuda.get_device_properties(device)
            gpu = self._facts.gpu_with(f"GPU-{seen.uuid}") or GpuFacts(name=seen.name)
            return replace(gpu, memory_bytes=seen.total_memory)  # It may be a MIG instance's.
        if os.environ.get(VISIBLE) in ("", "-1"):
            return None
        gpus = (gpu for gpu in self._facts.gpus if gpu.name)
        return min(gpus, key=lambda gpu: (not is_ats(gpu, self._facts), gpu.place), default=None)


def _from_datasheets(gpu: GpuFacts, facts: Facts) -> tuple[Platform, str]:
    """Return the nearest known platform, with NVML's figures in place of its own, and its name."""
    is_coherent, name = bool(coherency.is_coherent(gpu, facts)), gpu.name or "GPU"
    nearest = "gh200" if is_coherent else "pcie5" if (gpu.max_generation or 5) > 4 else "pcie4"
    nearest = USUAL_CARD.name if "GeForce" in name else nearest
    nearest = next((key for key in PLATFORMS if key in name.lower()), nearest)
    like = known_platform(name) or PLATFORMS[nearest]
    link = pcie.link_of(gpu, facts)
    speed = link.bytes_per_second * REACHED_SHARE if link else like.link_bytes_per_second
    platform = like._replace(
        name=THIS_MACHINE,
        description=f"this machine's {name}" + (f" on {link.name}" if link else ""),
        source="datasheet",
        link_bytes_per_second=min(speed, like.link_bytes_per_second) if is_coherent else speed,
        fast_bytes=gpu.memory_bytes or like.fast_bytes,
        ram_bytes=read_ram().total,
    )
    return platform, like.description


def _measured_cpu(dtype: torch.dtype, has_experts: bool) -> Platform:
    backend = CpuBackend(spill.choose_folder(None))
    blank = Platform(THIS_MACHINE, "this machine's CPU", "measured", 0, 0, 0, backend.total_bytes())
    blank = blank._replace(has_gpu=False)
    platform = _measured(blank, backend, dtype, has_experts)  # It creates the folder.
    return platform._replace(disk_bytes=shutil.disk_usage(backend.folder).free)


def _measured(base: Platform, backend: Backend, dtype: torch.dtype, has_experts: bool) -> Platform:
    """Measure the link, GEMMs of one row and of many, and kernel launches."""
    with backend.open(_PROBE_BYTES, _PROBE_BYTES) as space:
        link = backend.machine(space).link_bytes_per_second
    side, rows, queued = _GPU_GEMMS if base.has_gpu else _CPU_GEMMS
    weight = torch.empty(2 * side, side, dtype=dtype, device=backend.device).uniform_(-1, 1)

    def seconds(count: int) -> float:
        def run() -> None:
            for _ in range(queued):
                torch.nn.functional.linear(weight[:count], weight)
            backend.waiter()()

        return min(timeit.repeat(run, repeat=3, number=1)) / queued

    measured = base._replace(
        source="measured",
        link_bytes_per_second=link,
        fast_bytes_per_second=weight.nbytes / seconds(1),
        flops_per_second=2 * rows * weight.numel() / seconds(rows),
    )
    return with_host_measured(measured, backend.device, dtype, has_experts=has_experts)


def with_host_measured(
    platform: Platform,
    device: torch.device,
    dtype: torch.dtype,
    *,
    has_experts: bool,
    seconds: float = _SECONDS_ON_A_GPU_HOST,
) -> Platform:
    """Time models so small that they decode as fast as the host launches kernels."""
    configs = [_TINY | each for each in (_DENSE, _ROUTED)[: 1 + has_experts]]
    dense, *routed = _layer_seconds(configs, device, dtype, seconds * platform.has_gpu)
    launches = [shape_of(config | {"num_hidden_layers": 1}).layer_launches for config in configs]
    platform = platform._replace(layer_seconds=dense / launches[0])
    if not has_experts:
        return platform
    routing = max(0, routed[0] - launches[1] * platform.layer_seconds)
    return platform._replace(routing_seconds=routing)


def _layer_seconds(
    configs: list[Config], device: torch.device, dtype: torch.dtype, least_seconds: float
) -> list[float]:
    """Return the time of each model's layer. They take turns, since the host's speed drifts."""
    parsed = [transformers.AutoConfig.for_model(**config) for config in configs]
    models = [transformers.AutoModelForCausalLM.from_config(each, dtype=dtype) for each in parsed]
    runs = [(m.to(device).eval(), transformers.DynamicCache(config=m.config)) for m in models]
    token, backend = torch.zeros(1, 1, dtype=torch.long, device=device), backend_for(device, None)

    def seconds(model: torch.nn.Module, cache: object) -> float:
        start = time.perf_counter()
        model(token, None, None, cache)  # The cache's keyword differs between releases.
        backend.waiter()()
        return time.perf_counter() - start

    rounds: list[list[float]] = []
    with torch.no_grad(), sdpa_kernel(_ATTENTION_WITH_NO_PLANNING):
        while len(rounds) < _TINY_TOKENS or sum(map(sum, rounds[1:])) < least_seconds:
            rounds.append([seconds(*run) for run in runs])
    return [statistics.median(times) / _TINY_LAYERS for times in zip(*rounds, strict=True)]
