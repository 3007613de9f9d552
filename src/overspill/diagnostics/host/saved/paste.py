"""Turning a file, as people save or paste it, into plain text."""

import codecs
import gzip
import io
import os
import re
import zlib
from pathlib import Path
from typing import IO

from overspill._base.errors import ArgumentError
from overspill._base.sizes import MIB

LARGEST = 256 * MIB

_TOO_LARGE = "is over 256 MiB. Cut it down: of a log, keep grep -E 'NVRM|DMAR|AMD-Vi|smmu'."
_GZIP = b"\x1f\x8b"
_ESCAPE = re.compile(r"\x1b(?:\[[0-9;?]*[a-zA-Z]|\][^\x07\x1b\n]*\x07?|\(B)?")
_UNDERLINE = re.compile(r"(?:\^\[|␛|\ufffd)?\[[04]m")  # nvidia-smi's, with its escape lost
_QUOTING = re.compile(r"\n(?:> ?)+")
_LOOKALIKES = {"\u00a0": " ", "\u202f": " ", "\u200b": "", "\ufeff": "", "“": '"', "”": '"'}


def read_paste(path: Path) -> str:
    """The path "-" is the standard input. An error's message follows the file's name."""
    try:
        with open(0 if str(path) == "-" else path, "rb") as file:  # noqa: PTH123
            if os.fstat(file.fileno()).st_size > LARGEST:
                raise ArgumentError(_TOO_LARGE)
            data = _read(file)
        if data.startswith(_GZIP):
            data = _read(gzip.GzipFile(fileobj=io.BytesIO(data)))
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ArgumentError(
            f"cannot be read: {cause}. Name a whole file that you can read."
        ) from None
    return tidy(data)


def _read(file: IO[bytes] | gzip.GzipFile) -> bytes:
    if len(data := file.read(LARGEST + 1)) > LARGEST:
        raise ArgumentError(_TOO_LARGE)
    return data


def tidy(data: bytes) -> str:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8", "replace")
    for odd, plain in (("\r\r\n", "\n"), ("\r\n", "\n"), ("\r", "\n"), *_LOOKALIKES.items()):
        text = text.replace(odd, plain)
    text = _ESCAPE.sub("", text)
    if "[4m" in text:
        text = _UNDERLINE.sub("", text)
    return _QUOTING.sub("\n", "\n" + text)
