"""These tests run `overspill simulate`, from its files to what it prints."""

import gzip
import io
import json
import os
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

from overspill import cli
from overspill._base.sizes import KIB, MIB
from overspill.diagnostics.simulate import workload
from overspill.diagnostics.trace.model import SpaceTrace, Trace, TracedBuffer, TraceEvent
from overspill.memory.tracing import UseFlags
from tests.support.backends import ROOT
from tests.support.traces import write

TRACES = Path(os.environ.get("OVERSPILL_TRACES", ROOT.parent / "shared/traces"))
CLEAN = "7\n8\n7\n9\n8\n7\n"


@pytest.fixture
def simulate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    Path("pages").write_text(CLEAN)

    def run(line, *more):
        monkeypatch.setattr(sys, "argv", ["overspill", "simulate", *line.split(), *more])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run


def figures(result):
    assert result.status == 0, result.err
    return json.loads(result.out)


def refusal(result):
    assert (result.status, result.out) == (2, "")
    return result.err


@pytest.mark.skipif(not TRACES.is_dir(), reason="needs libCacheSim's CloudPhysics trace")
@pytest.mark.parametrize(
    ("policy", "frames", "misses"),
    [
        ("lru", 100, 100_215),
        ("lru", 1000, 94_823),
        ("belady", 100, 94_010),
        ("belady", 1000, 87_025),
    ],
)
def test_a_real_trace_misses_as_in_libcachesim(simulate, policy, frames, misses):
    trace = str(TRACES / "cloudphysics.txt")
    found = figures(simulate(f"--policy {policy} --frames {frames} --json", trace))
    assert (found["requests"], found["pages"], found["misses"]) == (113_872, 48_974, misses)


@pytest.mark.parametrize(
    "options", ["", "--copies 2", "--pager faults", "--pager ats-cdmm", "--pager ats-numa"]
)
def test_figures_are_labelled_simulated(simulate, options):
    found = figures(simulate(f"pages --frames 2 --json {options}"))
    assert found["simulated"] is True
    assert found["predicted_seconds"] > found["resident_seconds"] > 0
    words = simulate(f"pages --frames 2 {options}").out
    assert words.startswith("Simulated")
    assert f"Misses      {found['misses']} (" in words


def test_the_object_has_its_documented_keys(simulate):
    found = figures(simulate("pages --frames 2 --copies 2 --json"))
    costs = ["misses", "predicted_seconds", "migrations", "evictions"]
    settings = ["frames", "page_bytes", "pager", "policy", "faults_in_flight", "platform"]
    shared = ["sharing", "tenants", "global_lru", "notes"]
    start = ["simulated", "requests", *costs, "resident_seconds", "pages"]
    assert (list(found), list(found["global_lru"])) == ([*start, *settings, *shared], costs)
    counts = ["quota_frames", "pages", "requests", "misses", "global_lru_misses"]
    assert list(found["tenants"][0]) == ["trace", *counts]


def test_options_reach_the_simulation(simulate):
    options = "--pager faults --page-size 64KiB --faults-in-flight 4 --platform PCIe-4"
    found = figures(simulate(f"pages --budget 130KiB --json {options}"))
    assert (found["frames"], found["page_bytes"], found["faults_in_flight"]) == (2, 64 * KIB, 4)
    assert (found["policy"], found["misses"], found["evictions"]) == ("lru", 5, 3)
    assert found["platform"] == {"name": "pcie4", "source": "datasheet"}


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.strip().encode(),
        "\n\n  7 \r\n8\t\n \n007\xa0\n\ufeff9\n8\u200b\n7\n\n".encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(data):
    assert workload.page_numbers(data, "pages") == [7, 8, 7, 9, 8, 7]


@pytest.mark.parametrize("line", ["x", "-1", "1.0", "1,000", "1_0", "1 2", "\xb2", "9" * 5000])
def test_a_bad_line_is_refused_with_its_number(simulate, line):
    Path("pages").write_bytes(f"1\r\n\r\n2\r\n{line}\r\n3\r\n".encode())
    message = refusal(simulate("pages --frames 2"))
    assert f"pages, line 4: '{line[:40]}'" in message
    assert len(message) < 200


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b" \n\n", "has no requests"),
        (gzip.compress(CLEAN.encode(), mtime=0), "Unpack the file"),
        (b'{"traceEvents": []}', "as `--trace` wrote it"),
    ],
)
def test_other_files_are_told_apart(simulate, data, words):
    Path("pages").write_bytes(data)
    assert words in refusal(simulate("pages --frames 2"))


def test_standard_input_is_a_trace(simulate, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode())))
    assert figures(simulate("- --frames 3 --json"))["misses"] == 3


