"""The records that `native/core/trace.c` writes."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from overspill._base.sizes import MIB
from overspill.memory.tracing import LONGEST_NAME, Happening

LARGEST = 64 * MIB
HEAD = struct.Struct("=7Q2IQ")
"""An `ovs_record`."""


class Record(NamedTuple):
    what: int
    address: int
    size: int
    value: int
    start_ns: int
    duration_ns: int
    space: int
    process: int
    name: str


class TornError(ValueError):
    """A full disk took only a part of a record, so nothing after it can be read."""


def records(data: bytes) -> Iterator[Record]:
    at, kinds = 0, len(Happening)
    while at < len(data):
        if at + HEAD.size > len(data):
            raise TornError
        head = HEAD.unpack_from(data, at)
        length, at = head[-1], at + HEAD.size
        if head[0] >= kinds or length > LONGEST_NAME or at + length > len(data):
            raise TornError
        name = data[at : at + length].decode(errors="ignore") if length else ""
        at += length
        yield Record._make((*head[:8], name))
