"""Times and speeds, to three digits."""

from collections.abc import Sequence


def format_time(nanoseconds: float) -> str:
    return _scaled(nanoseconds, ("ns", "µs", "ms", "s"))


def format_rate(bytes_per_second: float) -> str:
    return _scaled(bytes_per_second, ("B/s", "kB/s", "MB/s", "GB/s", "TB/s"))


def _scaled(value: float, units: Sequence[str]) -> str:
    for unit in units:
        if value < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value * 1000:,.0f} {units[-1]}"
