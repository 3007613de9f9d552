"""This module streams a checkpoint's tensors to a safetensors file, which that library cannot."""

import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from overspill._base.errors import ArgumentError
from overspill.state.checkpoint.folder import DAMAGED, MANIFEST, PAGES, CheckpointFolder
from overspill.state.checkpoint.manifest import Manifest
from overspill.state.checkpoint.reader import PageReader
from overspill.state.job.schema import RANDOM, ItemSpec

NamedSpecs = list[tuple[str, ItemSpec]]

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


def export(folder: CheckpointFolder, number: int | None, to: Path, only: str | None) -> NamedSpecs:
    """Write all items, or those of the key `only` without that prefix, and return them.

    A tied weight is written under each of its names, and a model alone without its gradients, so
    that the file is the model's `state_dict`.
    """
    manifest = folder.open(number)
    entries = {key: entry for key, entry in manifest.schema.items() if entry.kind != RANDOM}
    if only is not None and only not in entries:
        raise ArgumentError(f"It holds no {only!r}, but only {', '.join(map(repr, entries))}.")
    if not _may_replace(folder, to):
        raise ArgumentError(f"Cannot write to {to}. Name a file such as state.safetensors.")
    named: NamedSpecs = []
    for entry in entries.values() if only is None else [entries[only]]:
        for part in entry.parts[:1] if only is not None and entry.kind == "model" else entry.parts:
            specs = {spec.name: spec for spec in part.items}
            named += [*specs.items(), *((alias, specs[n]) for alias, n in part.aliases.items())]
    # The widest dtypes go first, so that every tensor is aligned.
    named.sort(key=lambda each: -each[1].itemsize if each[1].dtype_name in _DTYPES else -1)
    unfinished = to.with_name(f".{to.name[:100]}.{os.getpid()}")
    try:
        with unfinished.open("wb") as file:
            file.write(_header(named, f"{only}." if only else ""))
            file.writelines(_data(folder, manifest, named))
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(to)
    except OSError as error:
        raise ArgumentError(f"Cannot write to {to}: {error.strerror}. Name another.") from None
    finally:
        if os.path.lexists(unfinished):
            unfinished.unlink()
    return named


def _may_replace(folder: CheckpointFolder, to: Path) -> bool:
    """Return false for a device, a folder, or a file of the checkpoints under any name."""
    if CheckpointFolder(to).named is not None or (to.exists() and not to.is_file()):
        return False
    kinds = (MANIFEST, PAGES, DAMAGED)
    own = [folder.file(n, kind) for kind in kinds for n in folder.numbers(kind)]
    return os.path.realpath(to) not in map(os.path.realpath, [*own, folder.path / "lock"])


def _header(named: NamedSpecs, prefix: str) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for full_name, spec in named:
        if (name := full_name.removeprefix(prefix)) in header:
            raise ArgumentError(f"Safetensors cannot hold a tensor named {name!r}. Rename it.")
        dtype, shape = _DTYPES.get(spec.dtype_name), spec.unpermuted_shape
        if dtype is None:  # It is written as bytes, along one more axis.
            dtype, shape = "U8", (*shape, spec.itemsize)
        start, end = end, end + spec.nbytes
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _data(folder: CheckpointFolder, manifest: Manifest, named: NamedSpecs) -> Iterator[memoryview]:
    reader = PageReader(folder, manifest)
    with folder.reporting_damage(manifest.number):
        for _, spec in named:
            if spec.axes and spec.nbytes:
                saved = reader.contents(spec.name).view(f"V{spec.itemsize}").reshape(spec.shape)
                yield saved.transpose(np.argsort(spec.axes)).ravel().view(np.uint8).data
            else:
                for pages in reader.stream(manifest.pages[spec.name]):
                    yield from (page.data for page in pages)
