"""These are the tenants of `sharing.py`: plain PyTorch, which knows nothing of Overspill.

Each line of the input names a method and its arguments, in JSON, and is answered by a line.
"""

import hashlib
import itertools
import json
import sys
import threading
import time
from collections import deque
from typing import Any

import torch

ARRAY, QUEUED = 256 << 20, 8


class Job:
    def __init__(self) -> None:
        self.arrays: list[torch.Tensor] = []
        self.swept = 0
        self.thread: threading.Thread | None = None
        torch.ones(8, device="cuda").sum().item()

    def ready(self) -> None:
        pass

    def hold(self, nbytes: int) -> float:
        """Return the seconds that it took."""
        start = time.monotonic()
        while len(self.arrays) < nbytes // ARRAY:
            self.arrays.append(torch.ones(ARRAY // 4, device="cuda"))
        del self.arrays[nbytes // ARRAY :]
        torch.cuda.synchronize()
        seconds = time.monotonic() - start
        torch.cuda.empty_cache()
        return seconds

    def sweep(self) -> tuple[float, float]:
        """Read everything once, and return when it began and ended."""
        start = time.monotonic()
        sums = torch.stack([array.sum() for array in self.arrays])
        assert sums.mean().item() == ARRAY // 4
        return start, time.monotonic()

    def start(self) -> None:
        """Keep a few kernels queued, so that the GPU never waits for it."""

        def loop() -> None:
            queued: deque[torch.cuda.Event] = deque()
            for array in itertools.takewhile(lambda _: self.thread, itertools.cycle(self.arrays)):
                array.sum()
                queued.append(torch.cuda.current_stream().record_event())
                if len(queued) > QUEUED:
                    queued.popleft().synchronize()
                    self.swept += ARRAY

        self.thread = threading.Thread(target=loop, daemon=True)
        self.thread.start()

    def stop(self) -> None:
        thread, self.thread = self.thread, None
        if thread:
            thread.join()

    def progress(self) -> tuple[float, int]:
        return time.monotonic(), self.swept

    def prepare(self) -> None:
        import shared
        import transformers

        self.shared, self.models = shared, transformers.LlamaForCausalLM

    def load(self) -> None:
        self.shared.set_up()
        self.model = self.shared.llama_8b()
        torch.cuda.empty_cache()

    def first_token(self) -> tuple[float, str]:
        """Run a prompt of 512 tokens, and return the seconds and a digest of the logits."""
        start = time.monotonic()
        logits = self.model(torch.arange(512, device="cuda")[None], logits_to_keep=1).logits.cpu()
        return time.monotonic() - start, hashlib.sha256(logits.float().numpy()).hexdigest()[:12]

    def train(self, steps: int) -> dict[str, Any]:
        """Train a 1.5B Llama. The marks are its start, and the end of each step."""
        start = time.monotonic()
        torch.use_deterministic_algorithms(True)
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = self.models(self.shared.llama_config(16, 2048)).bfloat16()
        torch.cuda.empty_cache()
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
        marks = [start]
        for _ in range(steps):
            tokens = torch.randint(1000, (4, 512), device="cuda")
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            marks.append(time.monotonic())
        return {"marks": marks, "losses": losses, "need": torch.cuda.memory_reserved()}


if __name__ == "__main__":
    job = Job()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(job, method)(*arguments)), flush=True)
    job.stop()
