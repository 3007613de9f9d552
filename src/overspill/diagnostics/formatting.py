"""This module formats the times, speeds and tables of `plan`, `report` and `simulate`."""

from collections.abc import Sequence


def format_time(seconds: float) -> str:
    return _three_digits(seconds * 1e9, ("ns", "µs", "ms", "s"))


def format_rate(bytes_per_second: float) -> str:
    return _three_digits(bytes_per_second, ("B/s", "kB/s", "MB/s", "GB/s", "TB/s"))


def format_table(rows: Sequence[Sequence[str]], *, text_column: int) -> str:
    """Return the rows as lines, with one column aligned left and the others right."""
    columns = [
        [(cell.ljust if index == text_column else cell.rjust)(width) for cell in column]
        for index, column in enumerate(zip(*rows, strict=True))
        if (width := max(map(len, column)))
    ]
    return "".join("  ".join(cells).rstrip() + "\n" for cells in zip(*columns, strict=True))


def _three_digits(value: float, units: Sequence[str]) -> str:
    for unit in units:
        if value < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value * 1000:,.0f} {units[-1]}"
