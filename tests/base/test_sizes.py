import pytest
from hypothesis import given
from hypothesis import strategies as st

from overspill import ArgumentError
from overspill._base.sizes import GIB, format_enough, format_size, parse_size


def parse(size):
    return parse_size(size, name="budget", whole=80 * GIB)


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        ("8GiB", 8 * GIB),
        ("8Gi", 8 * GIB),
        ("8 gib", 8 * GIB),
        ("8 gb", 8_000_000_000),
        ("8G", 8_000_000_000),
        ("1.5GB", 1_500_000_000),
        (".5GiB", GIB // 2),
        ("0.3GB", 300_000_000),
        ("128MiB", 128 << 20),
        ("50%", 40 * GIB),
        ("12.5 %", 10 * GIB),
        ("4096", 4096),
        ("4096 bytes", 4096),
        ("8,589,934,592", 8 * GIB),
        ("8_000_000_000", 8_000_000_000),
        (8 * GIB, 8 * GIB),
        (8e9, 8_000_000_000),
        ("8e9", 8_000_000_000),
        (0.7 * GIB, 751619276),
        (' "8\N{NO-BREAK SPACE}GiB"\r\n', 8 * GIB),
        ("\ufeff\N{FULLWIDTH DIGIT EIGHT}GiB", 8 * GIB),
    ],
)
def test_sizes_as_people_type_them(size, nbytes):
    assert parse(size) == nbytes


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        ("1,5GB", "ambiguous"),
        ("1,500MB", "ambiguous"),
        ("1.5", "ambiguous"),
        (0.5, "ambiguous"),
        (8.0, "ambiguous"),
        ("8 Gbit", "unknown unit"),
        ("1.2.3GB", "not a size"),
        ("", "not a size"),
        ("GiB", "not a size"),
        ("8GiB 4MiB", "not a size"),
        ("-1GiB", "negative"),
        (-1, "negative"),
        ("101%", "at most 100%"),
        ("1e30", "out of range"),
        pytest.param(10**5000, "out of range", id="huge"),
        (float("nan"), "out of range"),
        pytest.param("9" * 10**6, "characters long", id="long"),
        (True, "not a bool"),
        ([8], "not a list"),
    ],
)
def test_what_is_refused_says_why(size, cause):
    with pytest.raises(ArgumentError, match=f"The budget .*{cause}"):
        parse(size)


@given(st.text("0123456789.,_ e+-%kKmMgGiIbB\x1b", max_size=12))
def test_any_text_is_a_size_or_a_clear_refusal(text):
    try:
        assert parse(text) >= 0
    except ArgumentError as error:
        assert "\x1b" not in str(error)  # noqa: PT017


@given(st.integers(1, 1 << 45))
def test_a_suggested_size_is_enough_and_a_shown_one_is_close(nbytes):
    assert nbytes <= parse(format_enough(nbytes)) <= nbytes * 1.03 + (1 << 20)
    assert parse(format_size(nbytes)) == pytest.approx(nbytes, rel=0.006)
