"""These tests check the core's journal, and its conversion from addresses to names."""

import os
import random
import re

import pytest

from overspill._base.sizes import MIB
from overspill.diagnostics.trace.recording import (
    HEAD,
    LARGEST,
    RangeMap,
    Recording,
    convert,
    records,
)
from overspill.memory import tracing
from overspill.memory.native import core
from overspill.memory.tracing import JOURNAL, NameKind, RecordType, UseFlags
from tests.support.backends import ROOT

PAGE, BASE, ELSEWHERE = 2 * MIB, 1 << 40, 1 << 41
FAST, SLOW = 0, 1


class Journal:
    def __init__(self):
        self.data, self.process = b"", 1

    def add(self, what, address=0, size=0, value=0, space=0, name=""):
        head = (what, address, size, value, len(self.data), 0, space, self.process, 0, len(name))
        self.data += HEAD.pack(*head) + name.encode()

    def open(self, space):
        self.add(RecordType.OPENED, size=1, space=space)

    def buffer(self, address, tiers, space=1):
        self.add(RecordType.BUFFER, address, len(tiers) * PAGE, PAGE, space)
        for index, tier in enumerate(tiers):
            self.add(RecordType.BORN, address + index * PAGE, PAGE, tier, space)

    def spaces(self):
        spaces, is_whole = convert(self.data, 0)
        assert is_whole
        return spaces


@pytest.fixture
def log():
    (log := Journal()).open(1)
    return log


@pytest.fixture
def kept():
    """Make this process write a journal."""
    recording = Recording()
    path = recording.environment()[JOURNAL]
    core().ovs_trace_open(path.encode(), None)
    yield recording, path
    core().ovs_trace_open(None, None)
    recording.close()


def test_python_and_c_number_the_happenings_alike():
    header = (ROOT / "native/core/overspill.h").read_text()
    body = header[: header.index("} ovs_event_kind")].rpartition("{")[2]
    assert re.findall(r"OVS_(\w+),", body) == [each.name for each in sorted(RecordType)]


def test_ranges_agree_with_a_list():
    ranges, cells, chance = RangeMap(), [None] * 30, random.Random(0)
    for value in range(300):
        start, end = sorted(chance.choices(range(31), k=2))
        ranges.set(start, end, value := chance.choice([value, None]))
        cells[start:end] = [value] * (end - start)
        start, end = sorted(chance.choices(range(31), k=2))
        found = {at: v for first, last, v in ranges.within(start, end) for at in range(first, last)}
        assert [found.pop(at, None) for at in range(start, end)] == cells[start:end]
        assert not found


def test_a_use_knows_what_was_spilled_at_the_time(log):
    log.buffer(BASE, [SLOW, FAST, SLOW])
    for _ in range(2):
        log.add(RecordType.USED, BASE + PAGE - 3, PAGE + 10)
        log.add(RecordType.MOVED, BASE, PAGE, FAST)
    assert [use.spilled for use in log.spaces()[0].uses] == [10, 7]


def test_an_address_that_is_used_again_is_another_buffer(log):
    for name in ("old", "new"):
        log.buffer(BASE, [FAST])
        log.add(RecordType.NAMED, BASE, PAGE, name=name)
        log.add(RecordType.USED, BASE, 8)
        log.add(RecordType.FREED, BASE)
        log.add(RecordType.FETCHED, BASE, 8, 8)  # A GPU's times arrive late.
    (space,) = log.spaces()
    for events in (space.uses, space.fetches):
        assert [(event.buffer, event.name) for event in events] == [(0, "old"), (1, "new")]


def test_weights_that_share_a_buffer_keep_their_names(log):
    log.buffer(BASE, [FAST])
    log.add(RecordType.NAMED, BASE, 100, NameKind.WEIGHT, name="bias")
    log.add(RecordType.NAMED, BASE + 256, 900, NameKind.WEIGHT, name="weight")
    log.add(RecordType.USED, BASE, 100)
    log.add(RecordType.USED, BASE + 300, 8)
    (space,) = log.spaces()
    assert [use.name for use in space.uses] == ["bias", "weight"]
    assert (space.buffers[0].name, space.names["weight"][1]) == ("weight and 1 more", 900)


def test_processes_have_addresses_of_their_own(log):
    log.buffer(BASE, [SLOW])
    log.process = 2
    log.open(1)
    log.buffer(BASE, [FAST])
    for log.process in (1, 2):
        log.add(RecordType.USED, BASE, 8)
    assert [(space.process, space.uses[0].spilled) for space in log.spaces()] == [(1, 8), (2, 0)]


@pytest.mark.parametrize(("tier", "guesses"), [(FAST, []), (SLOW, [8])])
def test_a_guess_beneath_our_own_space_counts_only_if_it_spilled_there(log, tier, guesses):
    log.open(2)
    log.buffer(BASE, [FAST], space=2)
    log.buffer(ELSEWHERE, [tier])
    log.add(RecordType.VIEW, BASE, PAGE, ELSEWHERE)
    log.add(RecordType.USED, BASE, 8, UseFlags.GUESSED)
    log.add(RecordType.USED, BASE, 8, UseFlags.WRITTEN)
    *beneath, ours = log.spaces()
    assert [use.spilled for space in beneath for use in space.uses] == guesses
    assert [use.how for use in ours.uses] == [UseFlags.WRITTEN]


def test_a_space_is_kept_for_a_name_but_not_for_a_probe(log):
    log.buffer(BASE, [SLOW])
    assert log.spaces() == []
    log.add(RecordType.NAMED, BASE, PAGE, name="undeclared")
    assert [space.title for space in log.spaces()] == ["arrays on cuda:0 in process 1"]


def test_a_torn_journal_is_read_up_to_the_tear(log):
    log.buffer(BASE, [FAST])
    log.add(RecordType.USED, BASE, 8)
    log.add(RecordType.USED, BASE, 8)
    (space,), is_whole = convert(log.data[:-1], 0)
    assert (len(space.uses), is_whole) == (1, False)


def test_a_long_name_keeps_both_its_ends(kept):
    tracing.name(BASE, 8, "a\0" + "网" * 300 + "z")
    with open(kept[1], "rb") as file:  # noqa: PTH123
        (record,) = records(file.read())
    assert re.fullmatch(r"a\\0网+…网+z", record.name)


@pytest.mark.parametrize("size", [LARGEST - 1, None], ids=["full", "removed"])
def test_recording_stops_with_its_journal_and_says_so(kept, size, monkeypatch):
    recording, path = kept
    if size:
        os.truncate(path, size)
        tracing.use(BASE, 8, UseFlags.READ)
        assert tracing.is_on()
        monkeypatch.setattr(f"{Recording.__module__}.records", lambda _: ())  # They are all empty.
    else:
        os.unlink(path)  # noqa: PTH108
    tracing.use(BASE, 8, UseFlags.READ)
    assert not tracing.is_on()
    assert recording.trace([]).truncated
