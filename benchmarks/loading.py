"""This measures the time and the host RAM that `load` takes for Llama 3 8B's shape in 8 GiB.

Usage: python benchmarks/loading.py

It writes a 16 GB checkpoint of random weights to a temporary folder in the current one.
"""

import multiprocessing
import tempfile

import torch
from shared import GIB, kernel_figure, llama_8b, ram_in_use, timed

import overspill


def save(folder: str) -> None:
    llama_8b().save_pretrained(folder, max_shard_size="5GB")


def main() -> None:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        writer = multiprocessing.get_context("spawn").Process(target=save, args=[folder])
        writer.start()
        writer.join()
        import transformers.models.llama.modeling_llama  # noqa: F401 - part of the runtime's RAM

        torch.ones(1, device="cuda").sum().item()
        before, resident = ram_in_use(), kernel_figure("/proc/self/status", "VmRSS")
        seconds, model = timed(lambda: overspill.load(folder, 8 * GIB, pack=False))
        ram = ram_in_use() - before
    stats = overspill.stats(model)
    spilled = sum(p.nbytes for p in model.parameters()) - (stats.fast_bytes - stats.slot_bytes)
    peak, now = (kernel_figure("/proc/self/status", name) - resident for name in ("VmHWM", "VmRSS"))
    print(f"{torch.cuda.get_device_name()}: loaded in {seconds:.1f} s, from a warm page cache")
    print(f"host RAM {ram / 1e9:.2f} GB, {ram / spilled:.3f} x the bytes that are not resident")
    print(f"the process's resident memory grew by {now / 1e9:.2f} GB, at most {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
