"""This times a token of Llama 3 8B's shape with both limits at 4 GiB, against the disk's speed.

Usage: python benchmarks/disk.py [FOLDER]

It writes a 16 GB checkpoint under FOLDER, by default the current one, and removes it at the end.
"""

import mmap
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from shared import GIB, free_memory, judge, llama_8b, set_up, timed, touched_bytes

import overspill

LIMIT = 4 * GIB
PIECE = 16 << 20
ROUNDS = 5


def drop_from_cache(shards: list[Path]) -> None:
    for shard in shards:
        with shard.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_speed(shard: Path) -> float:
    """Return the speed of direct reads of 2 GiB without Overspill, at the best thread count."""
    fd = os.open(shard, os.O_RDONLY | os.O_DIRECT)

    def read(threads: int, number: int) -> None:
        memory = mmap.mmap(-1, PIECE)
        for offset in range(number * PIECE, 2 * GIB, threads * PIECE):
            os.preadv(fd, [memory], offset)

    def seconds_with(threads: int) -> float:
        start = time.perf_counter()
        list(ThreadPoolExecutor(threads).map(partial(read, threads), range(threads)))
        return time.perf_counter() - start

    try:
        return 2 * GIB / min(map(seconds_with, (1, 2, 4, 8)))
    finally:
        os.close(fd)


def tokens_of(model: Any, before_each: Any = lambda: None) -> tuple[list[float], torch.Tensor]:
    """Return the time of each token after a prompt, and the last one's logits."""
    tokens = torch.arange(16, device="cuda")[None] * 8000
    cache, times = model(tokens).past_key_values, []
    for number in range(ROUNDS):
        before_each()
        seconds, output = timed(partial(model, tokens[:, [number]], past_key_values=cache))
        times.append(seconds)
    return times, output.logits.view(torch.int16)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA GPU with 24 GB.")
    set_up()
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else ".") as folder:
        model = llama_8b()
        touched, (_, expected) = touched_bytes(model), tokens_of(model)
        model.save_pretrained(folder, max_shard_size="5GB")
        del model
        free_memory()
        shards = sorted(Path(folder).glob("*.safetensors"))
        drop_from_cache(shards)
        speed = disk_speed(shards[0])
        loading, model = timed(partial(overspill.load, folder, LIMIT, host_limit=LIMIT))
        times, logits = tokens_of(model, partial(drop_from_cache, shards))
        stats, speed = overspill.stats(model), max(speed, disk_speed(shards[0]))

    seconds, read = statistics.median(times), stats.disk_read_bytes / (ROUNDS + 1)
    print(f"{torch.cuda.get_device_name()}, random weights, disk {speed / 1e9:.2f} GB/s")
    print(f"Loaded in {loading:.1f} s. {stats}")
    print(f"One token: {seconds * 1e3:.0f} ms, reading {read / 1e9:.2f} GB.", end=" ")
    print(f"Same bits: {torch.equal(logits, expected)}")
    for label, rest in (("beyond both limits", touched - 2 * LIMIT), ("that it reads", read)):
        ratio = seconds / (rest / speed)
        judge(f"One token / disk time for bytes {label}", ratio, "at most 1.25", ratio <= 1.25)


if __name__ == "__main__":
    main()
