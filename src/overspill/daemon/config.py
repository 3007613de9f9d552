"""The administrator's file."""

from __future__ import annotations

import difflib
import pwd
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from overspill._base.errors import ArgumentError
from overspill._base.sizes import GRANULE, KIB, MIB, format_size, is_percentage, parse_size
from overspill._base.text import clean_pasted, decode
from overspill.policy.quotas.division import POLICIES

DEFAULT_FILE = Path("/etc/overspill/daemon.toml")

_LARGEST_FILE = 256 * KIB
_SIZES = ("pool", "default_quota", "user_cap", "host_limit", "context")
_KEYS = ("policy", *_SIZES, "user_caps")
_WHOLE = 1 << 50


@dataclass(frozen=True, slots=True)
class Config:
    """Sizes stay text, since a percentage is of a whole that differs between devices."""

    policy: str = "lend"
    pool: str | None = None
    default_quota: str | None = None
    user_cap: str | None = None
    host_limit: str | None = None
    context: str = f"{640 * MIB}"
    user_caps: Mapping[int, str] = field(default_factory=dict)
    places: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The file and line of each setting."""

    def overridden(self, **settings: Any) -> Config:
        places = {key: place for key, place in self.places.items() if key not in settings}
        return replace(self, places=places, **settings)

    def mistake(self, key: str, message: str) -> ArgumentError:
        return ArgumentError(f"{self.places[key]}: {message}" if key in self.places else message)


def check_size(size: Any, name: str) -> str:
    """Nobody means a few bytes: the unit was forgotten."""
    nbytes = parse_size(size, name=name, whole=_WHOLE)
    if 0 < nbytes < GRANULE and not is_percentage(size):
        raise ArgumentError(
            f"A {name} of {format_size(nbytes)} holds no page. Give 0, or at least 2MiB with its "
            "unit."
        )
    return str(size)


def check_policy(name: object) -> str:
    if not isinstance(name, str) or name.strip().lower() not in POLICIES:
        raise ArgumentError(f"There is no policy {name!r:.40}. Use {', '.join(POLICIES)}.")
    return name.strip().lower()


def read_config(path: Path | None) -> Config:
    if path is None and not DEFAULT_FILE.exists():
        return Config()
    path = path or DEFAULT_FILE
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}. Check its path.") from None
    if len(data) > _LARGEST_FILE:
        raise ArgumentError(f"{path} is over 256 KiB, so it is hardly the daemon's settings.")
    text = clean_pasted(decode(data))
    try:
        settings = _parse(text)
    except _MistakeError as mistake:
        raise ArgumentError(f"{path}, line {mistake.args[0]}: {mistake.args[1]}") from None
    return Config(**settings, places={k: f"{path}, line {_line_of(text, k)}" for k in settings})


class _MistakeError(Exception):
    """Its arguments are a line's number, and what is wrong there."""


def _parse(text: str) -> dict[str, Any]:
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        cause, _, place = str(error).rpartition(" (at ")
        line = (
            int(at[1]) if (at := re.match(r"line (\d+)", place)) else text.rstrip().count("\n") + 1
        )
        remedy = 'Write each setting like default_quota = "4GiB", with the quotes.'
        raise _MistakeError(line, f"{cause or 'This is not TOML'}. {remedy}") from None
    settings: dict[str, Any] = {}
    for key, value in table.items():
        try:
            settings[key] = _caps(value, text) if key == "user_caps" else _setting(key, value)
        except ArgumentError as error:
            raise _MistakeError(_line_of(text, key), str(error)) from None
    return settings


def _setting(key: str, value: object) -> str:
    if key not in _KEYS:
        (nearest,) = difflib.get_close_matches(key[:64], _KEYS, n=1, cutoff=0)
        raise ArgumentError(
            f"There is no setting {key!r:.60}. Did you mean {nearest}? They are {', '.join(_KEYS)}."
        )
    return check_policy(value) if key == "policy" else check_size(value, key.replace("_", " "))


def _caps(table: object, text: str) -> dict[int, str]:
    if not isinstance(table, dict):
        raise ArgumentError('Under a line [user_caps], write one line a user, like root = "8GiB".')
    caps = {}
    for user, size in table.items():
        try:
            caps[_user_id(user)] = check_size(size, "cap")
        except ArgumentError as error:
            line = _line_of(text, user, after=_line_of(text, "user_caps"))
            raise _MistakeError(line, str(error)) from None
    return caps


def _user_id(user: str) -> int:
    if re.fullmatch("[0-9]{1,10}", user):
        return int(user)
    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        remedy = "Move it above [user_caps]" if user in _KEYS else "Give a login name, or a number"
        raise ArgumentError(f"This machine has no user {user!r:.60}. {remedy}.") from None


def _line_of(text: str, key: str, after: int = 1) -> int:
    """tomllib keeps no positions."""
    definition = re.compile(rf"""(^|[\[{{.,])\s*["']?{re.escape(key)}["']?\s*[=.\]]""")
    lines = enumerate(text.split("\n")[after - 1 :], after)
    return next((n for n, line in lines if definition.search(line.partition("#")[0])), after)
