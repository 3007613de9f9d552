"""This module checks for the packages that only some features need."""

import importlib.util

from overspill._base.errors import UnsupportedError


def require(*packages: str, extra: str | None = None) -> None:
    """Raise unless the packages are installed. By default the last one names their extra."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise UnsupportedError(
                f"This needs {package}, which is not installed. Install Overspill with its extra: "
                f'pip install ".[{extra or packages[-1]}]" in a checkout.'
            )
