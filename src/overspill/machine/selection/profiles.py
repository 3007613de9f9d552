"""NVIDIA's application profiles, as far as they pick a kind of GPU."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from overspill._base.errors import ArgumentError
from overspill.machine.facts import Facts, ProfileChoice

SETTING = "DeviceModalityPreference"
ATS, NON_ATS = 1, 2
FILE = "nvidia-application-profiles-rc"

_LARGEST = 1 << 20
_DEEPEST = 32
_DRIVERS_OWN = {
    "UseATSGpuInMixedCoherencySystems": ATS,
    "UseNonATSGpuInMixedCoherencySystems": NON_ATS,
}
_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|#[^\n]*|(?<![\w.])0(?:[xX][0-9a-fA-F]+|[0-7]+)\b')
_START = re.compile(r'\{\s*"(?:rules|profiles)"\s*:\s*\[')
_FEATURES = {
    "procname": "its name is",
    "commname": "its name is",
    "cmdline": "its command line has",
    "dso": "it loads",
    "findfile": "its folder has",
}


@dataclass(frozen=True, slots=True)
class Rule:
    file: str
    pattern: Any
    prefers_ats: bool

    @property
    def condition(self) -> str:
        return _describe(self.pattern, 0)

    def matches(self, program: str) -> bool | None:
        """None where only the running process can tell."""
        return _matches(self.pattern, program, 0)


@dataclass(slots=True)
class Profiles:
    rules: list[Rule] = field(default_factory=list)
    """The earlier wins."""
    problems: list[str] = field(default_factory=list)


def read_profiles(root: Path, home: Path | None, driver: str | None) -> Profiles:
    documents, problems = [], []
    if home and _is_switched_off(home):
        return Profiles([], [f"{home}/.nv/nvidia-application-profile-globals-rc turns them off"])
    for path in _search_path(root, home, driver):
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                documents.append((str(path), _load(file.read(_LARGEST))))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            continue
        except (OSError, ValueError) as error:
            problems.append(f"{path} is left out: {getattr(error, 'strerror', None) or error}")
    return Profiles(list(_rules(documents)), problems)


def parse_profile_facts(text: str) -> Facts | None:
    if len(text) > _LARGEST or not ('"pattern"' in text or '"settings"' in text):
        return None
    try:
        document = _load(text)
    except ValueError as error:
        if not _START.search(text):
            return None
        raise ArgumentError(
            f"is a damaged application profile ({error}). Give all of it."
        ) from None
    rules = _rules([("", document)])
    return Facts(
        profile_choices=[ProfileChoice(rule.condition, rule.prefers_ats) for rule in rules]
    )


def _is_switched_off(home: Path) -> bool:
    try:
        text = (home / ".nv/nvidia-application-profile-globals-rc").read_text(errors="replace")
    except OSError:
        return False
    return bool(re.search(r'"enabled"\s*:\s*false', _as_json(text)))


def _search_path(root: Path, home: Path | None, driver: str | None) -> Iterator[Path]:
    for folder in filter(None, (home and home / ".nv", root / "etc/nvidia")):
        yield folder / FILE
        yield from sorted(folder.glob(f"{FILE}.d/*"))
    if driver:
        yield root / f"usr/share/nvidia/nvidia-application-profiles-{driver}-rc"


def _as_json(text: str) -> str:
    """The driver also takes comments, and hexadecimal and octal numbers."""

    def plain(match: re.Match[str]) -> str:
        token = match[0]
        if token[0] == "0":
            return str(int(token[:20], 16 if token[1] in "xX" else 8))
        return "" if token[0] == "#" else token

    return _TOKEN.sub(plain, text)


def _load(text: str) -> dict[str, Any]:
    text = _as_json(text)
    if not text.strip():
        return {}
    start = match.start() if (match := _START.search(text)) else len(text) - len(text.lstrip())
    try:
        document, _ = json.JSONDecoder().raw_decode(text, start)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object")
    return document


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _rules(documents: Sequence[tuple[str, dict[str, Any]]]) -> Iterator[Rule]:
    """A rule may name a profile from any file."""
    named: dict[str, Any] = {}
    for _, document in documents:
        for profile in _objects(document.get("profiles")):
            named.setdefault(str(profile.get("name")), _preference(profile))
    named = _DRIVERS_OWN | named
    for file, document in documents:
        for rule in _objects(document.get("rules")):
            used = rule.get("profile")
            value = named.get(used) if isinstance(used, str) else _preference(used)
            if value in (ATS, NON_ATS):
                yield Rule(file, rule.get("pattern"), value == ATS)


def _preference(profile: Any) -> Any:
    settings = profile.get("settings") if isinstance(profile, dict) else profile
    if not isinstance(settings, list):
        return None
    pairs = [(s.get("key", s.get("k")), s.get("value", s.get("v"))) for s in _objects(settings)]
    pairs += zip(settings[::2], settings[1::2], strict=False)
    return next((value for key, value in pairs if key == SETTING), None)


def _parts(pattern: Any) -> tuple[str, Any]:
    """An operator with its patterns, or a feature with its text."""
    if isinstance(pattern, str):
        return "procname", pattern
    if isinstance(pattern, list):
        return "and", pattern
    if not isinstance(pattern, dict):
        return "unknown", ""
    if pattern.get("op") in ("and", "or", "not"):
        sub = pattern.get("sub")
        return pattern["op"], sub if isinstance(sub, list) else [sub]
    return f"{pattern.get('feature')}".strip(), f"{pattern.get('matches')}"


def _matches(pattern: Any, program: str, depth: int) -> bool | None:
    kind, what = _parts(pattern)
    if isinstance(what, list) and depth < _DEEPEST:
        answers = {_matches(part, program, depth + 1) for part in what}
        decisive = kind == "or"
        answer = decisive if decisive in answers else None if None in answers else not decisive
        return answer if kind != "not" or answer is None else not answer
    if kind in ("procname", "commname"):
        return bool(what == Path(program).name)
    if kind == "cmdline":
        return True if what in program else None
    return True if kind == "true" else None


def _describe(pattern: Any, depth: int) -> str:
    kind, what = _parts(pattern)
    if kind == "true" or what == []:
        return "it is any process"
    if not isinstance(what, list):
        return f"{_FEATURES.get(kind, f'its {kind} matches')} {what}"
    if depth >= _DEEPEST:
        return "..."
    joined = (" or " if kind == "or" else " and ").join(_describe(p, depth + 1) for p in what)
    return f"not ({joined})" if kind == "not" else f"({joined})" if depth else joined
