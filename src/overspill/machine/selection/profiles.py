"""This module reads NVIDIA's application profiles, as far as they pick a kind of GPU."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from overspill._base.errors import ArgumentError
from overspill._base.files import text_or_empty
from overspill.machine.facts import Facts, ProfileChoice

SETTING = "DeviceModalityPreference"
ATS, NON_ATS = 1, 2
FILE = "nvidia-application-profiles-rc"

_LARGEST = 1 << 20
_DEEPEST = 32
_PRESETS = {"UseATSGpuInMixedCoherencySystems": ATS, "UseNonATSGpuInMixedCoherencySystems": NON_ATS}
_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|#[^\n]*|(?<![\w.])0(?:[xX][0-9a-fA-F]+|[0-7]+)\b')
_START = re.compile(r'\{\s*"(?:rules|profiles)"\s*:\s*\[')
_FEATURES = {
    "procname": "its name is",
    "commname": "its name is",
    "cmdline": "its command line has",
    "dso": "it loads",
    "findfile": "its folder has",
}


class ProfileRule(NamedTuple):
    file: str
    pattern: Any
    prefers_ats: bool

    @property
    def condition(self) -> str:
        return _describe(self.pattern, 0)

    def matches(self, program: str) -> bool | None:
        """Return whether the rule applies, or None if only the running process can tell."""
        return _matches(self.pattern, program, 0)


def read_profiles(
    root: Path, environment: Mapping[str, str], driver: str | None
) -> tuple[list[ProfileRule], list[str]]:
    """Return the rules, of which the earliest match wins, and why any file was left out."""
    folders = [root / "etc/nvidia"]
    if home := environment.get("HOME"):  # Without HOME, the driver looks in no home either.
        folders.insert(0, root / home.lstrip(os.sep) / ".nv")
        switch = folders[0] / "nvidia-application-profile-globals-rc"
        if re.search(r'"enabled"\s*:\s*false', _as_json(text_or_empty(switch))):
            return [], [f"{switch} turns them off"]
    paths = [path for each in folders for path in (each / FILE, *sorted(each.glob(f"{FILE}.d/*")))]
    if driver:
        paths.append(root / f"usr/share/nvidia/nvidia-application-profiles-{driver}-rc")
    documents, problems = {}, []
    for path in paths:
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                documents[str(path)] = _load(file.read(_LARGEST))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            continue
        except (OSError, ValueError) as error:
            problems.append(f"{path} is left out: {getattr(error, 'strerror', None) or error}")
    return list(_rules(documents)), problems


def parse_profile(text: str) -> Facts | None:
    if len(text) > _LARGEST or not ('"pattern"' in text or '"settings"' in text):
        return None
    try:
        rules = _rules({"": _load(text)})
    except ValueError as error:
        if not _START.search(text):
            return None
        problem = f"is a damaged application profile ({error})."
        raise ArgumentError(f"{problem} Give all of it.") from None
    return Facts(profile_choices=[ProfileChoice(r.condition, r.prefers_ats) for r in rules])


def _as_json(text: str) -> str:
    """Return plain JSON. The driver also accepts comments, and hexadecimal and octal numbers."""

    def plain(match: re.Match[str]) -> str:
        token = match[0]
        if token[0] == "0":
            return str(int(token[:20], 16 if token[1] in "xX" else 8))
        return "" if token[0] == "#" else token

    return _TOKEN.sub(plain, text)


def _load(text: str) -> dict[str, Any]:
    text = _as_json(text)
    start = match.start() if (match := _START.search(text)) else len(text) - len(text.lstrip())
    try:
        document = json.JSONDecoder().raw_decode(text, start)[0] if text.strip() else {}
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object")
    return document


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _rules(documents: dict[str, dict[str, Any]]) -> Iterator[ProfileRule]:
    """Yield the rules that pick a kind of GPU. A rule may name a profile from any file."""
    profiles = [each for doc in documents.values() for each in _objects(doc.get("profiles"))]
    named = _PRESETS | {str(each.get("name")): _preference(each) for each in reversed(profiles)}
    for file, document in documents.items():
        for rule in _objects(document.get("rules")):
            used = rule.get("profile")
            value = named.get(used) if isinstance(used, str) else _preference(used)
            if value in (ATS, NON_ATS):
                yield ProfileRule(file, rule.get("pattern"), value == ATS)


def _preference(profile: Any) -> Any:
    settings = profile.get("settings") if isinstance(profile, dict) else profile
    if not isinstance(settings, list):
        return None
    pairs = [(s.get("key", s.get("k")), s.get("value", s.get("v"))) for s in _objects(settings)]
    pairs += zip(settings[::2], settings[1::2], strict=False)
    return next((value for key, value in pairs if key == SETTING), None)


def _split(pattern: Any) -> tuple[str, Any]:
    """Return an operator with its list of patterns, or a feature with the text that it matches."""
    if isinstance(pattern, str | list):
        return "procname" if isinstance(pattern, str) else "and", pattern
    if not isinstance(pattern, dict):
        return "unknown", ""
    if pattern.get("op") in ("and", "or", "not"):
        sub = pattern.get("sub")
        return pattern["op"], sub if isinstance(sub, list) else [sub]
    return f"{pattern.get('feature')}".strip(), f"{pattern.get('matches')}"


def _matches(pattern: Any, program: str, depth: int) -> bool | None:
    kind, what = _split(pattern)
    if isinstance(what, list) and depth < _DEEPEST:
        answers = {_matches(part, program, depth + 1) for part in what}
        decisive = kind == "or"
        answer = decisive if decisive in answers else None if None in answers else not decisive
        return answer if kind != "not" or answer is None else not answer
    if kind in ("procname", "commname"):
        return bool(what == Path(program).name)
    return True if kind == "true" or (kind == "cmdline" and what in program) else None


def _describe(pattern: Any, depth: int) -> str:
    kind, what = _split(pattern)
    if kind == "true" or what == []:
        return "it is any process"
    if not isinstance(what, list):
        return f"{_FEATURES.get(kind, f'its {kind} matches')} {what}"
    if depth >= _DEEPEST:
        return "..."
    joined = (" or " if kind == "or" else " and ").join(_describe(p, depth + 1) for p in what)
    return f"not ({joined})" if kind == "not" else f"({joined})" if depth else joined
