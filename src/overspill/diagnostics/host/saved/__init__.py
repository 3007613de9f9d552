"""This package reads a machine from saved or pasted output, for `--from`.

The message of an ArgumentError raised below `read_saved` continues the file's name.
"""

import gzip
import io
import zlib
from collections.abc import Sequence
from pathlib import Path

from overspill._base.errors import ArgumentError
from overspill._base.sizes import MIB
from overspill._base.text import clean_pasted, decode
from overspill.diagnostics.host.saved import bundle, linux_tools, nvidia_smi
from overspill.machine.facts import Facts, merge
from overspill.machine.kernel_log import parse_kernel_log
from overspill.machine.nvidia_smi import parse_query, parse_xml
from overspill.machine.selection.profiles import parse_profile

_LARGEST_FILE = 256 * MIB
_MOST_DEVICES = 4096
_SMI_PARSERS = (parse_xml, parse_query, *nvidia_smi.PARSERS)
# Each parser looks for its own lines, since one paste often holds the output of several commands.
_PARSERS = (*_SMI_PARSERS, *linux_tools.PARSERS, parse_kernel_log, parse_profile)
_KINDS = (
    "Give the output of nvidia-smi (plain, -q, -q -x, -L, topo -m, or --format=csv with its "
    "header), numactl -H, lspci -vvv, dmesg or journalctl -k; /proc/meminfo; "
    "/proc/driver/nvidia/params or version; an application profile; or a bundle from --save."
)


def read_saved(paths: Sequence[Path]) -> Facts:
    """Return the merged facts of the files. The path "-" is the standard input."""
    parts: list[Facts] = []
    for path in dict.fromkeys(paths):
        name = "The standard input" if str(path) == "-" else path
        try:
            with open(0 if str(path) == "-" else path, "rb") as file:  # noqa: PTH123
                data = _read_limited(file)
            if data.startswith(b"\x1f\x8b"):
                data = _read_limited(gzip.GzipFile(fileobj=io.BytesIO(data)))
            parts += parse_saved(data)
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            remedy = "Name a whole file that you can read."
            raise ArgumentError(f"{name} cannot be read: {cause}. {remedy}") from None
        except ArgumentError as error:
            raise ArgumentError(f"{name} {error}") from None
    return merge(parts)


def _read_limited(file: io.BufferedIOBase) -> bytes:
    if len(data := file.read(_LARGEST_FILE + 1)) > _LARGEST_FILE:
        raise ArgumentError("is over 256 MiB. Cut a log down: grep -E 'NVRM|DMAR|AMD-Vi|smmu'.")
    return data


def parse_saved(data: bytes) -> list[Facts]:
    text = "\n" + clean_pasted(decode(data))  # The parsers find a line's start by its newline.
    saved = bundle.parse_bundle(text)
    parts = [saved] if saved else [facts for parse in _PARSERS if (facts := parse(text))]
    if not parts:
        problem = "is not output of a known kind" if text.strip() else "is empty"
        raise ArgumentError(f"{problem}. {_KINDS}")
    if any(len(part.gpus) + len(part.pci) > _MOST_DEVICES for part in parts):
        raise ArgumentError(f"lists over {_MOST_DEVICES:,} devices. Give one machine at a time.")
    return parts
