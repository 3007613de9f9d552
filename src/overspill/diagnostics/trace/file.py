"""The trace file: Chrome's JSON trace format, as `docs/tracing.md` describes it."""

import gc
import json
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any, TextIO, TypeVar

from overspill._base.errors import ArgumentError
from overspill._base.sizes import MIB, format_size
from overspill.diagnostics.trace.model import (
    EVERY_HOW,
    Budget,
    Buffer,
    Kind,
    Move,
    Pause,
    Space,
    Stall,
    Tier,
    Trace,
    Transfer,
    Use,
)
from overspill.diagnostics.trace.residency import levels

VERSION = 1
LARGEST_FILE = 512 * MIB
_MARK = "overspill_trace"
_HEAD_BYTES = 1024
_AGAIN = "Record one with `overspill run --trace FILE` or `overspill generate --trace FILE`."
_BEYOND = 1 << 64
_BEYOND_AS_FLOAT = float(_BEYOND)  # comparing a float with so large an integer is slow
_NUMBERS = (float, int)
_NOT_WHOLE = "a count is negative, too large or no whole number"
_LANES_PER_TRACK = 1000
_HOW_TO_TEXT = {
    how: "+".join(str(flag.name).lower() for flag in how) or "read" for how in EVERY_HOW
}
_TEXT_TO_HOW = {text: how for how, text in _HOW_TO_TEXT.items()}
_TIERS = {tier.value: tier for tier in Tier}

_Event = TypeVar("_Event", Use, Move, Transfer, Stall, Pause)
_Json = dict[str, Any]


class TraceError(ArgumentError):
    """A file cannot be read as a trace."""


def is_trace(path: str | PathLike[str]) -> bool:
    """By its first bytes. A pipe is never taken for one, since looking would use them up."""
    try:
        if not Path(path).is_file():
            return False
        with Path(path).open("rb") as file:
            return _has_mark(file.read(_HEAD_BYTES))
    except OSError:
        return False


def read(path: str | PathLike[str]) -> Trace:
    reader = _Reader(path)
    try:
        with many_objects():
            json.loads(_contents(path), object_hook=reader.take)
    except TraceError:
        raise
    except json.JSONDecodeError as error:
        raise TraceError(
            f"The trace {path} is cut short or damaged at line {error.lineno}. Copy it again, or "
            "record it again."
        ) from None
    except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        problem = "something is missing or unknown" if isinstance(error, LookupError) else error
        raise TraceError(
            f"The trace {path} is damaged at event {reader.count}: {problem}. Record it again."
        ) from None
    return reader.finish()


def write(trace: Trace, path: str | PathLike[str]) -> None:
    with Path(path).open("w", encoding="ascii") as file:
        dump(trace, file)


def dump(trace: Trace, file: TextIO) -> None:
    about = {"version": VERSION, "truncated": trace.truncated, "command": trace.command}
    file.write('{"traceEvents":[\n' + _metadata(_MARK, 0, 0, about))
    for pid, space in enumerate(trace.spaces, 1):
        file.writelines(",\n" + line for line in _lines(space, pid))
    file.write("\n]}\n")


