"""Reading procfs and sysfs, and keeping the reason for what cannot be read."""

from pathlib import Path


class Tree:
    """Paths start at the root. `fact` is the field of `Facts` that a failure explains."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.unread: dict[str, str] = {}

    def data(self, path: str | Path, *facts: str) -> bytes | None:
        try:
            return (self.root / path).read_bytes()
        except OSError as error:
            self.explain(error, path, *facts)
            return None

    def text(self, path: str | Path, *facts: str) -> str | None:
        data = self.data(path, *facts)
        return None if data is None else data.decode(errors="replace").strip()

    def number(self, path: str | Path, *facts: str) -> int | None:
        try:
            return int(self.text(path, *facts) or "", 0)
        except ValueError:
            return None

    def names(self, path: str | Path, *facts: str) -> list[str] | None:
        try:
            return sorted(entry.name for entry in (self.root / path).iterdir())
        except OSError as error:
            self.explain(error, path, *facts)
            return None

    def matching(self, pattern: str) -> list[Path]:
        return sorted(path.relative_to(self.root) for path in self.root.glob(pattern))

    def exists(self, path: str | Path) -> bool:
        try:
            return (self.root / path).exists()
        except OSError:
            return False

    def explain(self, error: OSError, path: str | Path, *facts: str) -> None:
        for fact in facts:
            self.unread.setdefault(fact, f"/{path}: {error.strerror or error}")
