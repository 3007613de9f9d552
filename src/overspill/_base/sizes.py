"""This module parses and formats sizes in bytes."""

import math
import numbers
import re
import unicodedata
from fractions import Fraction

from overspill._base.errors import ArgumentError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
GRANULE = 2 * MIB  # CUDA's virtual memory management (VMM) calls map multiples of this size.
ALIGNMENT = 512  # PyTorch aligns CUDA tensors to this, and cuBLAS chooses kernels by alignment.

Size = int | float | str

_LARGEST = (1 << 63) - 1
_LONGEST_TEXT = 64
_PREFIXES = "kmgt"
_SIZE = re.compile(r"(?P<number>[0-9.,][0-9_.,]*(?:e\+?[0-9]{1,2})?) *(?P<unit>[a-z%]*)")
_UNIT = re.compile(r"(?:(?P<prefix>[kmgt])(?P<binary>i)?)?(?:b|bytes?)?")
_GROUPED = re.compile(r"[0-9]{1,3}(,[0-9]{3}){2,}")
_EXAMPLES = "Write it like 8GiB, 1.5GB, 50% or a whole number of bytes."


def parse_size(size: Size, *, name: str, whole: int | None = None) -> int:
    """Return `size` in bytes, rounded down. A percentage is a share of `whole`.

    `G` and `GB` are 10^9 bytes, and `Gi` and `GiB` 2^30, in either case. Without `whole`, this
    only checks the form of a percentage, and returns 0 for it.
    """
    if isinstance(size, bool) or not isinstance(size, str | numbers.Real):
        raise ArgumentError(f"The {name} must be a size, not a {type(size).__name__}. {_EXAMPLES}")
    if not isinstance(size, str) and not -_LARGEST <= size <= _LARGEST:
        raise ArgumentError(f"The {name} is out of range. {_EXAMPLES}")
    text = str(size)
    if len(text) > _LONGEST_TEXT:
        raise ArgumentError(f"The {name} is {len(text)} characters long. {_EXAMPLES}")
    try:
        nbytes = _bytes_in(_normalized(text), whole or 0)
    except ValueError as problem:
        raise ArgumentError(f"The {name} {size!r} {problem}") from None
    if nbytes > _LARGEST:
        raise ArgumentError(f"The {name} {size!r} is out of range. {_EXAMPLES}")
    return nbytes


def is_percentage(size: Size) -> bool:
    return _normalized(str(size)).endswith("%")


def _normalized(text: str) -> str:
    """Undo what pasting adds: odd spaces, invisible marks, quotes, full-width forms."""
    text = unicodedata.normalize("NFKC", text)
    text = "".join(char for char in text if unicodedata.category(char) != "Cf")
    return " ".join(text.split()).strip("\"'").lower()


def _bytes_in(text: str, whole: int) -> int:
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError(f"is {'negative' if text[:1] == '-' else 'not a size'}. {_EXAMPLES}")
    number, unit = _number_in(match["number"]), match["unit"]
    if unit == "%":
        if number > 100:
            raise ValueError("is more than all there is. Give at most 100%.")
        return math.floor(number * whole / 100)
    parts = _UNIT.fullmatch(unit)
    if parts is None:
        raise ValueError(f"has an unknown unit. {_EXAMPLES}")
    if parts["prefix"]:
        base = Fraction(1024 if parts["binary"] else 1000)
        return math.floor(number * base ** (_PREFIXES.index(parts["prefix"]) + 1))
    if number < MIB and "." in match["number"] and not unit:
        remedy = "Give it a unit, such as % or GiB."
        raise ValueError(f"is ambiguous: it could be a share or a number of gigabytes. {remedy}")
    return math.floor(number)


def _number_in(text: str) -> Fraction:
    if _GROUPED.fullmatch(text):
        text = text.replace(",", "")
    if "," in text:
        raise ValueError(
            "is ambiguous: a comma can mark decimals or thousands. "
            "Use a point for decimals (1.5GB) and nothing for thousands (1500MB)."
        )
    try:
        return Fraction(text)
    except ValueError:
        raise ValueError(f"is not a size. {_EXAMPLES}") from None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_size(nbytes: int) -> str:
    for unit, label in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if nbytes >= unit:
            return f"{nbytes / unit:.2f}".rstrip("0").rstrip(".") + f" {label}"
    return f"{nbytes} byte{'' if nbytes == 1 else 's'}"


def format_enough(nbytes: int) -> str:
    """Return a size to suggest to the user, which parses back to at least `nbytes`."""
    if nbytes < 4 * GIB:
        return f"{round_up(nbytes, MIB) // MIB}MiB"
    return f"{math.ceil(nbytes * 10 / GIB) / 10:g}GiB"


def round_up(nbytes: int, multiple: int) -> int:
    return -(-nbytes // multiple) * multiple


def page_size(buffer_size: int) -> int:
    """Return a page size that gives a buffer about sixteen pages, of at most 64 MiB each.

    Large pages are cheaper to map, and several to a buffer let part of it be resident.
    """
    size = GRANULE
    while size < 64 * MIB and 2 * size * 16 <= buffer_size:
        size *= 2
    return size
