"""`nvidia-smi --query-gpu=... --format=csv`, with its header."""

import csv
import re
from dataclasses import dataclass, field

from overspill.machine.facts import Facts
from overspill.machine.merge import merge
from overspill.machine.smi_fields import facts_from

_NAME = re.compile(r"([a-zA-Z][\w.]*)(?: \[([^]]{1,8})\])?")
_KNOWN = re.compile(
    r"(pcie?|memory|ecc|remapped_rows|mig|c2c|utilization|temperature|power|clocks\w*)\.[a-z_.]+"
    r"|addressing_mode|driver_version"
)
_WITHIN = 1 << 20  # a log from --loop says the same again and again
_LONGEST_LINE = 8192
_MOST_TABLES = 64


@dataclass(slots=True)
class _Table:
    delimiter: str
    columns: list[tuple[str, str]]
    """Names and units."""
    rows: list[dict[str, str]] = field(default_factory=list)


def parse_csv(text: str) -> Facts | None:
    lines = text[:_WITHIN].split("\n")
    tables: list[_Table] = []
    table = None
    for number, line in enumerate(lines, 1):
        if not line.strip(" \t,;") or len(line) > _LONGEST_LINE:
            continue
        if header := _header(line):
            tables.append(table := header)
        elif table and not _add_row(table, line, may_be_cut=number == len(lines)):
            table = None
    parts = [
        facts_from(each.rows, each.rows[0].get("driver_version") if each.rows else None)
        for each in tables[:_MOST_TABLES]
    ]
    return merge(parts) if parts else None


def _cells(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True)
    cells = [cell.strip() for cell in next(reader, [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _header(line: str) -> _Table | None:
    cells = _cells(line, delimiter := max(",;\t", key=line.count))
    matches = [match for cell in cells if (match := _NAME.fullmatch(cell))]
    columns = [(m[1].lower().replace("throttle", "event"), m[2] or "") for m in matches]
    names = {name for name, _ in columns}
    is_ours = any(map(_KNOWN.fullmatch, names)) or {"name"} < names <= {"index", "name", "uuid"}
    return _Table(delimiter, columns) if is_ours and len(matches) == len(cells) else None


def _add_row(table: _Table, line: str, may_be_cut: bool) -> bool:
    cells = _cells(line, table.delimiter)
    if re.search(r"nvidia-smi|[$#] |[$#]$|```", line):  # the next prompt
        return False
    if len(cells) != len(table.columns):
        if not (may_be_cut and 1 < len(cells) < len(table.columns)):
            return False
        cells.pop()
    row = {}
    for (name, unit), cell in zip(table.columns, cells, strict=False):
        unit = "x" if ".width." in name else unit and f" {unit.replace('MIB', 'MiB')}"
        row[name] = cell + unit if cell.isdigit() else cell.strip("[]")
    # A bare number at the very end may have lost digits, unless the row above has as many.
    last = table.columns[-1][0]
    above = table.rows[-1].get(last, "") if table.rows else ""
    is_measure = last.startswith(("memory.", "pcie.link.width")) and line[-1].isdigit()
    if may_be_cut and is_measure and len(row.get(last, "")) != len(above):
        row.pop(last, None)
    table.rows.append(row)
    return True
