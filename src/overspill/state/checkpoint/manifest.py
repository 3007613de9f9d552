"""A manifest has a checkpoint's schema, and each page's digest and place in the page files.

docs/checkpoints.md gives the format.
"""

import hashlib
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import numpy as np
from msgspec import Meta, Struct

from overspill._base.errors import CheckpointError
from overspill.memory.hashing import DIGEST_WORDS, PAGE, page_count, spans_of
from overspill.state.job import schema
from overspill.state.job.pages import PageTable, Rows
from overspill.state.job.schema import HexSeed, ItemSpec, MalformedError, Schema, expect

VERSION = 1
MAGIC = b"OVSPCKPT"
ALIGNMENT = 4096  # A page starts at a multiple of this in its file.
# These are the columns of a page's row. The size is not stored, because the schema implies it.
DIGEST, FILE, OFFSET, SIZE = slice(DIGEST_WORDS), DIGEST_WORDS, DIGEST_WORDS + 1, DIGEST_WORDS + 2

_HEADER = struct.Struct("<8sIIQ")
_CHECKSUM_BYTES = 32
_MAX_TEXT_BYTES, _MAX_PAGES = 1 << 28, 1 << 25


class NewerFormatError(CheckpointError):
    """A later release of Overspill wrote the checkpoint."""


class _ManifestText(Struct):
    number: int
    time: Annotated[int, Meta(ge=0, le=1 << 37)]
    seed: HexSeed
    state: Schema


class Manifest(NamedTuple):
    number: int
    time: int
    seed: bytes
    schema: Schema
    pages: PageTable

    @property
    def total_bytes(self) -> int:
        return int(self.pages.rows[:, SIZE].sum())

    @property
    def written_bytes(self) -> int:
        return int(self.pages.rows[self.pages.rows[:, FILE] == self.number, SIZE].sum())

    def file_sizes(self) -> dict[int, int]:
        """Return the least size that each of its page files must have."""
        rows = self.pages.rows
        files, which = np.unique(rows[:, FILE], return_inverse=True)
        ends = np.zeros(len(files), np.uint64)
        np.maximum.at(ends, which, rows[:, OFFSET] + rows[:, SIZE])
        return dict(zip(files.tolist(), ends.tolist(), strict=True))

    def encode(self) -> bytes:
        text = schema.to_json(_ManifestText(self.number, self.time, self.seed.hex(), self.schema))
        table = self.pages.rows[:, :SIZE]
        if len(text) > _MAX_TEXT_BYTES or len(table) > _MAX_PAGES:
            raise CheckpointError(
                "A checkpoint holds at most 256 MiB of plain values and 8 TiB of tensors. Make "
                "long lists into arrays, or divide the state."
            )
        body = _HEADER.pack(MAGIC, VERSION, len(text), len(table)) + text + table.tobytes()
        return body + hashlib.sha256(body).digest()

    @classmethod
    def read(cls, path: Path, number: int) -> Self:
        """Read a manifest, and raise `MalformedError` if it is damaged."""
        with path.open("rb") as file:
            if not MAGIC.startswith(start := file.read(len(MAGIC))):
                raise MalformedError("it is no manifest of Overspill's")
            data = start + file.read()
        if len(data) < _HEADER.size:
            raise MalformedError(f"it is cut off after {len(data)} bytes")
        _, version, text_bytes, pages = _HEADER.unpack_from(data)
        due = _HEADER.size + text_bytes + 8 * SIZE * pages + _CHECKSUM_BYTES
        if version == VERSION and len(data) != due:
            state = "is cut off after" if len(data) < due else "has"
            raise MalformedError(f"it {state} {len(data):,} bytes, and should have {due:,}")
        # Every version ends in this checksum, so that damage is not taken for a newer version.
        if hashlib.sha256(data[:-_CHECKSUM_BYTES]).digest() != data[-_CHECKSUM_BYTES:]:
            raise MalformedError("it does not match its checksum")
        if version > VERSION:
            raise NewerFormatError(
                f"{path} has format version {version}, and this Overspill reads up to {VERSION}. "
                "Upgrade Overspill."
            )
        expect(version and text_bytes <= _MAX_TEXT_BYTES and pages <= _MAX_PAGES, "its header")
        text = schema.from_json(data[_HEADER.size : _HEADER.size + text_bytes], _ManifestText)
        if text.number != number:
            raise MalformedError(f"it was written as number {text.number!r:.20}, and renamed")
        specs = schema.specs_in(schema.validated(text.state))
        expect(sum(page_count(spec.nbytes) for spec in specs) == pages, "its count of pages")
        stored = np.frombuffer(data, np.uint64, SIZE * pages, _HEADER.size + text_bytes)
        table = page_table(specs, stored.reshape(pages, SIZE))
        # With no two pages in one place, the files' sizes bound what restoring allocates.
        files, starts, sizes = in_disk_order(table.rows)[:, FILE:].T
        is_apart = (files[1:] != files[:-1]) | (starts[1:] >= starts[:-1] + sizes[:-1])
        is_in_range = (files <= number) & (starts < _MAX_PAGES * PAGE)
        expect(is_apart.all() and is_in_range.all(), "its pages' places")
        return cls(number, text.time, bytes.fromhex(text.seed), text.state, table)


def page_table(specs: Sequence[ItemSpec], *columns: Rows) -> PageTable:
    """Return a manifest's table, given all of its columns but the size."""
    sizes = spans_of([(0, spec.nbytes) for spec in specs])[:, 1]
    return PageTable(specs, np.column_stack((*columns, sizes)))


def in_disk_order(rows: Rows) -> Rows:
    return rows[np.lexsort((rows[:, OFFSET], rows[:, FILE]))]
