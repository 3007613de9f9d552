"""Reading a machine from saved output."""

from collections.abc import Sequence
from pathlib import Path

from overspill._base.errors import ArgumentError
from overspill.diagnostics.host.bundle import parse_bundle
from overspill.diagnostics.host.saved import lspci, numactl, smi_csv, smi_tables
from overspill.diagnostics.host.saved.paste import read_paste
from overspill.machine import procfs, smi_reports
from overspill.machine.facts import Facts
from overspill.machine.kernel_log import parse_kernel_log
from overspill.machine.merge import merge
from overspill.machine.selection.profiles import parse_profile_facts

MOST_DEVICES = 4096

# Each looks for its own lines, since one paste often holds the output of several commands.
_PARSERS = (
    smi_reports.parse_xml,
    smi_reports.parse_query,
    smi_csv.parse_csv,
    smi_tables.parse_list,
    smi_tables.parse_summary,
    smi_tables.parse_topology,
    smi_tables.parse_failures,
    procfs.parse_version,
    procfs.parse_kernel_version,
    procfs.parse_parameters,
    procfs.parse_listing,
    procfs.parse_meminfo,
    numactl.parse_numactl,
    lspci.parse_lspci,
    parse_kernel_log,
    parse_profile_facts,
)
_KINDS = (
    "Give the output of nvidia-smi (plain, -q, -q -x, -L, topo -m, or --format=csv with its "
    "header), numactl -H, lspci -vvv, dmesg or journalctl -k; /proc/meminfo; "
    "/proc/driver/nvidia/params or version; an application profile; or a bundle from --save."
)


def read_saved(paths: Sequence[Path]) -> Facts:
    parts: list[Facts] = []
    for path in dict.fromkeys(paths):
        try:
            parts += parse_saved(read_paste(path))
        except ArgumentError as error:
            name = "The standard input" if str(path) == "-" else path
            raise ArgumentError(f"{name} {error}") from None
    return merge(parts)


def parse_saved(text: str) -> list[Facts]:
    if bundle := parse_bundle(text):
        parts = [bundle]
    else:
        parts = [facts for parse in _PARSERS if (facts := parse(text))]
    if not parts:
        raise ArgumentError(
            f"{'is not output of a known kind' if text.strip() else 'is empty'}. {_KINDS}"
        )
    if any(len(part.gpus) + len(part.pci) > MOST_DEVICES for part in parts):
        raise ArgumentError(f"lists over {MOST_DEVICES:,} devices. Give one machine at a time.")
    return parts
