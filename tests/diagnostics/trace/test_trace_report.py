"""`overspill report`, on traces that are made up so that the right answer is known."""

import sys
from html.parser import HTMLParser

import pytest

from overspill import cli
from overspill._base.sizes import MIB
from overspill.diagnostics.trace.file import write
from overspill.diagnostics.trace.model import (
    Buffer,
    How,
    Kind,
    Move,
    Space,
    Stall,
    Tier,
    Trace,
    Transfer,
    Use,
)
from overspill.diagnostics.trace.report import charts
from overspill.diagnostics.trace.report.advice import Remedy, findings, verdict
from overspill.diagnostics.trace.report.costs import account_for
from overspill.diagnostics.trace.report.page import render

MS = 1_000_000


class Story:
    """Each buffer is one page, and each event takes a millisecond."""

    def __init__(self, budget=16):
        self.space, self._now = Space(1, "cuda:0", budget * MIB), 0

    def add(self, name, kind=Kind.ARRAY, size=8, tier=Tier.SLOW):
        space, size = self.space, size * MIB
        space.births.append(Move(len(space.buffers), 0, size, tier, self._now, 0, False, name))
        space.buffers.append(Buffer(name, 0, size, size))
        if kind is not None:
            space.kinds[name], space.sizes[name] = kind, size
        self._at, self._tier = (len(space.buffers) - 1, 0, size), tier
        return self

    def tell(self, letters):
        """Of the last buffer: read, written, read by the CPU, moved, fetched, or waited for."""
        space, at, name = self.space, self._at, self.space.buffers[-1].name
        for letter in letters:
            when, spilled = (self._now, MS), at[2] * (self._tier is Tier.SLOW)
            self._now += MS
            if letter == "m":
                self._tier = Tier.FAST if spilled else Tier.SLOW
                space.moves.append(Move(*at, self._tier, *when, True, name))
                continue
            if letter in "fs":
                space.fetches.append(Transfer(*at, spilled, *when, name))
                space.stalls += [Stall(*at, *when, name)] * (letter == "s")
            how = {"r": How.READ, "w": How.WRITTEN, "c": How.BY_CPU}.get(letter, How.STAGED)
            space.uses.append(Use(*at, how, *when, spilled, name))
        return self

    def findings(self):
        return findings(account_for(self.space), 10)


class Page(HTMLParser):
    def __init__(self, *spaces, **options):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.source = render(Trace(list(spaces), **options))
        self.feed(self.source)
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize(
    ("kind", "size", "letters", "remedy"),
    [
        (Kind.ARRAY, 8, "mrmc" * 4, Remedy.READ_MOSTLY),
        (Kind.ARRAY, 8, "mwmc" * 4, Remedy.LEAVE_ON_HOST),
        (Kind.ARRAY, 32, "rr", Remedy.CHUNKS),
        (Kind.ARRAY, 8, "mrm" * 3, Remedy.HOLD),
        (Kind.ARRAY, 8, "rr", Remedy.PREFETCH),
        (Kind.ARRAY, 8, "mrr", Remedy.PLACED),
        (Kind.ARRAY, 32, "ss", Remedy.STAGED),
        (Kind.ARRAY, 32, "ff", Remedy.HIDDEN),
        (Kind.WEIGHT, 8, "rss", Remedy.STAGED),
        (Kind.WEIGHT, 8, "rff", Remedy.HIDDEN),
        (Kind.WEIGHT, 8, "rfrf", Remedy.IN_PLACE),
        (Kind.CACHE, 8, "ff", Remedy.UNTIMED),
        (None, 8, "rr", Remedy.IN_PLACE),
        (None, 8, "rmr", Remedy.SETTLED),
        (None, 8, "mrm" * 3, Remedy.RESTLESS),
    ],
)
def test_the_remedy_follows_the_evidence(kind, size, letters, remedy):
    (finding,) = Story().add("x", kind, size).tell(letters).findings()
    assert finding.remedy is remedy


@pytest.mark.parametrize(("reads", "remedy"), [("r", Remedy.KEEP), ("rrrr", Remedy.IN_PLACE)])
def test_keep_is_advised_only_if_something_colder_is_resident(reads, remedy):
    story = Story().add("other", Kind.WEIGHT, tier=Tier.FAST).tell(reads)
    (finding,) = story.add("head", Kind.WEIGHT).tell("rrrr").findings()
    assert finding.remedy is remedy
    assert ('keep=["head"]' in finding.action) == (remedy is Remedy.KEEP)


def test_a_packed_copy_is_not_counted_in_the_budget_that_would_hold_all():
    story = Story(budget=4).add("w", Kind.WEIGHT).tell("r")
    story.add("w (packed)", Kind.PACKED, 6).tell("ss")
    remedies = {finding.title: finding.remedy for finding in story.findings()}
    assert remedies == {"w": Remedy.PACKED, "w (packed)": Remedy.STAGED}
    assert "8MiB" in verdict(account_for(story.space))


