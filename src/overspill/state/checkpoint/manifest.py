"""A checkpoint's outline, and each page's digest and place. docs/checkpoints.md has the format."""

from __future__ import annotations

import hashlib
import json
import os
import struct
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from overspill._base.errors import CheckpointError
from overspill.memory.hashing import DIGEST_WORDS, PAGE, SEED_BYTES, spans_of
from overspill.state.job import schema as outlines
from overspill.state.job.ledger import divided
from overspill.state.job.schema import MalformedError, Outline, Spec, is_count, require

VERSION = 1
MAGIC = b"OVSPCKPT"
DIGEST, FILE, OFFSET = slice(DIGEST_WORDS), DIGEST_WORDS, DIGEST_WORDS + 1
COLUMNS = DIGEST_WORDS + 2
ALIGNMENT = 4096
"""Of a page in its file."""

Rows = NDArray[np.uint64]

_HEAD = struct.Struct("<8sIIQ")
_CHECKSUM_BYTES = 32
_LONGEST_TEXT, _MOST_PAGES, _LAST_SECOND = 1 << 28, 1 << 25, 1 << 37


class NewerError(CheckpointError):
    pass


@dataclass
class Manifest:
    number: int
    time: int
    seed: bytes
    outline: Outline
    table: Rows

    @cached_property
    def specs(self) -> list[Spec]:
        return outlines.specs_in(self.outline.values())

    @cached_property
    def rows(self) -> dict[str, Rows]:
        return divided(self.table, self.specs)

    @cached_property
    def sizes(self) -> NDArray[np.uint64]:
        """Of each row's page."""
        return spans_of([(0, spec.nbytes) for spec in self.specs])[:, 1]

    @property
    def total_bytes(self) -> int:
        return int(self.sizes.sum())

    @property
    def written_bytes(self) -> int:
        return int(self.sizes[self.table[:, FILE] == self.number].sum())

    def extents(self) -> dict[int, int]:
        """How long each file of pages must be."""
        files, which = np.unique(self.table[:, FILE], return_inverse=True)
        ends = np.zeros(len(files), np.uint64)
        np.maximum.at(ends, which, self.table[:, OFFSET] + self.sizes)
        return dict(zip(files.tolist(), ends.tolist(), strict=True))

    def encode(self) -> bytes:
        fields = {"number": self.number, "time": self.time, "seed": self.seed.hex()}
        text = json.dumps(fields | {"state": outlines.to_json(self.outline)}).encode()
        if len(text) > _LONGEST_TEXT or len(self.table) > _MOST_PAGES:
            raise CheckpointError(
                "A checkpoint holds at most 256 MiB of plain values and 8 TiB of tensors. Make "
                "long lists into arrays, or divide the state."
            )
        body = _HEAD.pack(MAGIC, VERSION, len(text), len(self.table)) + text + self.table.tobytes()
        return body + hashlib.sha256(body).digest()


def read(path: Path, number: int) -> Manifest:
    """It raises `MalformedError` if it is damaged."""
    with path.open("rb") as file:
        head, size = file.read(_HEAD.size), os.fstat(file.fileno()).st_size
        if head[: len(MAGIC)] != MAGIC[: len(head)]:
            raise MalformedError("it is no manifest of Overspill's")
        if len(head) < _HEAD.size:
            raise MalformedError(f"it is cut off after {size} bytes")
        _, version, text_bytes, pages = _HEAD.unpack(head)
        if version != VERSION and not _matches_checksum(file, size):
            raise MalformedError("it does not match its checksum")
        if version > VERSION:
            raise NewerError(
                f"{path} has format version {version}, and this Overspill reads up to {VERSION}. "
                "Upgrade Overspill."
            )
        require(version and text_bytes <= _LONGEST_TEXT and pages <= _MOST_PAGES, "its header")
        if size != (due := _HEAD.size + text_bytes + 8 * COLUMNS * pages + _CHECKSUM_BYTES):
            state = "is cut off after" if size < due else "has"
            raise MalformedError(f"it {state} {size:,} bytes, and should have {due:,}")
        text, table = file.read(text_bytes), file.read(8 * COLUMNS * pages)
        if hashlib.sha256(head + text + table).digest() != file.read():
            raise MalformedError("it does not match its checksum")
    return _decode(text, np.frombuffer(table, np.uint64).reshape(pages, COLUMNS), number)


def _matches_checksum(file: BinaryIO, size: int) -> bool:
    """Every version ends in one, so that damage is not taken for a newer version."""
    digest, body = hashlib.sha256(), size - _CHECKSUM_BYTES
    file.seek(0)
    for start in range(0, body, PAGE):
        digest.update(file.read(min(PAGE, body - start)))
    return digest.digest() == file.read(_CHECKSUM_BYTES)


def _decode(text: bytes, table: Rows, number: int) -> Manifest:
    try:
        fields = json.loads(text)
        seed, state = bytes.fromhex(fields["seed"]), outlines.from_json(fields["state"])
        manifest = Manifest(fields["number"], fields["time"], seed, state, table)
    except (KeyError, RecursionError, TypeError, ValueError):
        raise MalformedError("its fields cannot be read") from None
    if manifest.number != number:
        raise MalformedError(f"it was written as number {manifest.number!r:.20}, and renamed")
    require(is_count(manifest.time, _LAST_SECOND) and len(seed) == SEED_BYTES, "its fields")
    require(sum(spec.pages for spec in manifest.specs) == len(table), "its count of pages")
    files, offsets = table[:, FILE], table[:, OFFSET]
    is_placed = (files <= number).all() and (offsets < _MOST_PAGES * PAGE).all()
    # With no two pages in one place, the files' sizes bound what restoring allocates.
    order = np.lexsort((offsets, files))
    files, starts, ends = files[order], offsets[order], (offsets + manifest.sizes)[order]
    is_apart = ((files[1:] != files[:-1]) | (starts[1:] >= ends[:-1])).all()
    require(is_placed and is_apart, "its pages' places")
    return manifest
