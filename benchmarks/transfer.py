"""Time checkpoints and live migration of a resident Llama 3 8B with a cache of 4,096 tokens.

Usage: python benchmarks/transfer.py [--folder PATH] [--miniature] [dirty checkpoint migration]

The destination starts with other weights, so that all of them cross. `--miniature` is for trying
the script on a CPU, and its figures mean nothing.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from shared import judge, llama_config, set_up

import overspill
from overspill.memory.hashing import PAGE
from overspill.state.job.job import JobState
from overspill.state.job.pages import DeviceIO

ROUNDS, CHECKED_TOKENS, MAX_PAUSE = 5, 8, 0.25
State = dict[str, Any]


def seconds_of(work: Callable[[], Any]) -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def new_job(seed: int, is_miniature: bool) -> State:
    torch.manual_seed(seed)
    config = llama_config(hidden=128 if is_miniature else 4096)
    config.num_key_value_heads = 1 if is_miniature else 8
    with torch.device("cpu" if is_miniature else "cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, (1, 16 if is_miniature else 4096))
    model = overspill.offload(model.eval(), "1GiB" if is_miniature else "24GiB")
    return {"model": model, "cache": overspill.KVCache(model), "tokens": tokens}


def decode(state: State) -> int:
    new = state["tokens"][:, state["cache"].get_seq_length() :]
    logits = state["model"](new, past_key_values=state["cache"], logits_to_keep=1).logits
    state["tokens"] = torch.cat([state["tokens"], token := logits.argmax(-1)], dim=1)
    return int(token)


def change_a_hundredth(weights: Iterable[torch.Tensor]) -> None:
    """Flip one bit in each of 1% of the pages, chosen at random so that they are scattered."""
    for weight in weights:
        firsts = weight.data.view(-1).view(torch.uint8)[::PAGE]
        firsts ^= (torch.rand(len(firsts), device=weight.device) < 0.01).byte()


def find_dirty(state: State, weights: list[torch.Tensor]) -> None:
    def find() -> None:
        pages = io.scan(JobState(state).capture().items)
        found.append((sum(run.size for run in pages.dirty_since(found[-1][1])), pages))

    times = []
    with contextlib.closing(DeviceIO()) as io:
        found = [(0, io.scan({}))]
        for _ in range(1 + ROUNDS):
            times.append(seconds_of(find))
            change_a_hundredth(weights)
        items = JobState(state).capture().items
        listing, hashing = (
            statistics.median(seconds_of(part) for _ in range(ROUNDS))
            for part in (lambda: JobState(state).capture(), lambda: io.scan(items))
        )
    size, seconds = found[1][0], statistics.median(times[1:])
    print(f"{size / 1e9:.2f} GB, {found[-1][0] / size:.2%} found dirty in {seconds * 1e3:.1f} ms")
    print(
        f"  of which listing the tensors takes {listing * 1e3:.1f}, and hashing {hashing * 1e3:.1f}"
    )
    speed = size / seconds / 1e9
    judge("Finding dirty pages, GB/s", speed, "at least 1,000", speed >= 1000)


def dirty(state: State, *_: object) -> None:
    weights = list(state["model"].parameters())
    print("The model and its cache")
    find_dirty(state, weights)
    print("One array of the weights' size")
    size = sum(weight.nbytes for weight in weights)
    with overspill.Space(size + (1 << 30)) as space:
        array = torch.from_dlpack(space.array(size, "uint8", name="array"))
        find_dirty({"space": space}, [array])


def checkpoint(state: State, folder: Path, _: bool) -> None:
    def save() -> None:
        torch.save(state | {"model": state["model"].state_dict()}, folder / "state.pt")

    def flush() -> None:
        with (folder / "state.pt").open("rb") as file:
            os.fsync(file.fileno())

    def add(keep: int | None) -> None:
        infos.append(overspill.checkpoint(folder / "c", state, keep=keep))

    infos: list[overspill.CheckpointInfo] = []
    peer, flushing = seconds_of(save), seconds_of(flush)
    print(f"torch.save: {peer:.2f} s, and {flushing:.2f} s more until it is on the disk")
    (folder / "state.pt").unlink()
    first = seconds_of(lambda: overspill.checkpoint(folder / "c", state))
    print(f"The first checkpoint, on the disk: {first:.2f} s")
    for name, keep, rounds, between in (
        ("back to back", None, ROUNDS, lambda _: None),
        ("keep=3, back to back", 3, ROUNDS, lambda _: None),
        ("keep=3, far apart and with no page cache", 3, 1, wait_and_evict),
    ):
        times = []
        for _ in range(rounds):
            change_a_hundredth(state["model"].parameters())
            between(folder / "c")
            times.append(seconds_of(functools.partial(add, keep)))
        later, share = statistics.median(times), infos[-1].written_bytes / infos[-1].total_bytes
        print(f"{name}: {later:.3f} s for {share:.2%}, and at most {max(times):.3f} s")
        judge("torch.save / a checkpoint of 1%", peer / later, "at least 10", peer / later >= 10)
    print(f"restore: {seconds_of(lambda: overspill.restore(folder / 'c', state)):.2f} s")


def wait_and_evict(folder: Path) -> None:
    """Let scrubbing end and empty the page cache, as if the job had trained for a while."""
    for thread in threading.enumerate():
        if thread.name == "overspill-scrub":
            print(f"Scrubbing went on for {seconds_of(thread.join):.1f} s")
    for path in folder.glob("*.pages"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def destination(address: str, pipe: Any, is_miniature: bool) -> None:
    set_up()
    state = new_job(1, is_miniature)
    while True:
        for weight in state["model"].parameters():
            weight.data.zero_()
        pipe.send("ready")
        arrived = overspill.receive(address, state | {"cache": overspill.KVCache(state["model"])})
        pipe.send([decode(arrived) for _ in range(CHECKED_TOKENS)])


def migration(state: State, _: Path, is_miniature: bool) -> None:
    def live(moving: overspill.Migration) -> None:
        while not moving.step(state):
            decode(state)

    processes, pauses = multiprocessing.get_context("spawn"), {}
    pipe, its_end = processes.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (address := f"{folder}/job.sock", its_end, is_miniature)
        processes.Process(target=destination, args=arguments, daemon=True).start()
        its_end.close()
        alone = statistics.median(seconds_of(lambda: decode(state)) for _ in range(16))
        for name, way in (("Live", live), ("Stop and copy", lambda m: m.stop_and_copy(state))):
            pipe.recv()
            before, start = state["tokens"].shape[1], time.perf_counter()
            with overspill.Migration(
                address, max_pause=20 if is_miniature else MAX_PAUSE
            ) as moving:
                way(moving)
            seconds, tokens = time.perf_counter() - start, state["tokens"].shape[1] - before
            is_same = pipe.recv() == [decode(state) for _ in range(CHECKED_TOKENS)]
            pauses[name] = (progress := moving.progress).pause_seconds
            print(
                f"{name}: a pause of {pauses[name] * 1e3:.0f} ms, {seconds:.1f} s in all at "
                f"{progress.bytes_per_second / 1e9:.1f} GB/s; {tokens} tokens meanwhile, of "
                f"{seconds / alone:.0f} otherwise; same tokens after: {is_same}\n"
                f"  MB in each round: {[round(each / 1e6) for each in progress.dirty_bytes]}"
            )
    judge("Pause, s", pauses["Live"], "under 0.25", pauses["Live"] < 0.25)
    ratio = pauses["Live"] / pauses["Stop and copy"]
    judge("Pause / stop and copy", ratio, "under 0.1", ratio < 0.1)


def main() -> None:
    parts = {part.__name__: part for part in (dirty, checkpoint, migration)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="on the disk to write 17 GB to")
    parser.add_argument("--miniature", action="store_true")
    parser.add_argument("parts", nargs="*", type=lambda name: parts.get(name) or parser.error(name))
    options = parser.parse_args()
    set_up()
    print("A miniature" if options.miniature else torch.cuda.get_device_name())
    decode(state := new_job(0, options.miniature))
    for part in options.parts or parts.values():
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            part(state, Path(folder), options.miniature)


if __name__ == "__main__":
    main()
