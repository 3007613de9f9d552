"""This module parses nvidia-smi's tables (plain, `-L`, `topo -m` and CSV) and its errors."""

import csv
import re

from overspill.machine.facts import ADDRESS, NO_NODE, UUID, Facts, GpuFacts, merge, pci_address
from overspill.machine.nvidia_smi import UNCORRECTED, SmiRow, deduplicate, facts_from_rows

_LISTED = re.compile(
    rf"GPU +([0-9]{{1,4}}): +([^\n]{{1,100}}?) +\(UUID: +(?=GPU)({UUID.pattern})"
    rf"|MIG [^\n]{{1,60}}\(UUID: +(?=MIG)({UUID.pattern})"
)
_SUMMARY_ROW = re.compile(
    rf"\| +([0-9]{{1,4}}) +(\S[^|\n]{{0,40}}?) +(?:On|Off) +\| +({ADDRESS}) "
    r"(?:[^|\n]{0,20}\| +(\S+) +\|)?[^\n]{0,60}"
    r"(?:\n[^|\n]{0,16}\|([^|\n]{0,60})\|(?:[^|/\n]{0,30}/ +([0-9]+)MiB| +(Not Supported)))?"
)
_TOPOLOGY_HEADER = re.compile(r"GPU0\s[^\n]{0,2000}?CPU\s+Affinity([^\n]{0,60})")
_TOPOLOGY_ROW = re.compile(
    r"GPU([0-9]{1,4})(?:[ \t]+(?:X|SYS|NODE|PHB|PXB|PIX|NV[0-9]+|C2C|SOC))+"
    r"((?:[ \t]+(?:N/A|[0-9][0-9,-]*))*)"
)
_NO_HANDLE = re.compile(
    rf"Unable to determine the device handle for GPU ?(?:[0-9]+: )?({ADDRESS}): ([\w ]{{0,40}})"
)
_NO_DRIVER = ("Driver/library version mismatch", "couldn't communicate with the NVIDIA driver")
_CSV_COLUMN = re.compile(r"([a-zA-Z][\w.]*)(?: \[([^]]{1,8})\])?")
_CSV_KNOWN = re.compile(
    r"(pcie?|memory|ecc|remapped_rows|mig|c2c|utilization|temperature|power|clocks\w*)\.[a-z_.]+"
    r"|addressing_mode|driver_version"
)
_CSV_WITHIN = 1 << 20  # A log from --loop only repeats itself after that.
_LONGEST_LINE = 8192
_MOST_TABLES = 64

_Columns = list[tuple[str, str]]  # Each has a name and a unit.


def _parse_list(text: str) -> Facts | None:
    gpus: list[GpuFacts] = []
    for index, name, uuid, instance in _LISTED.findall(text) if "(UUID:" in text else ():
        if uuid:
            gpus.append(GpuFacts(name, uuid, index=int(index)))
        elif gpus:
            gpus[-1].has_mig = True
            gpus[-1].mig_uuids.append(instance)
    return Facts(gpus=deduplicate(gpus)) if gpus else None


def _parse_summary(text: str) -> Facts | None:
    if not (version := re.search(r"NVIDIA-SMI [^\n]{0,60}(?:Driver|KMD) Version: +(\S+)\s", text)):
        return None
    rows = []
    for index, name, address, errors, readings, size, unsupported in _SUMMARY_ROW.findall(text):
        row = {"index": index, "name": name, "pci.bus_id": address, UNCORRECTED + "total": errors}
        rows.append(row | {"memory.total": unsupported or f"{size} MiB", "readings": readings})
    return facts_from_rows(rows, version[1])


