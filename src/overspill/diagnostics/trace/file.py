"""This module reads and writes trace files, in Chrome's JSON format as docs/tracing.md gives it.

msgspec checks every value, but `json` parses the text, because a command or a name that was not
UTF-8 is stored with lone surrogates, which msgspec's parser refuses.
"""

import gc
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from math import floor
from operator import itemgetter
from os import PathLike
from pathlib import Path
from typing import Any, TextIO

import msgspec
from msgspec import convert
from msgspec.structs import replace

from overspill._base.errors import ArgumentError
from overspill._base.sizes import MIB, format_size
from overspill.diagnostics.trace import model
from overspill.diagnostics.trace.model import Count, SpaceTrace, Trace, TracedBuffer, TraceEvent
from overspill.memory.tracing import NameKind

VERSION = 1
LARGEST_FILE = 512 * MIB
_MARK = "overspill_trace"
_HEAD_BYTES = 1024
_REMEDY = "Record one with `overspill run --trace FILE` or `overspill generate --trace FILE`."
_THREADS_PER_TRACK = 1000
_FLAGS_TO_TEXT = {how: str(how.name).lower().replace("|", "+") for how in model.ALL_FLAGS}
_TEXT_TO_FLAGS = {text: how for how, text in _FLAGS_TO_TEXT.items()}
_RANGE = ("buffer", "offset", "size")
_TRACKS = {
    "use": ("Uses", "uses", (*_RANGE, "how", "spilled")),
    "stall": ("Stalls", "stalls", _RANGE),
    "fetch": ("Fetches", "fetches", (*_RANGE, "crossed")),
    "send": ("Sends", "sends", (*_RANGE, "crossed")),
    "pause": ("Pauses", "pauses", ()),
    "move": ("Moves", "moves", (*_RANGE, "tier", "copied")),
    "birth": ("New pages", "births", (*_RANGE, "tier", "copied")),
}
"""Each `cat` has a title, a list in `SpaceTrace`, and the fields of `TraceEvent` in its `args`."""
_ARGS_OF = {cat: itemgetter(*keys) for cat, (_, _, keys) in _TRACKS.items() if keys}
_SLICE_FIELDS = itemgetter("pid", "cat", "ts", "dur", "name")
_BAD_VALUE = (ValueError, OverflowError, msgspec.ValidationError)
_BAD_STRUCTURE = (LookupError, TypeError, AttributeError, RecursionError)
_REMEMBERED_SLICES = 1 << 16


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector, which would walk a million events again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def is_trace(path: Path) -> bool:
    """Return whether the file starts as a trace. A pipe never does, since looking consumes it."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _has_mark(file.read(_HEAD_BYTES))
    return False


def read(path: str | PathLike[str]) -> Trace:
    reader = _TraceReader(Path(path))
    try:
        json.loads(_read_text(reader.path), object_hook=reader.add)
    except ArgumentError:
        raise
    except json.JSONDecodeError as error:
        raise ArgumentError(
            f"The trace {path} is cut short or damaged at line {error.lineno}. Copy it again, or "
            "record it again."
        ) from None
    except (*_BAD_VALUE, *_BAD_STRUCTURE) as error:
        problem = error if isinstance(error, _BAD_VALUE) else "a field is missing or malformed"
        raise ArgumentError(
            f"The trace {path} is damaged at event {reader.count}: {problem}. Record it again."
        ) from None
    if reader.header is None:
        raise ArgumentError(f"{path} is not a trace by Overspill. {_REMEDY}")
    for space in reader.spaces.values():
        space.sort()
    return replace(reader.header, spaces=list(reader.spaces.values()))


def dump(trace: Trace, file: TextIO) -> None:
    header = {"version": VERSION, "truncated": trace.truncated, "command": trace.command}
    file.write('{"traceEvents":[\n' + _metadata(_MARK, 0, header))
    for pid, space in enumerate(trace.spaces, 1):
        for lines in (_descriptions, _counters, _slices):
            file.writelines(",\n" + line for line in lines(space, pid))
    file.write("\n]}\n")


def _has_mark(head: bytes) -> bool:
    """Return whether the header is there. NULs are skipped, since wide encodings pad with them."""
    return f'"{_MARK}"'.encode() in head.replace(b"\0", b"")


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            if head.startswith((b"\x1f\x8b", b"PK\x03\x04")):
                raise ArgumentError(f"{path} is compressed. Unpack it first.")
            if not _has_mark(head):
                what = "not a trace by Overspill" if head else "empty"
                raise ArgumentError(f"{path} is {what}. {_REMEDY}")
            size = path.stat().st_size or LARGEST_FILE  # A pipe has no size, and may never end.
            if file.seekable():  # Reading the head again saves copying all the rest.
                file.seek(0)
                head = b""
            if size <= LARGEST_FILE and len(data := head + file.read(size + 1)) <= LARGEST_FILE:
                return data.decode(json.detect_encoding(data), "replace")
    except OSError as error:
        raise ArgumentError(f"Cannot read the trace {path}: {error.strerror}. {_REMEDY}") from None
    raise ArgumentError(
        f"The trace {path} is larger than {format_size(LARGEST_FILE)}, the most that is read. "
        "Give it as it was written, or record a shorter run."
    )


class _TraceReader:
    """A _TraceReader takes events as they are parsed, so that a million dicts never pile up."""

    def __init__(self, path: Path) -> None:
        self.path, self.count = path, 0
        self.header: Trace | None = None
        self.spaces: dict[int, SpaceTrace] = {}
        self._slice = lru_cache(_REMEMBERED_SLICES)(self._checked_slice)

    def add(self, event: dict[str, Any]) -> dict[str, Any] | None:
        """Take one JSON object. Most slices repeat an earlier one, so only their times are new."""
        if "ph" not in event:
            return event
        self.count += 1
        if event["ph"] == "X":
            pid, cat, start, duration, name = _SLICE_FIELDS(event)
            values = _ARGS_OF[cat](event["args"]) if cat in _ARGS_OF else ()
            track, untimed = self._slice(pid, cat, name, values)
            track.append(replace(untimed, time_ns=_to_ns(start), duration_ns=_to_ns(duration)))
        elif event["ph"] == "M":
            self._add_metadata(event["name"], event["pid"], event["args"])
        return None

    def _checked_slice(self, pid: int, cat: str, name: str, values: Any) -> tuple[Any, TraceEvent]:
        """Return a slice's track, and its event without the times."""
        space, (_, attribute, keys) = self.spaces[pid], _TRACKS[cat]
        fields = dict(zip(keys, values, strict=True), name=sys.intern(name))
        fields["how"] = _TEXT_TO_FLAGS[fields.get("how", "read")]
        event = convert(fields, TraceEvent)
        if keys and event.offset + event.size > space.buffers[event.buffer].size:
            raise ValueError("its range lies outside its buffer")
        return getattr(space, attribute), event

    def _add_metadata(self, name: str, pid: int, args: dict[str, Any]) -> None:
        if name == _MARK:
            if convert(args["version"], Count) > VERSION:
                raise ArgumentError(
                    f"The trace {self.path} has format {args['version']}, and this Overspill "
                    f"reads up to {VERSION}. Upgrade Overspill, or record it again with this one."
                )
            self.header = convert(args | {"spaces": []}, Trace)
        elif name == "overspill_space":
            fields = {key: args[key] for key in ("process", "device", "budget")}
            fields["budgets"] = [(_to_ns(time), size) for time, size in args["budgets"]]
            self.spaces[pid] = convert(fields, SpaceTrace)
        elif name == "overspill_name":
            text, size = convert((args["name"], args["size"]), tuple[str, Count])
            self.spaces[pid].names[text] = NameKind[args["kind"].upper()], size
        elif name == "overspill_buffer":
            args["address"], args["born_ns"] = int(args["address"], 16), _to_ns(args["born"])
            args["freed_ns"] = None if args["freed"] is None else _to_ns(args["freed"])
            self.spaces[pid].buffers.append(convert(args, TracedBuffer))


