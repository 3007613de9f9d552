"""Traces of one page number a line."""

import codecs

from overspill._base.errors import ArgumentError
from overspill._base.sizes import MIB, format_size
from overspill.diagnostics.simulate.workload import MOST_REQUESTS

LARGEST_FILE = 256 * MIB
_MOST_DIGITS = 20  # any 64-bit number
_PADDING = " \t\xa0\u200b\ufeff"
_SHOWN = 40
_SHORTEN = "Replay a part of it, such as what `head` gives."


def page_numbers(data: bytes, name: str) -> list[int]:
    if len(data) > LARGEST_FILE:
        raise ArgumentError(f"{name} is larger than {format_size(LARGEST_FILE)}. {_SHORTEN}")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8", "replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")
    if text.count("\n") >= MOST_REQUESTS:
        raise ArgumentError(f"{name} has more than {MOST_REQUESTS:,} lines. {_SHORTEN}")
    pages = []
    for number, padded in enumerate(text.split("\n"), 1):
        line = padded.strip(_PADDING)
        if line.isdecimal() and len(line) <= _MOST_DIGITS:
            pages.append(int(line))
        elif line:
            shown = repr(line[:_SHOWN]) + ("..." if len(line) > _SHOWN else "")
            raise ArgumentError(
                f"{name}, line {number}: {shown} is not a page number. {_remedy(line)}"
            )
    return pages


def _remedy(line: str) -> str:
    if line.startswith("{"):
        return "A recorded trace must be a plain file, as `--trace` wrote it."
    if "\ufffd" in line or "\0" in line:
        return "Unpack the file if it is compressed, or save it as UTF-8."
    return f"Write one whole number a line, of up to {_MOST_DIGITS} digits and nothing else."