def _parse_topology(text: str) -> Facts | None:
    """Parse `topo -m` by the cells' contents, since its rows and header differ in their tabs."""
    if "Affinity" not in text or not (header := _TOPOLOGY_HEADER.search(text)):
        return None
    gpus = []
    for index, rest in _TOPOLOGY_ROW.findall(text, header.end()):
        cells = rest.split()
        if len(cells) == 2 and "GPU" in header[1] and "\t\t" in rest.strip():
            cells.insert(1, "")  # The nearest node's cell is empty.
        cpus, near, own = [*cells, "", "", ""][:3]
        gpu = GpuFacts(index=int(index), near_cpus=cpus if cpus[:1].isdigit() else None)
        if first := re.match("[0-9]{1,5}", near):  # Some drivers list the GPU's own nodes after it.
            gpu.near_node = int(first[0])
        if "GPU" in header[1] and (first := re.match("[0-9]{1,5}|N/A", own)):
            gpu.own_node = NO_NODE if own == "N/A" else int(first[0])
        gpus.append(gpu)
    return Facts(gpus=deduplicate(gpus))


def _parse_errors(text: str) -> Facts | None:
    """Parse what nvidia-smi prints when it cannot reach a GPU, or the driver."""
    gpus = [
        GpuFacts(
            address=pci_address(address), trouble=f"nvidia-smi cannot reach it ({cause.strip()})"
        )
        for address, cause in _NO_HANDLE.findall(text)
    ]
    failure = next((cause for cause in _NO_DRIVER if cause in text), None)
    return Facts(gpus=deduplicate(gpus), cuda_failure=failure) if gpus or failure else None


def _parse_csv(text: str) -> Facts | None:
    """Parse each table of `--query-gpu=... --format=csv` that has its header."""
    lines = text[:_CSV_WITHIN].split("\n")
    tables: list[list[SmiRow]] = []
    columns, delimiter = None, ","
    for number, line in enumerate(lines, 1):
        if not line.strip(" \t,;") or len(line) > _LONGEST_LINE:
            continue
        if header := _csv_header(line, commonest := max(",;\t", key=line.count)):
            columns, delimiter = header, commonest
            tables.append([])
        elif columns and not _add_row(tables[-1], columns, line, delimiter, number == len(lines)):
            columns = None
    tables = tables[:_MOST_TABLES]
    parts = [
        facts_from_rows(rows, rows[0].get("driver_version") if rows else None) for rows in tables
    ]
    return merge(parts) if parts else None


def _csv_cells(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True)
    cells = [cell.strip() for cell in next(reader, [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _csv_header(line: str, delimiter: str) -> _Columns | None:
    matches = [_CSV_COLUMN.fullmatch(cell) for cell in _csv_cells(line, delimiter)]
    columns = [(m[1].lower().replace("throttle", "event"), m[2] or "") for m in matches if m]
    names = {name for name, _ in columns}
    is_smi = any(map(_CSV_KNOWN.fullmatch, names)) or {"name"} < names <= {"index", "name", "uuid"}
    return columns if is_smi and all(matches) else None


def _add_row(
    rows: list[SmiRow], columns: _Columns, line: str, delimiter: str, is_last: bool
) -> bool:
    """Return whether the line belongs to the table. The file's last line may be truncated."""
    cells = _csv_cells(line, delimiter)
    if re.search(r"nvidia-smi|[$#] |[$#]$|```", line):  # This is the next prompt.
        return False
    if len(cells) != len(columns):
        if not (is_last and 1 < len(cells) < len(columns)):
            return False
        cells.pop()
    row = {}
    for (name, unit), cell in zip(columns, cells, strict=False):
        unit = "x" if ".width." in name else unit and f" {unit.replace('MIB', 'MiB')}"
        row[name] = cell + unit if cell.isdigit() else cell.strip("[]")
    # A bare number at the very end may have lost digits, unless the row above has as many.
    last = columns[-1][0]
    above = rows[-1].get(last, "") if rows else ""
    is_measure = last.startswith(("memory.", "pcie.link.width")) and line[-1].isdigit()
    if is_last and is_measure and len(row.get(last, "")) != len(above):
        row.pop(last, None)
    rows.append(row)
    return True


PARSERS = (_parse_csv, _parse_list, _parse_summary, _parse_topology, _parse_errors)
