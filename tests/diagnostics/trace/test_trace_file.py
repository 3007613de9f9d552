"""The trace file, as Overspill and a viewer read it."""

import gzip
import json
from collections import defaultdict
from itertools import pairwise

import pytest

from overspill._base.sizes import MIB
from overspill.diagnostics.trace import file
from overspill.diagnostics.trace.file import TraceError, is_trace, read, write
from overspill.diagnostics.trace.model import (
    Budget,
    Buffer,
    How,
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

NAME = 'a "b"\\\n网格\udce9'
PAGE = 2 * MIB


def everything():
    space = Space(7, "cuda:1", 4 * MIB, [Buffer(NAME, (1 << 63) + 1, 2 * PAGE, PAGE, 1, 9001)])
    space.kinds, space.sizes = {NAME: Kind.ARRAY}, {NAME: 2 * PAGE}
    space.budgets = [Budget(0, None), Budget(5, 4 * MIB)]
    space.births = [
        Move(0, 0, PAGE, Tier.FAST, 1, 0, False, NAME),
        Move(0, PAGE, PAGE, Tier.SLOW, 2, 0, False, NAME),
    ]
    space.uses = [Use(0, 8, PAGE, How(how), 100 + how, 50, 8, NAME) for how in range(16)]
    space.moves = [Move(0, PAGE, PAGE, Tier.BOTH, 3001, 999, True, NAME)]
    space.pauses = [Pause(3000, 1001)]
    space.fetches = [Transfer(0, 0, PAGE, 5, 60, 30, NAME)]
    space.sends = [Transfer(0, 0, PAGE, 6, 86_400_000_000_001, 7, NAME)]
    space.stalls = [Stall(0, 0, PAGE, 70, 20, NAME)]
    return Trace([space, Space(8, "cpu", None)], ["prog", NAME], truncated=True)


@pytest.fixture
def path(tmp_path):
    write(everything(), path := tmp_path / "trace.json")
    return path


def events_in(path, phase):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == phase]


def test_all_comes_back_to_the_nanosecond(path):
    assert is_trace(path)
    assert read(path) == everything()


def test_a_file_that_another_tool_has_formatted_is_read(path):
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-16")
    assert read(path) == everything()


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
        (lambda data: data.replace(b'"offset":8', b'"offset":-8'), "negative"),
        (lambda data: data.replace(b'"offset":8', b'"offset":4194304'), "outside its buffer"),
        (lambda data: data.replace(b'"buffer":0', b'"buffer":1'), "missing or unknown"),
        (lambda data: data.replace(b'"dur":0.05', b'"dur":NaN'), "no number"),
        (lambda data: data.replace(b'"device":"cpu"', b'"device":3'), "not text"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(path, spoil, message):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(TraceError, match=message):
        read(path)


def test_a_file_that_is_missing_or_too_large_is_refused(path, monkeypatch):
    with pytest.raises(TraceError, match="No such file"):
        read(path.with_name("other"))
    monkeypatch.setattr(file, "LARGEST_FILE", 2048)
    with pytest.raises(TraceError, match="larger than 2 KiB"):
        read(path)
