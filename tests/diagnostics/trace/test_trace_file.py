"""These tests check the trace file, as Overspill and a viewer read it."""

import gzip
import json
import subprocess
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

from overspill._base.errors import ArgumentError
from overspill._base.sizes import MIB
from overspill.diagnostics.trace import file
from overspill.diagnostics.trace.file import is_trace, read
from overspill.diagnostics.trace.model import SpaceTrace, Trace, TracedBuffer, TraceEvent, TraceTier
from overspill.memory.tracing import NameKind, UseFlags
from tests.support.traces import write

STORED = Path(__file__).parent / "fixtures/trace-1.json"  # Version 0.1.0 wrote it.
NAME = 'a "b"\\\n网格\udce9'
PAGE = 2 * MIB


def event(offset, time_ns, duration_ns, **fields):
    return TraceEvent(0, offset, PAGE, time_ns, duration_ns, NAME, **fields)


def everything():
    buffer = TracedBuffer(NAME, (1 << 63) + 1, 2 * PAGE, PAGE, 1, 9001)
    space = SpaceTrace(7, "cuda:1", 4 * MIB, [buffer])
    kinds = ("array", "weight", "adopted", "packed", "scratch", "cache", "training")
    space.names = {NAME: (NameKind.ARRAY, 2 * PAGE)}
    space.names |= {name: (NameKind(number), number) for number, name in enumerate(kinds)}
    space.budgets = [(0, None), (5, 4 * MIB)]
    space.births = [event(0, 1, 0, tier=TraceTier.FAST), event(PAGE, 2, 0, tier=TraceTier.SLOW)]
    space.uses = [event(8, 100 + how, 50, how=UseFlags(how), spilled=8) for how in range(16)]
    space.moves = [event(PAGE, 3001, 999, tier=TraceTier.BOTH, copied=True)]
    space.pauses = [TraceEvent(time_ns=3000, duration_ns=1001, name="pages move")]
    space.fetches = [event(0, 60, 30, crossed=5)]
    space.sends = [event(0, 86_400_000_000_001, 7, crossed=6)]
    space.stalls = [event(0, 70, 20)]
    return Trace([space, SpaceTrace(8, "cpu", None)], ["prog", NAME], truncated=True)


@pytest.fixture
def path(tmp_path):
    write(everything(), path := tmp_path / "trace.json")
    return path


def events_in(path, phase):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == phase]


def test_all_comes_back_to_the_nanosecond(path):
    assert is_trace(path)
    assert read(path) == everything()


def test_a_stored_trace_of_format_1_is_read_whole_and_written_alike(path):
    assert read(STORED) == everything()
    assert path.read_bytes() == STORED.read_bytes()


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_file_that_another_tool_has_formatted_is_read(path, mark, encoding):
    path.write_text(mark + json.dumps(json.loads(path.read_text()), indent=2), encoding=encoding)
    assert is_trace(path)
    assert read(path) == everything()


def test_a_byte_that_is_not_utf_8_spoils_only_its_own_character(path):
    path.write_bytes(path.read_bytes().replace(b'"prog"', b'"pr\xf6g"'))
    assert read(path).command[0] == "pr\ufffdg"


def test_a_pipe_is_read_up_to_the_limit(path, monkeypatch):
    def through_a_pipe():
        with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat:
            return read(f"/dev/fd/{cat.stdout.fileno()}")

    assert through_a_pipe() == everything()
    monkeypatch.setattr(file, "LARGEST_FILE", 2048)
    with pytest.raises(ArgumentError, match="larger than 2 KiB"):
        through_a_pipe()


def test_no_slices_overlap_on_a_thread_and_each_thread_has_a_name(path):
    threads = defaultdict(list)
    for event in events_in(path, "X"):
        threads[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert all(a[1] <= b[0] for slices in threads.values() for a, b in pairwise(sorted(slices)))
    named = {event["tid"] for event in events_in(path, "M") if event["name"] == "thread_name"}
    assert named == set(threads)


def test_counters_follow_births_moves_and_frees(path):
    levels = [tuple(e["args"].values()) for e in events_in(path, "C") if "resident" in e["args"]]
    assert levels == [(2, 0), (2, 2), (4, 0), (0, 0)]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda _: b"", "is empty"),
        (lambda _: b'{"traceEvents": []}', "not a trace by Overspill"),
        (gzip.compress, "Unpack it first"),
        (lambda data: data[:-200], r"cut short or damaged at line \d+"),
        (lambda data: data.replace(b'"version":1', b'"version":2'), "Upgrade Overspill"),
        (lambda data: data.replace(b'"offset":8', b'"offset":-8'), r"`int` >= 0 .*\.offset"),
        (lambda data: data.replace(b'"offset":8', b'"offset":4194304'), "outside its buffer"),
        (lambda data: data.replace(b'"buffer":0', b'"buffer":1'), "missing or malformed"),
        (lambda data: data.replace(b'"dur":0.05', b'"dur":NaN'), "a time is negative, too"),
        (lambda data: data.replace(b'"dur":0.05', b'"dur":-0.05'), "a time is negative, too"),
        (lambda data: data.replace(b'"dur":0.05', b'"dur":1e999'), "a time is negative, too"),
        (lambda data: data.replace(b'"dur":0.05', b'"dur":"1"'), "missing or malformed"),
        (
            lambda data: data.replace(b'"device":"cpu"', b'"device":3'),
            r"`str`, got `int` .*\.device",
        ),
        (lambda data: data.replace(b',"crossed":5', b""), "missing or malformed"),
        (lambda data: data.replace(b'"tier":"both"', b'"tier":"warm"'), "'warm'"),
        (lambda data: data.replace(b'"page_size":2097152', b'"page_size":0'), r">= 1 .*page_size"),
        (lambda data: data[:-4] + bytes(4096) + data[-4:], "cut short or damaged"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(path, spoil, message):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ArgumentError, match=message):
        read(path)


def test_a_file_that_is_missing_or_too_large_is_refused(path, monkeypatch):
    with pytest.raises(ArgumentError, match="No such file"):
        read(path.with_name("other"))
    monkeypatch.setattr(file, "LARGEST_FILE", 2048)
    with pytest.raises(ArgumentError, match="larger than 2 KiB"):
        read(path)
