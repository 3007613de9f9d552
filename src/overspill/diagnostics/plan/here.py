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
from overspill.machine import coherency, live, pcie
from overspill.machine.facts import Facts, GpuFacts
from overspill.machine.live.deadline import Deadline
from overspill.machine.quick_facts import VISIBLE
from overspill.machine.selection.choice import is_ats
from overspill.memory import spill
from overspill.policy.platforms import PLATFORMS, REACHED_SHARE, THIS_MACHINE, Platform
from overspill.torch.backends import Backend, CpuBackend, backend_for
from overspill.torch.loading.settings import choose_device

_DRIVER_TIMEOUT = 10.0
_PROBE_BYTES = 32 * MIB
# Each gives a weight's side, the rows, and how many GEMMs to queue so that the wait is negligible.
_GPU_GEMMS, _CPU_GEMMS = (8192, 4096, 8), (4096, 64, 1)
_GEMM_SHARE = 2 / 3  # GEMMs take this share of a long forward pass.
_TINY = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
_TINY_LAYERS, _TINY_TOKENS = 16, 15
_SECONDS_ON_A_GPU_HOST = 2  # Its speed drifts from one second to the next.
_ATTENTION_WITH_NO_PLANNING = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
_GIVE_A_PLATFORM = f"Give --platform, with one of {', '.join(PLATFORMS)}"


class LocalMachine:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self._facts = live.read_gpus(Deadline(_DRIVER_TIMEOUT))  # Later, our own use looks busy.
        self._device = choose_device(None)
        self.gpu = self._find_gpu()

    def platform(self, dtype: str, *, even_if_busy: bool = False) -> Platform:
        if self.gpu is None:
            self.notes.append(
                "There is no GPU here, so this plan pages between RAM and the disk, and its speeds "
                f"may be off by a factor of two or more. {_GIVE_A_PLATFORM}, to plan for a GPU."
            )
            return _measured_cpu(getattr(torch, dtype))
        if coherency.is_integrated(self.gpu):
            raise UnsupportedError(
                f"The {self.gpu.name} shares the CPU's memory, so there is nothing to page to, "
                f"and a model runs if it fits the RAM. {_GIVE_A_PLATFORM}, to plan for another."
            )
        rated, like = _from_datasheets(self.gpu, self._facts)
        if self._device.type != "cuda":
            why = "This PyTorch cannot use the GPU"
        elif self.gpu.is_idle is False and not even_if_busy:
            why = "The GPU is busy"
        else:
            try:
                return _measured(rated, backend_for(self._device, None), torch.bfloat16)
            except (OverspillError, RuntimeError) as error:
                why = f"The GPU could not be measured ({str(error).splitlines()[0]})"
        self.notes.append(f"{why}, so its arithmetic and memory speed are those of {like}.")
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
    like = PLATFORMS[next((key for key in PLATFORMS if key in name.lower()), nearest)]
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


def _measured_cpu(dtype: torch.dtype) -> Platform:
    backend = CpuBackend(spill.choose_folder(None))
    blank = Platform(THIS_MACHINE, "this machine's CPU", "measured", 0, 0, 0, backend.total_bytes())
    platform = _measured(blank._replace(has_gpu=False), backend, dtype)  # It creates the folder.
    return platform._replace(disk_bytes=shutil.disk_usage(backend.folder).free)


def _measured(base: Platform, backend: Backend, dtype: torch.dtype) -> Platform:
    """Measure the link as the runtime does, GEMMs of one row and of many, and kernel launches."""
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

    return base._replace(
        source="measured",
        link_bytes_per_second=link,
        fast_bytes_per_second=weight.nbytes / seconds(1),
        flops_per_second=2 * rows * weight.numel() / seconds(rows) * _GEMM_SHARE,
        layer_seconds=_layer_seconds(backend, dtype, _SECONDS_ON_A_GPU_HOST * base.has_gpu),
    )


def _layer_seconds(backend: Backend, dtype: torch.dtype, least_seconds: float) -> float:
    """Time a layer of a model so small that it decodes as fast as the host launches kernels."""
    config = transformers.AutoConfig.for_model("llama", **_TINY, num_hidden_layers=_TINY_LAYERS)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(backend.device)
    token = torch.zeros(1, 1, dtype=torch.long, device=backend.device)
    times: list[float] = []
    cache = transformers.DynamicCache(config=config)
    with torch.no_grad(), sdpa_kernel(_ATTENTION_WITH_NO_PLANNING):
        while len(times) < _TINY_TOKENS or sum(times[1:]) < least_seconds:
            start = time.perf_counter()
            model(token, None, None, cache)  # The cache's keyword differs between releases.
            backend.waiter()()
            times.append(time.perf_counter() - start)
    return statistics.median(times) / _TINY_LAYERS