def test_names_and_lines_stay_text(simulate):
    name = "a\x1b[2J\n[red]b"
    Path(name).write_text(CLEAN)
    assert simulate("pages --frames 4", name).out.endswith("  a\\x1b[2J [red]b\n")
    Path(name).write_text("\x1b]0;title\x07")
    assert not {"\x1b", "\x07"} & set(refusal(simulate("--frames 4", name)))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("absent --frames 1", "Cannot read absent: No such file"),
        (". --frames 1", "Is a directory"),
        ("pages", "one of --frames and --budget"),
        ("pages --frames 1 --budget 1GiB", "one of --frames and --budget"),
        (f"pages --frames {10**400}", "at most 2^64"),
        ("pages --budget 1MiB", "at least 2 MiB"),
        ("pages --budget 50%", "Give a size"),
        ("pages --budget 1GiB --page-size 0", "no pages of 0 bytes"),
        ("pages --frames 1 --page-size 4KiB", "add --pager faults"),
        ("pages --frames 1 --page-size 4KB --pager faults", "4KiB, 64KiB, 2MiB."),
        ("pages --frames 1 --faults-in-flight 2", "Add --pager faults"),
        ("pages --frames 1 --pager ats-numa --policy lru", "Leave out --policy"),
        ("pages --frames 1 --pager ats-cdmm --platform pcie5", "gh200, gb200, gb300"),
        ("pages --frames 2 --pager ats-numa --copies 2", "Give one tenant"),
        ("pages --frames 1 --platform tpu", "no platform 'tpu'"),
        ("pages pages --frames 3 --copies 2", "--frames 4"),
        ("pages pages --frames 999 --copies 200", "at most 256"),
    ],
    ids=lambda value: value[:60],
)
def test_a_wrong_call_names_its_remedy(simulate, line, words):
    assert words in refusal(simulate(line))


def test_input_past_a_limit_is_refused_unparsed(simulate, monkeypatch):
    monkeypatch.setattr(workload, "MOST_REQUESTS", 6)
    monkeypatch.setattr(workload, "LARGEST_FILE", KIB)
    assert figures(simulate("pages --frames 2 --json"))["requests"] == 6
    assert "more than 6 requests in all" in refusal(simulate("pages --frames 2 --copies 2"))
    Path("pages").write_text("bad\n" + CLEAN)
    assert "more than 6 lines" in refusal(simulate("pages --frames 2"))
    assert "larger than 1 KiB" in refusal(simulate("/dev/zero --frames 2"))


def space(buffers, uses, process=1):
    return SpaceTrace(process, "cuda:0", None, buffers, uses)


def buffer(size, **life):
    return TracedBuffer("a", 1 << 40, size, 2 * MIB, **life)


@pytest.mark.parametrize(
    ("page", "requests", "pages"), [("2MiB", 3, 2), ("64KiB", 34, 33), ("4KiB", 514, 513)]
)
def test_a_recorded_use_asks_for_each_page_that_it_touches(simulate, page, requests, pages):
    uses = [
        TraceEvent(0, 0, 2 * MIB),
        TraceEvent(0, 2 * MIB - 1, 2),
        TraceEvent(0, 5, 0),
        TraceEvent(0, 0, 1, how=UseFlags.BY_CPU),
    ]
    write(Trace([space([buffer(8 * MIB)], uses)]), "run.json")
    found = figures(simulate(f"run.json --pager faults --page-size {page} --budget 1GiB --json"))
    assert (found["requests"], found["pages"], found["misses"]) == (requests, pages, pages)
    assert found["resident_seconds"] == pytest.approx((2 * MIB + 2) / 3.9e12)


@pytest.mark.parametrize("options", ["--frames 2 --policy belady", "--frames 4 --copies 2"])
def test_a_freed_buffer_leaves_room_and_no_pages_to_the_next_at_its_address(simulate, options):
    buffers = [buffer(4 * MIB, freed_ns=2000), buffer(4 * MIB, born_ns=3000)]
    uses = [TraceEvent(0, 0, 4 * MIB, time_ns=1000), TraceEvent(1, 0, 4 * MIB, time_ns=4000)]
    write(Trace([space(buffers, uses)]), "run.json")
    found = figures(simulate(f"run.json --sharing strict --json {options}"))
    for costs in (found, found["global_lru"] or found):
        assert (costs["misses"], costs["evictions"]) == (found["requests"], 0)


def test_each_used_space_is_a_tenant_and_doubts_are_noted(simulate):
    spaces = [
        space([buffer(MIB)], [TraceEvent(0, 0, MIB, how=UseFlags.GUESSED)], process)
        for process in (1, 2)
    ]
    write(Trace([*spaces, space([], [], 3)], truncated=True), "run.json")
    found = figures(simulate("run.json --frames 2 --json"))
    names = [tenant["trace"] for tenant in found["tenants"]]
    assert names == ["run.json (cuda:0 in process 1)", "run.json (cuda:0 in process 2)"]
    ended, guessed = found["notes"]
    assert "ends before" in ended
    assert "guessed" in guessed


def test_a_recording_with_too_many_requests_is_refused_before_it_is_cut(simulate):
    write(Trace([space([buffer(1 << 60)], [TraceEvent(0, 0, 1 << 60)])]), "run.json")
    assert "a larger --page-size" in refusal(simulate("run.json --frames 2"))
