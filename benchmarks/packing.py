"""The packed form: its size on trained weights, and the kernels' speed on a GPU.

Usage: python benchmarks/packing.py size [FILE.safetensors] | speed

`size` also runs without a GPU, slowly, under TRITON_INTERPRET=1. By default it takes
SmolLM2-135M-Instruct.
"""

import sys

import torch
from triton.testing import do_bench

from overspill.torch.packing import codec
from overspill.torch.packing.form import FORMS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def size(path: str | None = None) -> None:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    device = "cuda" if torch.cuda.is_available() else "cpu"
    raw_bytes = packed_bytes = 0
    for weight in load_file(path or hf_hub_download(MODEL, "model.safetensors")).values():
        raw = weight.to(device, copy=True).flatten().view(torch.uint8)
        form = FORMS.get(weight.dtype)
        raw_bytes += raw.numel()
        packed_bytes += min(
            raw.numel(), codec.scan(raw, form).packed_bytes if form else sys.maxsize
        )
    print(f"{path or MODEL}: {packed_bytes / raw_bytes:.4f}")


def speed() -> None:
    print(
        f"{torch.cuda.get_device_name()}, random weights, in GB/s of raw bytes, from a cold cache"
    )
    print(f"{'':26}{'size':>7}{'scan':>8}{'pack':>8}{'unpack':>8}{'copy':>8}")
    for dtype in FORMS:
        for rows in (1024, 4096, 14336):
            print(f"{rows:>5} x 4096 {dtype!s:14}{speeds(torch.randn(rows, 4096) * 0.02, dtype)}")


def speeds(weight: torch.Tensor, dtype: torch.dtype) -> str:
    raw, form = weight.to("cuda", dtype).flatten().view(torch.uint8), FORMS[dtype]
    scanned = codec.scan(raw, form)
    packed, back = raw.new_empty(scanned.packed_bytes), torch.empty_like(raw)
    works = (
        lambda: codec.scan(raw, form),
        lambda: codec.pack(raw, scanned, packed),
        lambda: codec.unpack_tensor(packed, form, back, raw.numel()),
        lambda: raw.clone(),
    )
    milliseconds = [do_bench(work, warmup=5, rep=30, return_mode="median") for work in works]
    assert torch.equal(back, raw)
    rates = "".join(f"{raw.numel() / time / 1e6:8.0f}" for time in milliseconds)
    return f"{packed.numel() / raw.numel():7.3f}{rates}"


if __name__ == "__main__":
    if sys.argv[1:2] not in (["size"], ["speed"]):
        sys.exit(__doc__)
    {"size": size, "speed": speed}[sys.argv[1]](*sys.argv[2:])