@contextmanager
def many_objects() -> Iterator[None]:
    """The collector would otherwise walk a million events again and again, as they are made."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _has_mark(head: bytes) -> bool:
    return f'"{_MARK}"'.encode() in head.replace(b"\0", b"")  # in any of JSON's encodings


def _contents(path: str | PathLike[str]) -> str:
    try:
        with Path(path).open("rb") as file:
            data = bytearray(file.read(_HEAD_BYTES))
            if not _has_mark(bytes(data)):
                raise TraceError(_foreign(path, bytes(data)))
            size = Path(path).stat().st_size
            while size <= LARGEST_FILE and (more := file.read(MIB)):
                data += more
                size = max(size, len(data))
    except OSError as error:
        raise TraceError(f"Cannot read the trace {path}: {error.strerror}. {_AGAIN}") from None
    if size > LARGEST_FILE:
        raise TraceError(
            f"The trace {path} is larger than {format_size(LARGEST_FILE)}, the most that is read. "
            "Use it as it was written, or record a shorter run."
        )
    return data.decode(json.detect_encoding(data), "replace")


def _foreign(path: str | PathLike[str], head: bytes) -> str:
    if head.startswith((b"\x1f\x8b", b"PK\x03\x04")):
        return f"{path} is compressed. Unpack it first."
    return f"{path} is {'not a trace by Overspill' if head else 'empty'}. {_AGAIN}"


class _Reader:
    """Takes each event as it is parsed, so that a million dictionaries never exist at once."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.count = 0
        self._path = path
        self._trace: Trace | None = None
        self._spaces: dict[int, Space] = {}
        self._names: dict[str, str] = {}

    def take(self, event: _Json) -> _Json | None:
        phase = event.get("ph")
        if phase is None:
            return event
        self.count += 1
        if phase == "X":
            self._slice(event)
        elif phase == "M":
            self._metadata(event["name"], event["pid"], event["args"])
        return None

    def finish(self) -> Trace:
        if self._trace is None:
            raise TraceError(_foreign(self._path, b"{"))
        for space in self._spaces.values():
            space.sort()
        self._trace.spaces = list(self._spaces.values())
        return self._trace

    def _metadata(self, name: str, pid: int, args: _Json) -> None:
        if name == _MARK:
            if _whole(args["version"]) > VERSION:
                raise TraceError(
                    f"The trace {self._path} has format {args['version']}, and this Overspill "
                    f"reads up to {VERSION}. Upgrade Overspill, or record it again with this one."
                )
            self._trace = Trace([], list(map(_text, args["command"])), bool(args["truncated"]))
        elif name == "overspill_space":
            process, device = _whole(args["process"]), _text(args["device"])
            space = self._spaces[pid] = Space(process, device, _whole_or_none(args["budget"]))
            space.budgets = [
                Budget(_nanoseconds(time), _whole_or_none(size)) for time, size in args["budgets"]
            ]
        elif name == "overspill_name":
            space, text = self._spaces[pid], _text(args["name"])
            space.kinds[text] = Kind[_text(args["kind"]).upper()]
            space.sizes[text] = _whole(args["size"])
        elif name == "overspill_buffer":
            size, page_size, freed = _whole(args["size"]), _whole(args["page_size"]), args["freed"]
            if not size or not page_size:
                raise ValueError("a buffer or its pages have no size")
            address = _whole(int(args["address"], 16))
            life = _nanoseconds(args["born"]), None if freed is None else _nanoseconds(freed)
            buffer = Buffer(_text(args["name"]), address, size, page_size, *life)
            self._spaces[pid].buffers.append(buffer)

    def _slice(self, event: _Json) -> None:
        space, kind = self._spaces[event["pid"]], event["cat"]
        time, duration = _nanoseconds(event["ts"]), _nanoseconds(event["dur"])
        if kind == "pause":
            space.pauses.append(Pause(time, duration))
            return
        args, name = event["args"], event["name"]
        name = self._names.get(name) or self._names.setdefault(name, _text(name))
        buffer, offset, size = args["buffer"], args["offset"], args["size"]
        if not type(buffer) is type(offset) is type(size) is int or (buffer | offset | size) < 0:
            raise ValueError(_NOT_WHOLE)
        if offset + size > space.buffers[buffer].size:
            raise ValueError("its range lies outside its buffer")
        if kind == "use":
            how, spilled = _TEXT_TO_HOW[args["how"]], _whole(args["spilled"])
            space.uses.append(Use(buffer, offset, size, how, time, duration, spilled, name))
        elif kind in ("fetch", "send"):
            transfer = Transfer(buffer, offset, size, _whole(args["crossed"]), time, duration, name)
            (space.fetches if kind == "fetch" else space.sends).append(transfer)
        elif kind == "stall":
            space.stalls.append(Stall(buffer, offset, size, time, duration, name))
        else:
            tier, copied = _TIERS[args["tier"]], bool(args["copied"])
            moves = {"move": space.moves, "birth": space.births}[kind]
            moves.append(Move(buffer, offset, size, tier, time, duration, copied, name))


def _whole(value: object) -> int:
    if type(value) is not int or not 0 <= value < _BEYOND:
        raise ValueError(_NOT_WHOLE)
    return value


def _whole_or_none(value: object) -> int | None:
    return None if value is None else _whole(value)


def _nanoseconds(microseconds: float) -> int:
    if type(microseconds) not in _NUMBERS or not 0.0 <= microseconds < _BEYOND_AS_FLOAT:
        raise ValueError("a time is negative, too large or no number")
    return math.floor(microseconds * 1000.0 + 0.5)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("a name is not text")
    return value


