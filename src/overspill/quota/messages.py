"""This module defines the daemon's messages, one JSON object a line, as docs/daemon.md describes.

The standard library reads and writes the JSON, since msgspec refuses the lone surrogates that
stand for a program's name that is not UTF-8. msgspec checks the types.
"""

import json
from typing import Annotated, Any, get_args

import msgspec

from overspill._base.errors import ArgumentError, NoRoomError, OverspillError, UnsupportedError
from overspill.policy.quotas.lease import UNLIMITED, Grant, QuotaUsage

VERSION = 1

Count = Annotated[int, msgspec.Meta(ge=0, le=UNLIMITED)]


class ProtocolError(OverspillError):
    """A message is malformed, or is not allowed at this point."""


class JoinRequest(msgspec.Struct, tag="join"):
    name: str | None = None
    program: str = "tenant"  # The daemon makes a name from this if none is given.
    quota: str | None = None
    devices: list[str] | None = None  # Any of these will do. None means any GPU.
    has_gate: bool = True
    waits: bool = False
    host_limit: Count = UNLIMITED


class RejoinRequest(msgspec.Struct, tag="rejoin"):
    name: str
    device: str
    quota: Count
    has_gate: bool
    host_limit: Count
    is_suspended: bool
    usage: QuotaUsage


class UsageReport(msgspec.Struct, tag="report"):
    usage: QuotaUsage
    pids: list[Count]
    has_started: bool
    is_silent: bool


class StatusRequest(msgspec.Struct, tag="status"):
    pass


class SuspendRequest(msgspec.Struct, tag="suspend"):
    name: str


class ResumeRequest(msgspec.Struct, tag="resume"):
    name: str


class ResizeRequest(msgspec.Struct, tag="resize"):
    name: str
    quota: str


class AdmittedReply(msgspec.Struct, tag="admitted"):
    name: str
    device: str
    pool: Count
    quota: Count


class QueuedReply(msgspec.Struct, tag="queued"):
    message: str


class GrantReply(msgspec.Struct, tag="offer", rename={"grant": "terms"}):
    grant: Grant
    quota: Count  # The tenant rejoins with this whole quota, even if this daemon has cut it.
    is_suspended: bool


class DoneReply(msgspec.Struct, tag="done"):
    message: str


class StatusReply(msgspec.Struct, tag="overview"):
    status: dict[str, Any]


class ErrorReply(msgspec.Struct, tag="error"):
    kind: str
    message: str

    @classmethod
    def of(cls, error: OverspillError) -> "ErrorReply":
        kind = next(name for name, kind in _ERRORS.items() if isinstance(error, kind))
        return cls(kind, str(error))

    def exception(self) -> OverspillError:
        return _ERRORS.get(self.kind, OverspillError)(self.message)


ChangeRequest = SuspendRequest | ResumeRequest | ResizeRequest
Request = JoinRequest | RejoinRequest | UsageReport | StatusRequest | ChangeRequest
Reply = AdmittedReply | QueuedReply | GrantReply | DoneReply | StatusReply | ErrorReply
REQUESTS, REPLIES = (
    {kind.__struct_config__.tag: kind for kind in get_args(union)} for union in (Request, Reply)
)

_ERRORS: dict[str, type[OverspillError]] = {
    "argument": ArgumentError,
    "no_room": NoRoomError,
    "protocol": ProtocolError,
    "unsupported": UnsupportedError,
    "refused": OverspillError,
}
# msgspec takes a named tuple for an array, but on the wire these two are objects.
_TUPLE_SCHEMAS = {
    key: msgspec.defstruct(key, [(n, Count, v) for n, v in empty._asdict().items()], rename=names)
    for key, empty, names in (
        ("usage", QuotaUsage(), {}),
        ("terms", Grant(), {"yielded": "pledged"}),
    )
}


def encode(message: Request | Reply) -> bytes:
    fields = {"version": VERSION, **msgspec.to_builtins(message)}
    for key in _TUPLE_SCHEMAS.keys() & fields.keys():
        fields[key] = msgspec.to_builtins(_TUPLE_SCHEMAS[key](*fields[key]))
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes, kinds: dict[str, Any]) -> Any:
    """Return one of `REQUESTS` or `REPLIES`. Unknown keys are ignored, so releases can add some."""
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
    if not isinstance(tag := fields.get("type"), str) or tag not in kinds:
        raise ProtocolError(f"A message's type must be one of {', '.join(kinds)}.")
    try:
        for key in _TUPLE_SCHEMAS.keys() & fields.keys() & set(kinds[tag].__struct_encode_fields__):
            fields[key] = msgspec.structs.astuple(msgspec.convert(fields[key], _TUPLE_SCHEMAS[key]))
        return msgspec.convert(fields, kinds[tag])
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ProtocolError(f"The message {tag} is malformed: {error}.") from None
