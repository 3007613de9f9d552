"""Writing a checkpoint's tensors as safetensors. It streams, which that library cannot."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from overspill._base.errors import ArgumentError
from overspill.state.checkpoint.folder import DAMAGED, MANIFEST, PAGES, Folder
from overspill.state.checkpoint.manifest import Manifest
from overspill.state.job.device_io import Buffer
from overspill.state.job.schema import RANDOM, Spec

_DTYPES = {
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


def export(folder: Folder, manifest: Manifest, to: Path, only: str | None) -> list[Spec]:
    """With `only`, that key's items alone, named without it. Return those that were written.

    A tied weight is written under each of its names, and a model alone without its gradients, so
    that the file is the model's `state_dict`.
    """
    keys = [key for key, entry in manifest.outline.items() if entry.kind != RANDOM]
    if only is not None and only not in keys:
        raise ArgumentError(f"It holds no {only!r}, but only {', '.join(map(repr, keys))}.")
    if not _may_replace(folder, to):
        raise ArgumentError(f"Cannot write to {to}. Name a file such as state.safetensors.")
    specs: list[tuple[str, Spec]] = []
    for kind, parts in (manifest.outline[key] for key in keys if only in (None, key)):
        for part in parts[:1] if only is not None and kind == "model" else parts:
            named = {spec.name: spec for spec in part.specs}
            specs += [*named.items(), *((alias, named[n]) for alias, n in part.aliases.items())]
    specs.sort(key=lambda each: -each[1].itemsize if _has_dtype(each[1]) else -1)  # for alignment
    unfinished = to.with_name(f".{to.name[:100]}.{os.getpid()}")
    try:
        with unfinished.open("wb") as file:
            file.write(_header(specs, f"{only}." if only else ""))
            for _, spec in specs:
                file.writelines(piece.data for piece in _natural(folder, manifest, spec))
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(to)
    except OSError as error:
        raise ArgumentError(f"Cannot write to {to}: {error.strerror}. Name another.") from None
    finally:
        if os.path.lexists(unfinished):
            unfinished.unlink()
    return [spec for _, spec in specs]


def _may_replace(folder: Folder, to: Path) -> bool:
    """Not a device, a folder, or a file of the checkpoints under any name."""
    if Folder(to).named is not None or (to.exists() and not to.is_file()):
        return False
    own = [
        folder.file(n, kind) for kind in (MANIFEST, PAGES, DAMAGED) for n in folder.numbers(kind)
    ]
    return os.path.realpath(to) not in map(os.path.realpath, [*own, folder.path / "lock"])


def _has_dtype(spec: Spec) -> bool:
    return isinstance(spec.dtype, str) and spec.dtype in _DTYPES


def _header(specs: list[tuple[str, Spec]], prefix: str) -> bytes:
    """A dtype that safetensors lacks is written as bytes, along one more axis."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for full_name, spec in specs:
        if (name := full_name.removeprefix(prefix)) in header:
            raise ArgumentError(f"Safetensors cannot hold a tensor named {name!r}. Rename it.")
        dtype, shape = "U8", (*spec.natural_shape, spec.itemsize)
        if _has_dtype(spec):
            dtype, shape = _DTYPES[spec.dtype], spec.natural_shape
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": (start, start + spec.nbytes),
        }
        start += spec.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _natural(folder: Folder, manifest: Manifest, spec: Spec) -> Iterator[Buffer]:
    if not (spec.axes and spec.nbytes):
        yield from folder.verified(manifest, [spec])
        return
    whole = folder.contents(manifest, spec).view(f"V{spec.itemsize}")
    yield whole.reshape(spec.shape).transpose(np.argsort(spec.axes)).ravel().view(np.uint8)
