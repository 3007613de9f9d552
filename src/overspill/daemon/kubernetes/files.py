"""Writing what another program may read at any moment."""

from pathlib import Path


def publish(path: Path, text: str) -> None:
    """Container runtimes and Node Feature Discovery both pass over the passing name."""
    passing = path.with_name(f".{path.name}.new")
    passing.write_text(text)
    passing.chmod(0o644)
    passing.replace(path)
