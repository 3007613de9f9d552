"""The daemon's protocol: one JSON object a line. docs/daemon.md describes each message."""

from __future__ import annotations

import dataclasses
import functools
import json
import types
import typing
from dataclasses import dataclass
from typing import Any

from overspill._base.errors import ArgumentError, NoRoomError, OverspillError, UnsupportedError
from overspill.policy.quotas.lease import UNLIMITED, Terms, Usage

VERSION = 1
LONGEST_REQUEST = 8192
LONGEST_REPLY = 1 << 24
LONGEST_NAME = 128
MOST_PIDS = 64
CPU = "cpu"


class ProtocolError(OverspillError):
    pass


@dataclass(frozen=True, slots=True)
class Join:
    name: str | None = None
    program: str = "tenant"
    """To make a name from."""
    quota: str | None = None
    devices: list[str] | None = None
    """Any of these, or else any GPU."""
    has_gate: bool = True
    waits: bool = False
    host_limit: int = UNLIMITED


@dataclass(frozen=True, slots=True)
class Rejoin:
    name: str
    device: str
    quota: int
    has_gate: bool
    host_limit: int
    is_suspended: bool
    usage: Usage


@dataclass(frozen=True, slots=True)
class Report:
    usage: Usage
    pids: list[int]
    has_started: bool
    is_silent: bool


@dataclass(frozen=True, slots=True)
class Status:
    pass


@dataclass(frozen=True, slots=True)
class Suspend:
    name: str


@dataclass(frozen=True, slots=True)
class Resume:
    name: str


@dataclass(frozen=True, slots=True)
class Resize:
    name: str
    quota: str


@dataclass(frozen=True, slots=True)
class Admitted:
    name: str
    device: str
    pool: int
    quota: int


@dataclass(frozen=True, slots=True)
class Queued:
    message: str


@dataclass(frozen=True, slots=True)
class Offer:
    terms: Terms
    quota: int
    """To rejoin with: all of it, even if this daemon has cut it."""
    is_suspended: bool


@dataclass(frozen=True, slots=True)
class Done:
    message: str


@dataclass(frozen=True, slots=True)
class Overview:
    status: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Error:
    kind: str
    message: str

    @classmethod
    def of(cls, error: OverspillError) -> Error:
        kind = next(name for name, kind in _ERRORS.items() if isinstance(error, kind))
        return cls(kind, str(error))

    def exception(self) -> OverspillError:
        return _ERRORS.get(self.kind, OverspillError)(self.message)


_ERRORS: dict[str, type[OverspillError]] = {
    "argument": ArgumentError,
    "no_room": NoRoomError,
    "protocol": ProtocolError,
    "unsupported": UnsupportedError,
    "refused": OverspillError,
}

Request = Join | Rejoin | Report | Status | Suspend | Resume | Resize
Reply = Admitted | Queued | Offer | Done | Overview | Error

_REQUESTS, _REPLIES = (
    {kind.__name__.lower(): kind for kind in typing.get_args(union)} for union in (Request, Reply)
)
_RECORDS = {*_REQUESTS.values(), *_REPLIES.values(), Usage, Terms}
_fields_of = functools.cache(typing.get_type_hints)


def encode(message: Request | Reply) -> bytes:
    fields = {"version": VERSION, "type": type(message).__name__.lower()}
    for field in dataclasses.fields(message):
        value = getattr(message, field.name)
        fields[field.name] = value._asdict() if isinstance(value, Usage | Terms) else value
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def decode_request(line: bytes) -> Request:
    return typing.cast(Request, _decode(line, _REQUESTS))


def decode_reply(line: bytes) -> Reply:
    return typing.cast(Reply, _decode(line, _REPLIES))


def _decode(line: bytes, kinds: dict[str, type]) -> object:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ProtocolError("A message must be one JSON object on one line. This is not.")
    if (version := fields.get("version")) != VERSION or type(version) is not int:
        raise ProtocolError(
            f"One side speaks version {VERSION} of the daemon's protocol, and the other "
            f"{version!r:.20}. Use the same release of Overspill for both."
        )
    if not isinstance(name := fields.get("type"), str) or name not in kinds:
        raise ProtocolError(f"A message's type must be one of {', '.join(kinds)}.")
    return _checked(fields, kinds[name], name)


def _checked(value: object, kind: Any, path: str) -> Any:
    """Unknown keys are passed over, so that a later release can add some."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _checked(value, arguments[0], path)
    if origin is list and isinstance(value, list):
        return [_checked(item, arguments[0], path) for item in value]
    if kind in _RECORDS and isinstance(value, dict):
        fields = _fields_of(kind)
        known = {n: _checked(value[n], k, f"{path}.{n}") for n, k in fields.items() if n in value}
        try:
            return kind(**known)
        except TypeError:
            missing = ", ".join(name for name in fields if name not in known)
            raise ProtocolError(f"The message {path} lacks {missing}.") from None
    if type(value) is (origin or kind) and (type(value) is not int or 0 <= value <= UNLIMITED):
        return value
    raise ProtocolError(f"In a message, {path} is of the wrong type, or out of range.")


def check_name(name: str) -> str:
    if not 0 < len(name) <= LONGEST_NAME or not name.strip():
        raise ArgumentError(f"A tenant's name must have 1 to {LONGEST_NAME} characters to show.")
    if any("\ud800" <= char <= "\udfff" or char == "\0" for char in name):
        raise ArgumentError(f"The name {name!r} is not text. Write it in UTF-8.")
    return name