def _to_ns(microseconds: float) -> int:
    if not 0.0 <= microseconds < 2.0**64:
        raise ValueError("a time is negative, too large or no number")
    return floor(microseconds * 1000.0 + 0.5)


def _metadata(name: str, pid: int, args: object, tid: int = 0) -> str:
    event = {"ph": "M", "name": name, "pid": pid, "tid": tid, "args": args}
    return json.dumps(event, separators=(",", ":"))


def _descriptions(space: SpaceTrace, pid: int) -> Iterator[str]:
    yield _metadata("process_name", pid, {"name": space.title})
    budgets = [(time_ns / 1000, size) for time_ns, size in space.budgets]
    about = {"process": space.process, "device": space.device, "budget": space.budget}
    yield _metadata("overspill_space", pid, about | {"budgets": budgets})
    for buffer in space.buffers:
        address, freed = hex(buffer.address), buffer.freed_ns  # JavaScript would round a number.
        sizes = {"size": buffer.size, "page_size": buffer.page_size}
        life = {"born": buffer.born_ns / 1000, "freed": None if freed is None else freed / 1000}
        args = {"name": buffer.name, "address": address, **sizes, **life}
        yield _metadata("overspill_buffer", pid, args)
    for name, (kind, size) in space.names.items():
        args = {"name": name, "kind": kind.name.lower(), "size": size}
        yield _metadata("overspill_name", pid, args)


def _counters(space: SpaceTrace, pid: int) -> Iterator[str]:
    start = f'{{"ph":"C","name":"MiB","pid":{pid},"ts":'
    for time_ns, resident, spilled in space.residency():
        values = f'"resident":{resident // MIB},"spilled":{spilled // MIB}'
        yield f'{start}{time_ns / 1000},"args":{{{values}}}}}'
    for time_ns, size in space.budgets:
        if size is not None:
            yield f'{start}{time_ns / 1000},"args":{{"budget":{size // MIB}}}}}'


def _slices(space: SpaceTrace, pid: int) -> Iterator[str]:
    """Yield every track. Slices that overlap get threads of their own, or a viewer drops them."""
    quoted = cache(json.dumps)
    for number, (category, (title, attribute, keys)) in enumerate(_TRACKS.items(), 1):
        ends: list[int] = []
        for event in getattr(space, attribute):
            time, thread = event.time_ns, 0
            while thread < len(ends) and ends[thread] > time and thread < _THREADS_PER_TRACK - 1:
                thread += 1
            tid = (pid * 10 + number) * _THREADS_PER_TRACK + thread
            if thread == len(ends):
                ends.append(0)
                yield _metadata("thread_name", pid, {"name": title}, tid)
                yield _metadata("thread_sort_index", pid, {"sort_index": tid}, tid)
            ends[thread] = time + event.duration_ns
            args = {key: getattr(event, key) for key in keys}
            if category == "use":
                args["how"] = _FLAGS_TO_TEXT[event.how]
            tail = ',"args":' + msgspec.json.encode(args).decode() if args else ""
            yield (
                f'{{"ph":"X","cat":"{category}","pid":{pid},"tid":{tid},"ts":{time / 1000},'
                f'"dur":{event.duration_ns / 1000},"name":{quoted(event.name)}{tail}}}'
            )
