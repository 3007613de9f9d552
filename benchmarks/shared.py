"""What the GPU benchmarks share: the model, the link and the clock."""

import functools
import gc
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pynvml
import torch
import transformers

GIB = 1 << 30


def llama_config(layers: int = 32, hidden: int = 4096) -> transformers.LlamaConfig:
    """Llama 3's shape: 8B by default, and 70B with 80 layers of 8,192."""
    return transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=hidden,
        intermediate_size=hidden * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 128,
        num_key_value_heads=8,
        max_position_embeddings=16384,
    )


def llama_8b() -> Any:
    """On the GPU, with the same random bf16 weights each time."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(llama_config(), dtype=torch.bfloat16)
    return model.eval()


def set_up() -> None:
    torch.set_grad_enabled(False)
    # It plans anew for each context length, which would swamp a decode step for every contender.
    torch.backends.cuda.enable_cudnn_sdp(False)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = work()
    torch.cuda.current_stream().synchronize()
    return time.perf_counter() - start, result


def link_speed(*, both_ways: bool = False) -> float:
    """Bytes a second for the best of several 1 GiB copies from pinned memory, without Overspill."""
    host = torch.empty(2, GIB, dtype=torch.uint8, pin_memory=True)
    card, back = torch.empty_like(host, device="cuda"), torch.cuda.Stream()

    def copy() -> None:
        card[0].copy_(host[0], non_blocking=True)
        if both_ways:
            with back:
                host[1].copy_(card[1], non_blocking=True)
            back.synchronize()

    return GIB * (1 + both_ways) / min(timed(copy)[0] for _ in range(8))


class PeakMemory:
    """The most GPU memory in use within the block, as NVML sees it every 5 ms."""

    def __enter__(self) -> "PeakMemory":
        free_memory()
        self.peak, self._done = self.now(), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    @staticmethod
    def now() -> int:
        return pynvml.nvmlDeviceGetMemoryInfo(_nvml_card(), pynvml.nvmlMemory_v2).used

    def _watch(self) -> None:
        while not self._done.wait(0.005):
            self.peak = max(self.peak, self.now())


@functools.cache
def _nvml_card() -> Any:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties().uuid}")


def touched_bytes(model: Any) -> int:
    """What one token reads: every weight but the embedding table."""
    return sum(p.nbytes for p in model.parameters()) - model.get_input_embeddings().weight.nbytes


def kernel_figure(path: str, name: str) -> int:
    """A figure in kB from a file such as /proc/meminfo, in bytes."""
    rows = (line.split() for line in Path(path).read_text().splitlines())
    return next(int(row[1]) * 1024 for row in rows if row[0] == f"{name}:")


def ram_in_use() -> int:
    """On the whole machine, since what the driver pins need not show in the process's own."""
    free_memory()
    return kernel_figure("/proc/meminfo", "MemTotal") - kernel_figure(
        "/proc/meminfo", "MemAvailable"
    )


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def judge(label: str, ratio: float, target: str, met: bool) -> None:
    print(f"{label:48}{ratio:6.3f}  {target:15}{'met' if met else 'MISSED'}", flush=True)