def test_layers_count_as_one_and_the_costliest_comes_first():
    story = Story().add("head", Kind.WEIGHT).tell("sss")
    for layer in range(2):
        story.add(f"layers.{layer}.w2", Kind.WEIGHT).tell("ss")
    costs = [(finding.title, finding.cost.lost_ns) for finding in story.findings()]
    assert costs == [("layers.*.w2", 4 * MS), ("head", 3 * MS)]


def test_the_figures_add_up():
    story = Story().add("a", size=20).tell("sff").add("b", size=10).tell("mrmr")
    account = account_for(story.space)
    total = account.total
    assert (total.staged, total.moved, total.in_place) == (60 * MIB, 20 * MIB, 10 * MIB)
    assert total.lost_ns == 3.5 * MS  # in place, at the 20 MiB a millisecond of the fetches
    assert "".join(verdict(account)) == (
        "Paging took about 50% of the time. A budget of 30MiB, which is 14 MiB more, would hold "
        "everything."
    )
    for heading in ("Residency", "Link use", "What cost most", "90 MiB"):
        assert heading in Page(story.space).texts


def test_charts_lose_neither_a_brief_peak_nor_a_byte():
    period = charts.Period(0, 1000 * MS - 1)
    levels = charts._held([(0, (1,)), (500 * MS, (9,)), (500 * MS + 1, (2,))], period, (0,))
    assert (levels[0], max(levels), levels[-1]) == ((1,), (9,), (2,))
    rates = charts._rates([(5 * MS, 333 * MS, 1000), (999 * MS, 0, 24)], period)
    assert sum(rates) / len(rates) == pytest.approx(1024)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("<script>alert(1)</script>",) * 2,
        ("</style></code><img src=x onerror='y'>&amp;\"",) * 2,
        ("`{size}` {0} 网格",) * 2,
        ("a\u202eb\x1b[2J\n\udce9", r"a\u202eb\x1b[2J\n\udce9"),
    ],
)
def test_names_stay_text(name, shown):
    def page(name):
        story = Story().add("cold", Kind.WEIGHT, tier=Tier.FAST).tell("r")
        story.add(name, Kind.WEIGHT).tell("rrrr").space.device = name
        return Page(story.space, command=[name])

    hostile, plain = page(name), page("plain")
    assert shown in hostile.texts
    assert (hostile.tags, hostile.attributes) == (plain.tags, plain.attributes)
    assert hostile.source.encode().decode() == hostile.source


def test_the_page_loads_nothing_and_does_not_grow_with_the_trace():
    story = Story()
    for index in range(300):
        story.add(f"array {index}").tell("mrms")
    page = Page(*[story.space] * 10)
    assert not {"script", "link", "img"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert "url(" not in page.source
    assert len(page.source) < 300_000
    assert "2 more lost" in page.text


def test_what_a_trace_lacks_is_said():
    assert "No use of paged memory" in Page().text
    assert "only the start" in Page(truncated=True).text
    assert "Nothing spilled" in Page(Story().add("a", tier=Tier.FAST).tell("r").space).text
    undeclared = Page(Story().add("a").space).text
    assert "not seen in use" in undeclared
    assert "declare" in undeclared
    assert "Nothing spilled" in Page(Space(1, "cpu", None)).text


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    def report(*arguments):
        monkeypatch.setattr(sys, "argv", ["overspill", "report", *arguments])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    write(Trace([Story().add("grid").tell("rr").space]), "t.json")
    return report


def test_the_page_goes_beside_the_trace_or_where_it_is_told(report, tmp_path):
    assert report("t.json") == (0, "overspill: the report is in t.html\n")
    (tmp_path / "other").write_bytes((tmp_path / "t.html").read_bytes() + b"old" * 100_000)
    assert report("t.json", "-o", "other")[0] == 0
    assert (tmp_path / "t.html").read_bytes() == (tmp_path / "other").read_bytes()
    assert b"prefetch()" in (tmp_path / "other").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["t.json", "-o", "./t.json"], "would replace the trace"),
        (["t.json", "-o", "mine.html"], "Give -o another name, or remove the file"),
        (["t.json", "-o", "no/page.html"], "Cannot write the page"),
        (["a\x1b[2J", "-o", "t.json"], r"Cannot read the trace a\x1b[2J"),
        (["."], "Is a directory"),
    ],
)
def test_a_wrong_call_changes_nothing(report, tmp_path, arguments, message):
    (tmp_path / "mine.html").write_text("<!doctype html><title>Mine</title>")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, errors = report(*arguments)
    assert status == 2
    assert message in errors
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