def _metadata(name: str, pid: int, tid: int, args: _Json) -> str:
    event = {"ph": "M", "name": name, "pid": pid, "tid": tid, "args": args}
    return json.dumps(event, separators=(",", ":"))


def _lines(space: Space, pid: int) -> Iterator[str]:
    yield from _descriptions(space, pid)
    yield from _counters(space, pid)
    quoted = cache(json.dumps)

    def located(event: Use | Move | Transfer | Stall, more: str = "") -> str:
        return (
            f'"name":{quoted(event.name or space.buffers[event.buffer].name)},"args":'
            f'{{"buffer":{event.buffer},"offset":{event.offset},"size":{event.size}{more}}}'
        )

    def used(use: Use) -> str:
        return located(use, f',"how":"{_HOW_TO_TEXT[use.flags]}","spilled":{use.spilled}')

    def moved(move: Move) -> str:
        return located(move, f',"tier":"{move.tier.value}","copied":{quoted(move.copied)}')

    def crossed(transfer: Transfer) -> str:
        return located(transfer, f',"crossed":{transfer.crossed}')

    yield from _track(pid, 1, "Uses", "use", space.uses, used)
    yield from _track(pid, 2, "Stalls", "stall", space.stalls, located)
    yield from _track(pid, 3, "Fetches", "fetch", space.fetches, crossed)
    yield from _track(pid, 4, "Sends", "send", space.sends, crossed)
    yield from _track(pid, 5, "Pauses", "pause", space.pauses, lambda _: '"name":"pages move"')
    yield from _track(pid, 6, "Moves", "move", space.moves, moved)
    yield from _track(pid, 7, "New pages", "birth", space.births, moved)


def _descriptions(space: Space, pid: int) -> Iterator[str]:
    yield _metadata("process_name", pid, 0, {"name": space.title})
    budgets = [(budget.time_ns / 1000, budget.size) for budget in space.budgets]
    about = {"process": space.process, "device": space.device, "budget": space.budget}
    yield _metadata("overspill_space", pid, 0, about | {"budgets": budgets})
    for buffer in space.buffers:
        args = {
            "name": buffer.name,
            "address": hex(buffer.address),  # JavaScript's numbers would round it
            "size": buffer.size,
            "page_size": buffer.page_size,
            "born": buffer.born_ns / 1000,
            "freed": None if buffer.freed_ns is None else buffer.freed_ns / 1000,
        }
        yield _metadata("overspill_buffer", pid, 0, args)
    for name, kind in space.kinds.items():
        args = {"name": name, "kind": kind.name.lower(), "size": space.sizes.get(name, 0)}
        yield _metadata("overspill_name", pid, 0, args)


def _counters(space: Space, pid: int) -> Iterator[str]:
    start = f'{{"ph":"C","name":"MiB","pid":{pid},"ts":'
    for time_ns, resident, spilled in levels(space):
        values = f'"resident":{resident // MIB},"spilled":{spilled // MIB}'
        yield f'{start}{time_ns / 1000},"args":{{{values}}}}}'
    for budget in space.budgets:
        if budget.size is not None:
            yield f'{start}{budget.time_ns / 1000},"args":{{"budget":{budget.size // MIB}}}}}'


def _track(
    pid: int,
    number: int,
    title: str,
    kind: str,
    events: Iterable[_Event],
    describe: Callable[[_Event], str],
) -> Iterator[str]:
    """A viewer drops slices that partly overlap on one thread, so those get lanes of their own."""
    ends: list[int] = []
    for event in events:
        time, lane = event.time_ns, 0
        while lane < len(ends) and ends[lane] > time and lane < _LANES_PER_TRACK - 1:
            lane += 1
        tid = (pid * 10 + number) * _LANES_PER_TRACK + lane
        if lane == len(ends):
            ends.append(0)
            yield _metadata("thread_name", pid, tid, {"name": title})
            yield _metadata("thread_sort_index", pid, tid, {"sort_index": tid})
        ends[lane] = time + event.duration_ns
        yield (
            f'{{"ph":"X","cat":"{kind}","pid":{pid},"tid":{tid},"ts":{time / 1000},'
            f'"dur":{event.duration_ns / 1000},{describe(event)}}}'
        )
